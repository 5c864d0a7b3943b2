"""Caches images' hashes by their files' stat signatures, so that each file is read only once."""

import hashlib
import os
from itertools import chain

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.batched_io import map_chunks
from hvdarts.loaders.files.content_hashes import (
    CONTENT,
    PARTIAL,
    UNKNOWN_HASH,
    read_hashes,
)
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import FileStore, ImageSource
from hvdarts.loaders.files.stat_signatures import NO_SIGNATURE, file_signatures

_MIN_ROWS = 400_000


def _signatures_of_files(root: str, names: list[bytes]) -> list[int]:
    """Return the stat signature of each of the files `names` in the folder `root`."""
    prefix = os.path.join(os.fsencode(root), b"")

    def of_chunk(chunk: slice) -> list[int]:
        return file_signatures(name if name[:1] == b"/" else prefix + name for name in names[chunk])

    return list(chain.from_iterable(map_chunks(of_chunk, len(names))))


def _signatures(source: ImageSource, indices: np.ndarray) -> np.ndarray:
    """Return a number for each image at `indices` that changes whenever the image's bytes do."""
    store, chosen = source.store, source.select(indices)
    if isinstance(store, FileStore):
        return np.array(_signatures_of_files(str(store.root), chosen.encoded_names()), np.int64)
    if isinstance(store, RangeStore) and store.content_hashes is None:
        archives = file_signatures(map(os.fsencode, store.files))
        ranges = store.ranges[chosen.rows].tolist()
        return np.array([archives[n] and hash((archives[n], at)) for n, at, _ in ranges], np.int64)
    return np.full(len(indices), NO_SIGNATURE)


def _look_up(table: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Return the two hashes that `table` has for each signature, or zeros where it has none."""
    hashes = np.zeros((len(signatures), 2), np.int64)
    if len(table):
        keys, first_rows = np.unique(table[:, 0], return_index=True)
        order = np.argsort(signatures)  # Sorted queries read `keys` in order.
        positions = np.searchsorted(keys, signatures[order]).clip(max=len(keys) - 1)
        found = keys[positions] == signatures[order]
        hashes[order[found]] = table[first_rows[positions[found]], 1:]
    return hashes


def cached_hashes(
    source: ImageSource, indices: np.ndarray, whole: bool, index: ListingIndex
) -> np.ndarray:
    """Return what `read_hashes` does, reading only the files that are new or have changed."""
    signatures = _signatures(source, indices)
    key = "content hashes" if whole else "partial hashes"
    # Each row has a signature and two hashes. The newest rows come first.
    table = np.frombuffer(index.stored_value(key), "<i8").reshape(-1, 3)
    hashes = _look_up(table, signatures)
    missing = np.flatnonzero(hashes[:, CONTENT if whole else PARTIAL] == UNKNOWN_HASH)
    if len(missing):
        hashes[missing] = read_hashes(source, indices[missing], whole)
    is_cacheable = (signatures != NO_SIGNATURE) & (hashes[:, PARTIAL] != UNKNOWN_HASH)
    if is_cacheable[missing].any():
        new_rows = np.column_stack([signatures, hashes])[is_cacheable]
        rows = np.concatenate([new_rows, table[~np.isin(table[:, 0], signatures)]])
        # The limit lets the rows of deleted and replaced files drop out.
        limit = max(len(table), 3 * len(source.names), _MIN_ROWS)
        index.store_value(key, rows[:limit].astype("<i8").tobytes())
    return hashes


def cached_partial_hashes(source: ImageSource, sample: np.ndarray, index: ListingIndex) -> bytes:
    """Return the rows of `read_hashes` for a whole large split, without looking at each file.

    Even a stat call for each of a million files takes too long for every start. So the last result
    is reused while the file names, their folders' time stamps and the hashes in `sample` are equal.
    """
    everything = np.arange(len(source))
    if not isinstance(source.store, FileStore):
        return cached_hashes(source, everything, False, index).tobytes()
    state = hashlib.sha256(source.names.block)
    state.update(b"" if source.rows is None else source.rows.tobytes())
    state.update(repr(index.time_stamps_below(source.store.root)).encode() + sample.tobytes())
    key, digest = "whole split" if source.rows is None else "part of a split", state.digest()
    if not index.stored_value(key).startswith(digest):
        index.store_value(key, digest + cached_hashes(source, everything, False, index).tobytes())
    return index.stored_value(key)[len(digest) :]
