"""Reading text files as editors and spreadsheets save them. No encoding is guessed at."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from hvdarts.utils.errors import UsageError

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


class NotText(UsageError):
    """The file may well hold what is looked for, so this is no sign of another layout."""


class _Choice(NamedTuple):
    encoding: str | None
    lenient: bool


_CHOICE: ContextVar[_Choice | None] = ContextVar("encoding", default=None)


def _is_text_encoding(name: str) -> bool:
    with suppress(LookupError, ValueError):
        return bool("a".encode(name)) and codecs.lookup(name).name not in _NOT_FOR_FILES
    return False


@contextmanager
def encoded_as(encoding: str | None, lenient: bool = False) -> Iterator[None]:
    """The files that are read in this block have the user's --encoding, unless a mark says theirs.

    Outside one, all are UTF-8 or UTF-16. A stored run may have ignored UTF-8's mark: `lenient`.
    """
    if encoding is not None and not _is_text_encoding(encoding):
        raise UsageError(
            f"--encoding {encoding} is not an encoding of text files. Give one such as cp1252, "
            "cp1251, shift_jis or gbk."
        )
    token = _CHOICE.set(_Choice(encoding, lenient))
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
    named, lenient = _CHOICE.get() or (None, False)
    if named is None or raw.startswith(_MARKS[1:] if lenient else _MARKS):
        named = json.detect_encoding(raw)
    return raw.decode(named, errors).replace("\r\n", "\n").replace("\r", "\n")


def read_start(path: Path, most_bytes: int) -> str:
    """To tell what kind of file it is, for which only the ASCII matters."""
    return _decode(_read(path, most_bytes), "replace")


def read_text(path: Path, most_bytes: int) -> str:
    """With a line feed at the end of every line."""
    if len(raw := _read(path, most_bytes + 1)) > most_bytes:
        raise UsageError(
            f"{path} is over the limit of {most_bytes >> 20} MB for such a file. Check the path."
        )
    try:
        return _decode(raw, "strict")
    except UnicodeDecodeError as error:
        line = _decode(error.object[: error.start], "replace").count("\n") + 1
        kind = error.encoding.upper()
    problem, fix = f"is not {kind} text", "Save it as UTF-8"
    if (choice := _CHOICE.get()) and not raw.startswith(_MARKS):
        fix += ", or name its encoding with --encoding, such as cp1252, shift_jis or gbk"
        problem = f"is not {choice.encoding or kind} text"
    raise NotText(f"{path}, line {line}: this {problem}. {fix}.")
