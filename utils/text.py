"""Reads text files as users save them: in UTF-8, UTF-16, or the encoding that --encoding names."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from hvdarts.utils.errors import UsageError

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


# Detecting a data set's format skips files that raise other errors. It must report this error
# instead, since the file may hold the labels.
class UndecodableFile(UsageError):
    """Raised when a text file is not valid in the expected encoding."""


class _EncodingChoice(NamedTuple):
    encoding: str | None
    lenient: bool


_CHOICE: ContextVar[_EncodingChoice | None] = ContextVar("encoding", default=None)


def _is_text_encoding(name: str) -> bool:
    with suppress(LookupError, ValueError):
        return bool("a".encode(name)) and codecs.lookup(name).name not in _NOT_FOR_FILES
    return False


@contextmanager
def encoded_as(encoding: str | None, lenient: bool = False) -> Iterator[None]:
    """Within the `with` block, make this module's functions decode text files as `encoding`.

    A file's byte order mark overrides `encoding`. If `lenient` is true, a UTF-8 mark does not.
    """
    if encoding is not None and not _is_text_encoding(encoding):
        raise UsageError(
            f"--encoding {encoding} is not an encoding of text files. Give one such as cp1252, "
            "cp1251, shift_jis or gbk."
        )
    token = _CHOICE.set(_EncodingChoice(encoding, lenient))
    try:
        yield
    finally:
        _CHOICE.reset(token)


def _read(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _decode(raw: bytes, errors: str) -> str:
    encoding, lenient = _CHOICE.get() or (None, False)
    # Earlier versions of hvdarts did not let a UTF-8 mark override the encoding. `lenient` repeats
    # that, for resuming their runs.
    if encoding is None or raw.startswith(_BYTE_ORDER_MARKS[1:] if lenient else _BYTE_ORDER_MARKS):
        encoding = json.detect_encoding(raw)
    return raw.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")


def read_start(path: Path, max_bytes: int) -> str:
    """Return the first `max_bytes` of a file as text, with undecodable bytes replaced."""
    return _decode(_read(path, max_bytes), "replace")


def read_text(path: Path, max_bytes: int) -> str:
    """Read and decode a text file, and convert all its line endings to line feeds."""
    if len(raw := _read(path, max_bytes + 1)) > max_bytes:
        raise UsageError(
            f"{path} is over the limit of {max_bytes >> 20} MB for such a file. Check the path."
        )
    try:
        return _decode(raw, "strict")
    except UnicodeDecodeError as error:
        line = _decode(error.object[: error.start], "replace").count("\n") + 1
        kind = error.encoding.upper()
    problem, fix = f"is not {kind} text", "Save it as UTF-8"
    if (choice := _CHOICE.get()) and not raw.startswith(_BYTE_ORDER_MARKS):
        fix += ", or name its encoding with --encoding, such as cp1252, shift_jis or gbk"
        problem = f"is not {choice.encoding or kind} text"
    raise UndecodableFile(f"{path}, line {line}: this {problem}. {fix}.")
