"""Numbers by which images are known again: one for a name, and one for a content.

A content's mark stays when its file is renamed, moved, copied or packed. It is read afresh at each
start, since no time stamp shows that a file was overwritten; so a large set has only a sample's.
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

MOST_READ = 100_000  # Images. Above this, one in ONE_IN is read.
ONE_IN, MOST_IN_SAMPLE = 512, 4096
PIECE = 4096  # Bytes from the start, the middle and the end of a long file.
UNKNOWN = 0
THREADS, CHUNK = 16, 64  # Network file systems answer many requests at once.


def _number(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _names(source: Source) -> list[bytes]:
    names = source.names.block.split(b"\0")[:-1]
    return names if source.rows is None else [names[row] for row in source.rows.tolist()]


def name_marks(source: Source) -> Marks:
    return np.frombuffer(b"".join(map(_number, _names(source))), "<i8").copy()


def _of_pieces(size: int, read: Callable[[int, int], bytes]) -> bytes:
    starts = (0, size // 2, size - PIECE)
    pieces = [read(size, 0)] if size <= 4 * PIECE else [read(PIECE, start) for start in starts]
    return _number(b"%d " % size + b"".join(pieces)) if size else bytes(8)


def _content_mark(source: Source, i: int) -> bytes:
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
        if isinstance(payload := source.read(i), bytes):
            return _of_pieces(len(payload), lambda n, at: payload[at : at + n])
        return _number(payload.tobytes())
    except Exception:  # Loading names what cannot be read.
        return bytes(8)


def content_marks(source: Source, indices: list[int]) -> Marks:
    if isinstance(source.store, RangeStore) and source.store.marks is not None:
        return source.store.marks[indices if source.rows is None else source.rows[indices]]

    def read(start: int) -> bytes:
        return b"".join(_content_mark(source, i) for i in indices[start : start + CHUNK])

    with ThreadPoolExecutor(THREADS if isinstance(source.store, FileStore) else 1) as pool:
        return np.frombuffer(b"".join(pool.map(read, range(0, len(indices), CHUNK))), "<i8")


def sample_of(source: Source) -> list[int]:
    """By the last part of the name, so that a file is in the sample of any set that has it."""
    own = (zlib.crc32(name.rpartition(b"/")[2]) for name in _names(source))
    return [i for i, number in enumerate(own) if number % ONE_IN == 0][:MOST_IN_SAMPLE]


def marked(source: Source, role: str, index: Index, whole: bool) -> Source:
    """With the marks of its `whole`, or of its sample. Only the first rank reads them."""

    def read() -> bytes:
        marks = np.zeros(len(source), "<i8")
        chosen = list(range(len(source))) if whole else sample_of(source)
        marks[chosen] = content_marks(source, chosen)
        return marks.tobytes()

    rows = b"" if source.rows is None else source.rows.tobytes()
    key = f"{role} {whole} {zlib.crc32(source.names.block)} {zlib.crc32(rows)}"
    return replace(source, marks=np.frombuffer(index.once(key, read), "<i8"))


def known(marks: Marks | None) -> Marks:
    return np.zeros(0, np.int64) if marks is None else np.unique(marks[marks != UNKNOWN])


def glimpse(source: Source) -> str:
    """Of a few images, as this very rank reads them."""
    return _number(content_marks(source, source.spread(16)).tobytes()).hex()
