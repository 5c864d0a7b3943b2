"""Hashes the names and contents of a split's images, to recognise the same images later."""

import hashlib
import zlib
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.content_hashes import (
    CONTENT,
    PARTIAL,
    UNKNOWN_HASH,
    hash64,
    read_hashes,
)
from hvdarts.loaders.files.hash_cache import cached_hashes, cached_partial_hashes
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import ImageSource
from hvdarts.models.provenance import ImageHashes

MAX_FULLY_HASHED = 100_000  # Of more training images than this, a run records only a sample.
SAMPLE_ONE_IN, MAX_SAMPLE_SIZE = 512, 4096
PLACEHOLDER_COPIES = 5  # So many copies of an image, in several classes, make it a placeholder.


def is_small(train: ImageSource) -> bool:
    """Return whether a run on these training images reads and records the hash of every one."""
    return len(train) <= MAX_FULLY_HASHED


def hash_names(source: ImageSource) -> ImageHashes:
    """Return a 64-bit hash of each image's relative file name."""
    return np.frombuffer(b"".join(map(hash64, source.encoded_names())), "<i8").copy()


def hash_contents(source: ImageSource, indices: list[int]) -> ImageHashes:
    """Return the content hash of each image at `indices`, without using the cache."""
    return read_hashes(source, np.array(indices, np.int64))[:, CONTENT]


def sample_indices(source: ImageSource) -> np.ndarray:
    """Return the indices of the images that stand for a data set too large to record in full.

    About one image in 512 is chosen, by a CRC of its file name without the folder. The same files
    are therefore chosen in every data set that contains them.
    """
    crcs = source.names.base_name_crcs
    crcs = crcs if source.rows is None else crcs[source.rows]
    return np.flatnonzero(crcs % SAMPLE_ONE_IN == 0)[:MAX_SAMPLE_SIZE]


def _sharing_key(source: ImageSource, role: str, indices: np.ndarray) -> str:
    """Return the key under which rank 0 sends the other ranks the hashes of these images."""
    rows = indices if source.rows is None else source.rows[indices]
    return f"{role} {zlib.crc32(source.names.block)} {zlib.crc32(rows.tobytes())}"


def with_hashes(
    source: ImageSource, role: str, index: ListingIndex, indices: np.ndarray | None = None
) -> ImageSource:
    """Return a copy of `source` that holds the hashes of the images at `indices`, or of all images.

    `role` is the split's name, such as "train".
    """
    hashes = np.zeros((len(source), 2), np.int64) if source.hashes is None else source.hashes.copy()
    indices = np.arange(len(source)) if indices is None else indices
    missing = indices[hashes[indices, CONTENT] == UNKNOWN_HASH]
    if len(missing):
        computed = index.read_once(
            _sharing_key(source, role, missing),
            lambda: cached_hashes(source, missing, True, index).tobytes(),
        )
        hashes[missing] = np.frombuffer(computed, np.int64).reshape(-1, 2)
    return replace(source, hashes=hashes)


def _with_partial_hashes(train: ImageSource, index: ListingIndex) -> ImageSource:
    """Return a copy of a large split that holds the partial hash of every image."""
    sample = sample_indices(train)
    train = with_hashes(train, "train", index, sample)
    assert train.hashes is not None
    is_missing = partial_hashes(train) == UNKNOWN_HASH
    if is_missing.mean() < 0.01:  # It was cut from a split that is already hashed.
        return with_hashes(train, "train", index, np.flatnonzero(is_missing))
    computed = index.read_once(
        _sharing_key(train, "partial", np.arange(len(train))),
        lambda: cached_partial_hashes(train, content_hashes(train)[sample], index),
    )
    hashes = np.frombuffer(computed, np.int64).reshape(-1, 2)
    return replace(train, hashes=np.where(is_missing[:, None], hashes, train.hashes))


def content_hashes(source: ImageSource) -> ImageHashes:
    """Return the content hash of each image of a hashed split, or 0 where it is unknown."""
    assert source.hashes is not None, "the split has not been hashed"
    return source.hashes[:, CONTENT]


