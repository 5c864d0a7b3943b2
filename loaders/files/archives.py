"""Reads images straight from tar files, by byte offset, without unpacking them.

Member names serve only to identify and label images. They are never used as paths on disk.
"""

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
from hvdarts.loaders.files.source import ImagePayload, NameList
from hvdarts.utils.errors import UsageError

TarMember = tuple[str, int, int]  # A name, and the offset and size of its bytes.
MAX_OPEN_ARCHIVES = 4096


def max_open_archives() -> int:
    """Return how many archive files the reader of one data split may keep open at a time.

    This is at most a quarter of the process's limit on open files. The training and validation
    readers together thus leave half of the limit for sockets, pipes and shared memory.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        MAX_OPEN_ARCHIVES
        if limit == resource.RLIM_INFINITY
        else max(1, min(limit // 4, MAX_OPEN_ARCHIVES))
    )


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fast_checksum(content: bytes | memoryview) -> int:
    """Return a 64-bit checksum that detects lost or flipped bytes, at a tenth of a CRC's cost."""
    words = np.frombuffer(content, "<i8", len(content) // 8)
    return int(words.sum()) ^ sum(content[8 * len(words) :])


def _open_if_unchanged(
    files: Sequence[Path], listed_stats: Sequence[os.stat_result], number: int
) -> FileIO:
    """Open the archive `files[number]`, or raise an OSError if it has been replaced.

    `listed_stats` holds an earlier `os.stat` result for each archive, to compare against.
    """
    file, before = FileIO(files[number]), listed_stats[number]
    now = os.fstat(file.fileno())
    # A file whose modification time alone has changed counts as the same file.
    is_other_file = now.st_ino != before.st_ino and now.st_mtime_ns != before.st_mtime_ns
    # The images' byte offsets would be wrong in a replaced file.
    if is_other_file or now.st_size != before.st_size:
        file.close()
        raise OSError(errno.ESTALE, f"{files[number]} was replaced after this command started")
    return file


class RangeStore:
    """Reads each image as a byte range of an archive file.

    `ranges` has one row for each image: its archive's index in `files`, its offset and its size.
    For archives that `hvdarts pack` wrote, `checksums` maps each archive to its recorded SHA-256.
    """

    def __init__(
        self, files: Sequence[Path], ranges: np.ndarray, checksums: Mapping[Path, str] | None = None
    ) -> None:
        self.files, self.ranges, self.checksums = files, ranges, checksums
        # Files stay open, since opening is slow on a network file system. Forked workers can share
        # them, because pread does not move the file position.
        opener = partial(_open_if_unchanged, files, [file.stat() for file in files])
        self._open = lru_cache(max_open_archives())(opener)
        # For each image of a pack: the `fast_checksum` of its stored bytes, and the two hashes of
        # the original image. None means unknown.
        self.image_checksums: np.ndarray | None = None
        self.partial_hashes: np.ndarray | None = None
        self.content_hashes: np.ndarray | None = None

    def byte_reader(self, row: int) -> tuple[int, Callable[[int, int], bytes]]:
        """Return the size in bytes of image number `row`, and a function that reads the image.

        The function `read(count, start)` returns `count` bytes, from offset `start` in the image.
        """
        number, offset, size = self.ranges[row].tolist()
        file = self._open(number)
        return size, lambda count, start: os.pread(file.fileno(), count, offset + start)

    def read(self, row: int, name: str) -> ImagePayload:
        size, read = self.byte_reader(row)
        payload = read(size, 0)
        self.verify_checksum(row, payload)
        return payload

    def verify_checksum(self, row: int, content: bytes | memoryview) -> None:
        """Raise a ValueError if `content` does not match the checksum saved for image `row`.

        Does nothing if the archive has no saved checksums.
        """
        if self.image_checksums is not None and fast_checksum(content) != self.image_checksums[row]:
            raise ValueError("it does not match its checksum, so the pack is damaged")

    @classmethod
    def from_spans(cls, files: Sequence[Path], spans: Iterable[bytes]) -> "RangeStore":
        """Build a reader for the archives `files`, from the byte ranges of their images.

        `spans` has one byte string for each file, holding an int64 (offset, size) pair for each
        image.
        """
        parts = [np.frombuffer(block, "<i8").reshape(-1, 2) for block in spans]
        numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(files, np.column_stack([numbers, np.concatenate(parts)]))


@contextmanager
def open_tar(path: Path, mode: str = "r:") -> Iterator[tarfile.TarFile]:
    """Open a tar file for reading, and report a damaged or compressed file as a UsageError."""
    try:
        with tarfile.open(path, mode) as tar:  # type: ignore[call-overload]
            yield tar
    except (tarfile.TarError, EOFError) as error:
        raise UsageError(
            f"{path} is cut short, compressed or not a tar file ({error}). Fetch it again; if it "
            "is compressed, gunzip it."
        ) from None


def iter_tar_files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield the regular files in a tar archive, skipping hidden and system files.

    Raises a tarfile.ReadError at the end if the archive is truncated.
    """
    for member in tar:
        parts = [part for part in member.name.split("/") if part not in (".", "..")]
        if member.isfile() and not any(map(is_clutter, parts)):
            yield member
    # tarfile does not notice a truncation between two members, so check for the end marker.
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end marker")


def read_member(tar: tarfile.TarFile, member: tarfile.TarInfo, max_bytes: int) -> bytes:
    """Return the content of a tar member, up to `max_bytes` bytes."""
    file = tar.extractfile(member)
    return file.read(max_bytes) if file else b""


def list_tar_images(tar: tarfile.TarFile, base_offset: int = 0) -> list[TarMember]:
    """Return the file name, byte offset and size of each image in a tar archive.

    If the archive is nested in another one, `base_offset` is where it starts in the outer file.
    """
    images = [(m.name.rpartition("/")[2], m) for m in iter_tar_files(tar)]
    return [(name, base_offset + m.offset_data, m.size) for name, m in images if is_image(name)]


def encode_members(members: Sequence[TarMember]) -> list[bytes]:
    """Serialise tar members for caching, as two byte strings: names, and (offset, size) pairs."""
    spans = np.array([member[1:] for member in members], "<i8")
    return [NameList.from_strings(member[0] for member in members).block, spans.tobytes()]
