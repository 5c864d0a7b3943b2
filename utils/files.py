"""Writes that a crash cannot leave half done, and a lock that a crash cannot leave behind."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hvdarts.utils.errors import UsageError


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` durable, where its file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def remove_partial_files(folder: Path) -> None:
    """Clear what killed writers left. Call it only while holding the folder's lock."""
    for partial in folder.glob(".*.partial"):
        if partial.suffixes[-2:-1] and partial.suffixes[-2][1:].isdigit():  # A process's id.
            partial.unlink(missing_ok=True)


def try_lock(file: BinaryIO) -> bool | None:
    """Lock `file` until it is closed. False: another process has it. None: no locks here.

    A POSIX record lock works over NFS, ends with its process and is not passed to children.
    """
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def is_locked(path: Path) -> bool:
    """By another process. Asking takes no lock."""
    with path.open("r+b") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hvdarts")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder for a result, and turn a failure to write it into the user's error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error}. Free some space, fix the path or its permissions, "
            "and run the command again."
        ) from None


def write_result(path: Path, content: bytes | str) -> None:
    with writing(path):
        write_atomically(path, content)


def require_writable(path: Path, flag: str) -> None:
    """Fail now rather than after the work. This leaves nothing behind."""
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path):
        raise UsageError(f"{flag} {path} is a folder. Give a file name.")
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.write(probe.fileno(), b"x")
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write in {folder}: {error.strerror}. Choose another place."
        ) from None
