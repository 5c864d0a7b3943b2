"""Images inside tar files, read in place. Member names are only ever labels, never paths."""

import errno
import hashlib
import os
import resource
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from io import FileIO
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import is_clutter, is_image
from hvdarts.loaders.files.source import Names, Payload
from hvdarts.utils.errors import UsageError

Member = tuple[str, int, int]  # A name, and the offset and size of its bytes.
MOST_OPEN = 4096


def most_open_archives() -> int:
    """For each split. Half of the process's limit stays free for sockets, pipes and batches."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_OPEN if limit == resource.RLIM_INFINITY else max(1, min(limit // 4, MOST_OPEN))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def quick_sum(content: bytes | memoryview) -> int:
    """Finds lost and flipped bytes, at a tenth of the cost of a CRC."""
    words = np.frombuffer(content, "<i8", len(content) // 8)
    return int(words.sum()) ^ sum(content[8 * len(words) :])


def _open_listed(files: Sequence[Path], listed: Sequence[os.stat_result], number: int) -> FileIO:
    """Offsets hold only for the file that they came from. One that was touched is still that."""
    file, then = FileIO(files[number]), listed[number]
    now = os.fstat(file.fileno())
    another = now.st_ino != then.st_ino and now.st_mtime_ns != then.st_mtime_ns
    if another or now.st_size != then.st_size:
        file.close()
        raise OSError(errno.ESTALE, f"{files[number]} was replaced after this command started")
    return file


class RangeStore:
    """Each row of `ranges` is a file's number, an offset and a size."""

    def __init__(
        self, files: Sequence[Path], ranges: np.ndarray, checksums: Mapping[Path, str] | None = None
    ) -> None:
        """Only a pack has `checksums`, and those of the first release are empty."""
        self.files, self.ranges, self.checksums = files, ranges, checksums
        # Opening is the slow part on a network file system. pread shares no position.
        opener = partial(_open_listed, files, [file.stat() for file in files])
        self._open = lru_cache(most_open_archives())(opener)
        self.sums: np.ndarray | None = None  # A pack's `quick_sum` of each image,
        self.marks: np.ndarray | None = None  # and the mark of the content that it was made from.

    def pieces(self, row: int) -> tuple[int, Callable[[int, int], bytes]]:
        """An image's size, and a function that reads so many of its bytes from an offset."""
        number, offset, size = self.ranges[row].tolist()
        file = self._open(number)
        return size, lambda count, at: os.pread(file.fileno(), count, offset + at)

    def read(self, row: int, name: str) -> Payload:
        size, read = self.pieces(row)
        self.require_whole(row, payload := read(size, 0))
        return payload

    def require_whole(self, row: int, content: bytes | memoryview) -> None:
        if self.sums is not None and quick_sum(content) != self.sums[row]:
            raise ValueError("it does not match its checksum, so the pack is damaged")

    @classmethod
    def of(cls, files: Sequence[Path], spans: Iterable[bytes]) -> "RangeStore":
        """`spans` holds, for each file, the second block of `as_blocks`."""
        parts = [np.frombuffer(block, "<i8").reshape(-1, 2) for block in spans]
        numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(files, np.column_stack([numbers, np.concatenate(parts)]))


@contextmanager
def open_tar(path: Path, mode: str = "r:") -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, mode) as tar:  # type: ignore[call-overload]
            yield tar
    except (tarfile.TarError, EOFError) as error:
        raise UsageError(
            f"{path} is cut short, compressed or not a tar file ({error}). Fetch it again; if it "
            "is compressed, gunzip it."
        ) from None


def files_in(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in tar:
        parts = [part for part in member.name.split("/") if part not in (".", "..")]
        if member.isfile() and not any(map(is_clutter, parts)):
            yield member
    # tarfile takes a file that ends between two members for a whole one.
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end marker")


def content_of(tar: tarfile.TarFile, member: tarfile.TarInfo, most: int) -> bytes:
    file = tar.extractfile(member)
    return file.read(most) if file else b""


def images_in(tar: tarfile.TarFile, base: int = 0) -> list[Member]:
    images = [(m.name.rpartition("/")[2], m) for m in files_in(tar)]
    return [(name, base + m.offset_data, m.size) for name, m in images if is_image(name)]


def as_blocks(members: Sequence[Member]) -> list[bytes]:
    """The form in which the index keeps members: their names, and their offsets and sizes."""
    spans = np.array([member[1:] for member in members], "<i8")
    return [Names.of(member[0] for member in members).block, spans.tobytes()]