def partial_hashes(source: ImageSource) -> ImageHashes:
    """Return the partial hash of each image of a hashed split, or 0 where it is unknown."""
    assert source.hashes is not None, "the split has not been hashed"
    return source.hashes[:, PARTIAL]


def _hash_every_image(train: ImageSource, index: ListingIndex) -> ImageSource:
    """Return `train` with all its images' partial hashes, and if it is small with all hashes."""
    return (
        with_hashes(train, "train", index)
        if is_small(train)
        else _with_partial_hashes(train, index)
    )


def _indices_of(values: np.ndarray, wanted: ImageHashes) -> np.ndarray:
    """Return the indices of the `values` that are in the sorted array `wanted`."""
    if not len(wanted):
        return np.zeros(0, np.int64)
    positions = np.searchsorted(wanted, values).clip(max=len(wanted) - 1)
    return np.flatnonzero(wanted[positions] == values)  # np.isin would sort `values` too.


def repeated_hashes(hashes: ImageHashes) -> ImageHashes:
    """Return the known hashes that occur more than once, in sorted order."""
    ordered = np.sort(hashes)
    return known_hashes(ordered[1:][ordered[1:] == ordered[:-1]])


def with_copies_hashed(train: ImageSource, index: ListingIndex) -> ImageSource:
    """Return `train` with the content hash of every image that may have a copy in it."""
    train = _hash_every_image(train, index)
    candidates = _indices_of(partial_hashes(train), repeated_hashes(partial_hashes(train)))
    return with_hashes(train, "train", index, candidates)


def possible_copies(train: ImageSource, other: ImageSource, index: ListingIndex) -> ImageSource:
    """Return, hashed, the images of `train` whose partial hash is in the hashed split `other`."""
    train = _hash_every_image(train, index)
    candidates = _indices_of(partial_hashes(train), known_hashes(partial_hashes(other)))
    return with_hashes(train.select(candidates), "train", index)


def known_hashes(hashes: ImageHashes) -> ImageHashes:
    """Return the distinct image hashes in sorted order, dropping 0, which means "not hashed"."""
    return np.unique(hashes[hashes != UNKNOWN_HASH])


def photo_hashes(*sources: ImageSource) -> ImageHashes:
    """Return the distinct content hashes of `sources`, without those of placeholders.

    A placeholder is an image with many copies in several classes, such as a "not found" picture.
    """
    hashes = np.concatenate([content_hashes(source) for source in sources])
    labels = np.concatenate([source.labels for source in sources])[hashes != UNKNOWN_HASH]
    values, inverse, counts = np.unique(
        hashes[hashes != UNKNOWN_HASH], return_inverse=True, return_counts=True
    )
    one_label = np.zeros(len(values), labels.dtype)
    one_label[inverse] = labels
    mixed = np.bincount(inverse, labels != one_label[inverse], len(values)) > 0
    return values[~(mixed & (counts >= PLACEHOLDER_COPIES))]


def is_among(source: ImageSource, recorded: ImageHashes) -> np.ndarray:
    """Return whether each image of a hashed split is one of those that a run has `recorded`.

    A run records content hashes. Runs of releases before 0.4.0 recorded partial hashes instead.
    """
    return np.isin(content_hashes(source), recorded) | np.isin(partial_hashes(source), recorded)


def identify_images(source: ImageSource) -> str:
    """Return one hash of the contents and class names of a hashed split's images, in any order."""
    names = b"".join(hash64(name.encode(errors="backslashreplace")) for name in source.classes)
    contents, classes = content_hashes(source), np.frombuffer(names, "<i8")[source.labels]
    pairs = np.column_stack([contents, classes])[np.lexsort((classes, contents))]
    return hashlib.sha256(pairs.astype("<i8").tobytes()).hexdigest()[:16]


def spot_check_hash(source: ImageSource) -> str:
    """Return one combined hash of 16 images spread over `source`.

    Each rank calls this itself, and the results are compared to check that all see the same data.
    """
    return hash64(hash_contents(source, source.spaced_indices(16)).tobytes()).hex()
