"""Atomic file writes and file locks, both safe against crashes."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hvdarts.utils.errors import UsageError

OVERWRITE_HELP = "Replace an output file that hvdarts did not write, or that has changed since."


def sync_folder(folder: Path) -> None:
    """Call fsync on a folder, so that renames in it survive a crash. Errors are ignored."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file to write, and rename it to `path` if the `with` block succeeds.

    The data is flushed to disk before the rename, so a crash never leaves `path` half written.
    """
    partial = path.with_name(f".hvdarts.{path.name}.{os.getpid()}.partial")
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
    with open_atomically(path) as file:
        file.write(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def remove_partial_files(folder: Path) -> None:
    """Delete the temporary files that interrupted atomic writes left in `folder`.

    The caller must ensure, with a lock, that no other process is still writing there.
    """
    for partial in folder.glob(".hvdarts.*.partial"):
        partial.unlink(missing_ok=True)


def try_lock(file: BinaryIO) -> bool | None:
    """Try to lock `file` exclusively, without waiting. Closing the file releases the lock.

    Returns True on success, False if another process holds the lock, and None if the file system
    does not support locks.
    """
    # A POSIX record lock works over NFS, ends with its process and is not passed to children.
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def is_locked(path: Path) -> bool:
    """Return whether another process holds the lock on `path`, without taking the lock."""
    with path.open("r+b") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hvdarts")


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Wrap a `with` block that writes `path`, turning any OSError into a readable UsageError.

    The parent folder of `path` is created first.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error}. Free some space, fix the path or its permissions, "
            "and run the command again."
        ) from None


def write_result(path: Path, content: bytes | str) -> None:
    """Write an output file atomically, and raise a UsageError if that fails."""
    with reporting_write_errors(path):
        write_atomically(path, content)


def require_writable(path: Path, flag: str) -> None:
    """Raise a UsageError if `path` cannot be written, so that a command can fail early.

    The check leaves no file behind. The error message quotes `flag`, the command-line flag with
    which the user gave the path.
    """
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
