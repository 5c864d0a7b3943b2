"""Writes a command's output files without ever replacing a file of the user's.

An existing file is replaced only if it matches a SHA-256 digest that hvdarts recorded when it wrote
the file, or if the user passes --overwrite. In a format that has comments, the digest is the file's
last line. For any other format, the digest goes into a hidden file `.NAME.hvdarts` beside it.
"""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hvdarts.loaders.files.archives import file_sha256
from hvdarts.runfolder.ownership import belongs_to_run_or_pack
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import reporting_write_errors, require_writable, sync_folder

_MARKUP_COMMENT = "\n<!-- {} -->\n"
_COMMENTS = {
    ".html": _MARKUP_COMMENT,
    ".md": _MARKUP_COMMENT,
    ".svg": _MARKUP_COMMENT,
    ".tex": "% {}\n",
}


@dataclass(frozen=True)
class OutputFile:
    """A file that a command writes for the user.

    Call `check` before the command's work, so that a refusal comes early. `write`, `open` and
    `staged` check again, and replace the file atomically.
    """

    path: Path
    kind: str  # Such as "report". An earlier output of another kind is not replaced.
    flag: str = "--output"  # The flag that gave the path, for messages.
    overwrite: bool = False
    # The files that the command reads, and data folders of which it may read any file.
    inputs: Sequence[str | Path | None] = ()

    def check(self) -> None:
        """Raise a UsageError if the file cannot be written, or must not be replaced."""
        path, flag = self.path, self.flag
        require_writable(path, flag)
        if belongs_to_run_or_pack(path):
            raise UsageError(f"{flag} {path} belongs to a run or a pack. Choose another name.")
        if not os.path.lexists(path):
            return
        if self._is_input(path):
            raise UsageError(f"{flag} {path} is an input of this command. Choose another name.")
        if path.exists() and not path.is_file():
            raise UsageError(f"{flag} {path} is not a regular file. Choose another name.")
        if not path.is_symlink() and (not path.stat().st_size or self.is_unchanged()):
            return
        if any(map(self._is_input, (path.parent.resolve() / path.name).parents)):
            raise UsageError(f"{flag} {path} is part of this command's data. Choose another name.")
        if not self.overwrite:
            raise UsageError(
                f"{path} exists, and is not an unchanged {self.kind} file that hvdarts has a "
                f"record of writing. Move it away, choose another {flag}, or pass --overwrite to "
                "replace it."
            )

    def _is_input(self, path: Path) -> bool:
        existing = (name for name in self.inputs if name and os.path.exists(name))
        return path.exists() and any(map(path.samefile, existing))

    def is_unchanged(self) -> bool:
        """Return whether the file exists and matches a digest recorded for this kind of output."""
        try:
            if self._comment:
                content = self.path.read_bytes()
                body = content[: -len(self._last_line(""))]
                return content == body + self._last_line(hashlib.sha256(body).hexdigest())
            # Another process records its digest before it replaces the file, so read in this order.
            record = self._record(file_sha256(self.path))
            return record.encode() in self._digest_file.read_bytes()
        except OSError:
            return False

    def delete_if_unchanged(self) -> None:
        """Delete the file and its digest, unless the user has changed the file."""
        if self.is_unchanged():
            self.path.unlink()
            self._digest_file.unlink(missing_ok=True)

    def write(self, text: str) -> None:
        """Write `text` as UTF-8."""
        with self.open() as file:
            file.write(text.encode(errors="backslashreplace"))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a binary file, which becomes the output if the `with` block succeeds."""
        with self.staged() as partial, partial.open("xb") as file:
            yield file

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a temporary path to write to, whose file becomes the output if the block succeeds.

        The temporary path has the output's suffix.
        """
        # A random name, because processes on two machines can have the same pid.
        name = f".{self.path.stem}.{secrets.token_hex(4)}.partial{self.path.suffix}"
        partial = self.path.with_name(name)
        with reporting_write_errors(self.path):
            try:
                yield partial
                self.check()  # The user may have saved a file there meanwhile.
                self._record_digest(partial)
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)
        sync_folder(self.path.parent)

    def _record_digest(self, partial: Path) -> None:
        """Record the digest of the finished temporary file, and flush both to disk.

        The hidden file is only ever appended to, and before the output is replaced. Whichever
        version of the output survives a crash or a concurrent write, its digest is there.
        """
        digest = file_sha256(partial)
        if self._comment:
            _append(partial, self._last_line(digest))
        else:
            _append(partial, b"")
            _append(self._digest_file, f"{self._record(digest)}\n".encode())
            sync_folder(self.path.parent)

    @property
    def _comment(self) -> str:
        return _COMMENTS.get(self.path.suffix.lower(), "")

    @property
    def _digest_file(self) -> Path:
        return self.path.with_name(f".{self.path.name}.hvdarts")

    def _record(self, digest: str) -> str:
        return f"hvdarts {self.kind} sha256 {digest:>64}"

    def _last_line(self, digest: str) -> bytes:
        return self._comment.format(self._record(digest)).encode()


def _append(path: Path, content: bytes) -> None:
    """Append to a file, and flush the whole file to disk."""
    with path.open("ab") as file:
        with suppress(OSError):  # NFS needs the lock to append safely. Some others have no locks.
            fcntl.lockf(file, fcntl.LOCK_EX)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
