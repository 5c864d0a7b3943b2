"""Reads images to compute two 64-bit hashes of each: a content hash and a partial hash.

The content hash covers every byte, and decides whether two images are equal. The partial hash
covers only a large file's size and 12 KB. It finds the candidates for equality without reading
whole files, and it is the only hash that releases before 0.4.0 recorded. For a file of up to 16 KB,
and for pixels from an array, the two hashes are the same.
"""

import hashlib
import os
from collections.abc import Callable

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.batched_io import map_chunks
from hvdarts.loaders.files.pixels import PixelStore
from hvdarts.loaders.files.source import FileStore, ImageSource

UNKNOWN_HASH = 0  # The hash of an image that was not read, is empty or is unreadable.
PARTIAL, CONTENT = 0, 1  # The columns of the arrays that this module returns.
PIECE_BYTES = 4096  # The bytes hashed at each of the start, middle and end of a large file.
BLOCK_BYTES = 1 << 20
_UNKNOWN = bytes(8)


def hash64(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _hash_file(size: int, read: Callable[[int, int], bytes], whole: bool) -> bytes:
    """Return a file's partial hash and content hash, as 16 bytes.

    `read(count, start)` must return `count` bytes of the file, from offset `start`. Unless `whole`
    is true, a large file's content hash is left unknown.
    """
    if not size:
        return 2 * _UNKNOWN
    prefix = b"%d " % size
    if size <= 4 * PIECE_BYTES:
        return 2 * hash64(prefix + read(size, 0))
    pieces = (read(PIECE_BYTES, start) for start in (0, size // 2, size - PIECE_BYTES))
    partial = hash64(prefix + b"".join(pieces))
    if not whole:
        return partial + _UNKNOWN
    hasher = hashlib.blake2b(prefix, digest_size=8)
    for start in range(0, size, BLOCK_BYTES):
        hasher.update(read(min(BLOCK_BYTES, size - start), start))
    return partial + hasher.digest()


def _hash_image(source: ImageSource, i: int, whole: bool) -> bytes:
    """Return the partial hash and the content hash of image `i`, or zeros if it is unreadable."""
    store = source.store
    try:
        if isinstance(store, FileStore):
            file = os.open(os.path.join(store.root, source.name(i)), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return _hash_file(
                    os.fstat(file).st_size, lambda n, at: os.pread(file, n, at), whole
                )
            finally:
                os.close(file)
        if isinstance(store, RangeStore):
            return _hash_file(*store.byte_reader(source.row(i)), whole)
        payload = source.read(i)
        if isinstance(payload, bytes):
            return _hash_file(len(payload), lambda n, at: payload[at : at + n], whole=True)
        return 2 * hash64(payload.tobytes())
    except Exception:  # An unreadable image is reported when it is loaded.
        return 2 * _UNKNOWN


def _hash_stored_bytes(source: ImageSource, indices: np.ndarray, whole: bool) -> np.ndarray:
    def read(chunk: slice) -> bytes:
        return b"".join(_hash_image(source, i, whole) for i in indices[chunk].tolist())

    if isinstance(source.store, FileStore):
        hashes = b"".join(map_chunks(read, len(indices)))
    else:
        hashes = read(slice(None))
    return np.frombuffer(hashes, "<i8").reshape(-1, 2)


def has_only_partial_hashes(source: ImageSource) -> bool:
    """Return whether `source` is in a pack that recorded no content hashes of its originals."""
    store = source.store
    is_pack = isinstance(store, RangeStore) and store.partial_hashes is not None
    return is_pack and store.content_hashes is None  # type: ignore[attr-defined]


def read_hashes(source: ImageSource, indices: np.ndarray, whole: bool = True) -> np.ndarray:
    """Return a row with the partial hash and the content hash of each image at `indices`.

    Unless `whole` is true, the content hash of a large file may be left unknown. For a pack, the
    hashes are those of the original images.
    """
    store = source.store
    if not isinstance(store, RangeStore) or store.partial_hashes is None:
        return _hash_stored_bytes(source, indices, whole)
    rows = indices if source.rows is None else source.rows[indices]
    partial = store.partial_hashes[rows]
    if store.content_hashes is not None:
        return np.column_stack([partial, store.content_hashes[rows]])
    if not whole:
        return np.column_stack([partial, np.zeros_like(partial)])
    # Where an older pack did not store the original bytes, the partial hash is all that is known.
    content = partial
    if not isinstance(store, PixelStore):
        stored = _hash_stored_bytes(source, indices, whole)
        content = np.where(stored[:, PARTIAL] == partial, stored[:, CONTENT], partial)
    return np.column_stack([partial, content])
