"""Computes 64-bit hashes of images' names and contents, to recognise the same images later.

A content hash stays the same when the file is renamed, moved or copied. For a large file it covers
only the size and three 4 KB pieces. Hashes are not cached between commands, since a file may have
been overwritten. To keep start-up fast, only a sample of a large data set is hashed.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import FileStore, ImageSource
from hvdarts.models.provenance import ImageHashes

MAX_FULLY_HASHED = 100_000  # In a set with more images than this, only a sample is hashed.
SAMPLE_ONE_IN, MAX_SAMPLE_SIZE = 512, 4096
PIECE_BYTES = 4096  # The bytes hashed at each of the start, middle and end of a large file.
UNKNOWN_HASH = 0  # The hash of an image that was not read, is empty or is unreadable.
THREADS, IMAGES_PER_CHUNK = 16, 64  # Network file systems answer many requests at once.


def _hash64(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _encoded_names(source: ImageSource) -> list[bytes]:
    names = source.names.block.split(b"\0")[:-1]
    return names if source.rows is None else [names[row] for row in source.rows.tolist()]


def hash_names(source: ImageSource) -> ImageHashes:
    """Return a 64-bit hash of each image's relative file name."""
    return np.frombuffer(b"".join(map(_hash64, _encoded_names(source))), "<i8").copy()


def _partial_hash(size: int, read: Callable[[int, int], bytes]) -> bytes:
    """Hash a file's size together with 4 KB each from its start, middle and end.

    A file of up to 16 KB is hashed in full. `read(count, start)` must return `count` bytes of the
    file, from offset `start`.
    """
    starts = (0, size // 2, size - PIECE_BYTES)
    pieces = (
        [read(size, 0)]
        if size <= 4 * PIECE_BYTES
        else [read(PIECE_BYTES, start) for start in starts]
    )
    return _hash64(b"%d " % size + b"".join(pieces)) if size else bytes(8)


def _hash_image(source: ImageSource, i: int) -> bytes:
    """Return the 8-byte content hash of image `i`, or zeros if the image cannot be read."""
    store = source.store
    try:
        if isinstance(store, FileStore):
            file = os.open(os.path.join(store.root, source.name(i)), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return _partial_hash(os.fstat(file).st_size, lambda n, at: os.pread(file, n, at))
            finally:
                os.close(file)
        if isinstance(store, RangeStore):
            return _partial_hash(*store.byte_reader(source.row(i)))
        payload = source.read(i)
        if isinstance(payload, bytes):
            return _partial_hash(len(payload), lambda n, at: payload[at : at + n])
        return _hash64(payload.tobytes())
    except Exception:  # An unreadable image is reported when it is loaded.
        return bytes(8)


def hash_contents(source: ImageSource, indices: list[int]) -> ImageHashes:
    """Return a hash of the bytes of each image at `indices`.

    If `source` is a copy made by `hvdarts pack`, the hashes saved in the copy are returned. They
    are the hashes of the original image files.
    """
    if isinstance(source.store, RangeStore) and source.store.content_hashes is not None:
        return source.store.content_hashes[indices if source.rows is None else source.rows[indices]]

    def read(start: int) -> bytes:
        return b"".join(_hash_image(source, i) for i in indices[start : start + IMAGES_PER_CHUNK])

    with ThreadPoolExecutor(THREADS if isinstance(source.store, FileStore) else 1) as pool:
        return np.frombuffer(
            b"".join(pool.map(read, range(0, len(indices), IMAGES_PER_CHUNK))), "<i8"
        )


def sample_indices(source: ImageSource) -> list[int]:
    """Return the indices of a sample of images to hash, for a data set too large to hash in full.

    About one image in 512 is chosen, by a CRC of its file name without the folder. The same files
    are therefore chosen in every data set that contains them.
    """
    name_crcs = (zlib.crc32(name.rpartition(b"/")[2]) for name in _encoded_names(source))
    return [i for i, crc in enumerate(name_crcs) if crc % SAMPLE_ONE_IN == 0][:MAX_SAMPLE_SIZE]


def with_content_hashes(
    source: ImageSource, role: str, index: ListingIndex, hash_all: bool
) -> ImageSource:
    """Return a copy of `source` that holds a hash of each image's bytes.

    Unless `hash_all` is true, only a sample of the images is hashed. `role` is the split's name,
    such as "train".
    """

    def read() -> bytes:
        hashes = np.zeros(len(source), "<i8")
        chosen = list(range(len(source))) if hash_all else sample_indices(source)
        hashes[chosen] = hash_contents(source, chosen)
        return hashes.tobytes()

    # Rank 0 computes the hashes, and the other ranks get them from `index`.
    rows = b"" if source.rows is None else source.rows.tobytes()
    key = f"{role} {hash_all} {zlib.crc32(source.names.block)} {zlib.crc32(rows)}"
    return replace(source, content_hashes=np.frombuffer(index.read_once(key, read), "<i8"))


def known_hashes(hashes: ImageHashes | None) -> ImageHashes:
    """Return the distinct image hashes in sorted order, dropping 0, which means "not hashed"."""
    return np.zeros(0, np.int64) if hashes is None else np.unique(hashes[hashes != UNKNOWN_HASH])


def spot_check_hash(source: ImageSource) -> str:
    """Return one combined hash of 16 images spread over `source`.

    Each rank calls this itself, and the results are compared to check that all see the same data.
    """
    return _hash64(hash_contents(source, source.spaced_indices(16)).tobytes()).hex()
