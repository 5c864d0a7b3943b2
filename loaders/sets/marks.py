"""Computes 64-bit hashes of images' names and contents, to recognise the same images later.

A content hash stays the same when the file is renamed, moved, copied or packed. For a large file it
is a partial hash, of the size and three 4 KB pieces. Contents are hashed again at each launch,
because the listing cache does not notice that a file was overwritten. In a large set, only a sample
of the images is therefore hashed.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import FileStore, Source
from hvdarts.models.provenance import Marks

MOST_READ = 100_000  # In a set with more images than this, only a sample is hashed.
ONE_IN, MOST_IN_SAMPLE = 512, 4096
PIECE = 4096  # The bytes hashed at each of the start, middle and end of a large file.
UNKNOWN = 0  # The hash of an image that was not read, is empty or is unreadable.
THREADS, CHUNK = 16, 64  # Network file systems answer many requests at once.


def _number(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _names(source: Source) -> list[bytes]:
    names = source.names.block.split(b"\0")[:-1]
    return names if source.rows is None else [names[row] for row in source.rows.tolist()]


def name_marks(source: Source) -> Marks:
    """Return a 64-bit hash of each image's relative file name."""
    return np.frombuffer(b"".join(map(_number, _names(source))), "<i8").copy()


def _of_pieces(size: int, read: Callable[[int, int], bytes]) -> bytes:
    """Hash a file's size and its start, middle and end, or all its bytes if the file is small.

    `read(count, start)` returns bytes of the file.
    """
    starts = (0, size // 2, size - PIECE)
    pieces = [read(size, 0)] if size <= 4 * PIECE else [read(PIECE, start) for start in starts]
    return _number(b"%d " % size + b"".join(pieces)) if size else bytes(8)


def _content_mark(source: Source, i: int) -> bytes:
    """Return the 8-byte content hash of image `i`, or zeros if the image cannot be read."""
    store = source.store
    try:
        if isinstance(store, FileStore):
            file = os.open(os.path.join(store.root, source.name(i)), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return _of_pieces(os.fstat(file).st_size, lambda n, at: os.pread(file, n, at))
            finally:
                os.close(file)
        if isinstance(store, RangeStore):
            return _of_pieces(*store.pieces(source.row(i)))
        payload = source.read(i)
        if isinstance(payload, bytes):
            return _of_pieces(len(payload), lambda n, at: payload[at : at + n])
        return _number(payload.tobytes())
    except Exception:  # An unreadable image is reported when it is loaded.
        return bytes(8)


def content_marks(source: Source, indices: list[int]) -> Marks:
    """Return the content hashes of the images at `indices`. A pack's come from its index."""
    if isinstance(source.store, RangeStore) and source.store.marks is not None:
        return source.store.marks[indices if source.rows is None else source.rows[indices]]

    def read(start: int) -> bytes:
        return b"".join(_content_mark(source, i) for i in indices[start : start + CHUNK])

    with ThreadPoolExecutor(THREADS if isinstance(source.store, FileStore) else 1) as pool:
        return np.frombuffer(b"".join(pool.map(read, range(0, len(indices), CHUNK))), "<i8")


def sample_of(source: Source) -> list[int]:
    """Return the indices of the images that are hashed when a set is too large to hash in full.

    The choice depends on the file name without its folders, so the same files are sampled in any
    set that has them.
    """
    name_crcs = (zlib.crc32(name.rpartition(b"/")[2]) for name in _names(source))
    return [i for i, crc in enumerate(name_crcs) if crc % ONE_IN == 0][:MOST_IN_SAMPLE]


def marked(source: Source, role: str, index: Index, whole: bool) -> Source:
    """Return `source` with content hashes: for all images if `hash_all` is true, or else for a
    sample.

    Rank 0 reads the images, and the other ranks get the hashes through `index`. `role`
    distinguishes the splits there.
    """

    def read() -> bytes:
        hashes = np.zeros(len(source), "<i8")
        chosen = list(range(len(source))) if whole else sample_of(source)
        hashes[chosen] = content_marks(source, chosen)
        return hashes.tobytes()

    rows = b"" if source.rows is None else source.rows.tobytes()
    key = f"{role} {whole} {zlib.crc32(source.names.block)} {zlib.crc32(rows)}"
    return replace(source, marks=np.frombuffer(index.once(key, read), "<i8"))


def known(hashes: Marks | None) -> Marks:
    """Return the distinct hashes in sorted order, without the zeros of unhashed images."""
    return np.zeros(0, np.int64) if hashes is None else np.unique(hashes[hashes != UNKNOWN])


def glimpse(source: Source) -> str:
    """Return a hash of 16 images spread over `source`, to check that all ranks see the same pixels.

    Each rank computes this itself, unlike the content hashes that rank 0 shares.
    """
    return _number(content_marks(source, source.spread(16)).tobytes()).hex()
