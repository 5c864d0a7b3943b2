"""Reads a user's TOML file, within limits that keep its parsing and checking quick."""

import re
import tomllib
from pathlib import Path
from typing import Any

from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import read_text

MAX_BYTES, MAX_DEPTH = 1 << 20, 16
# The closing quotes are optional, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[\w \t-]++){{{MAX_DEPTH}}}")


def _too_deep(path: Path) -> UsageError:
    return UsageError(
        f"{path} is nested too deeply: its dotted keys, tables and lists are over the limit of "
        f'{MAX_DEPTH} levels. Write key = "value" lines.'
    )


def _check_values(table: dict[str, Any], path: Path) -> None:
    """Raise a UsageError if `table` is nested too deeply, or has an integer that TOML forbids.

    Python can turn neither into text for an error message.
    """
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        tables = [value.values() for value in level if isinstance(value, dict)]
        lists = [value for value in level if isinstance(value, list)]
        level = [value for values in (*tables, *lists) for value in values]
        if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
            raise UsageError(f"{path} has a whole number over TOML's limit of 64 bits. Lower it.")
    if any(isinstance(value, dict | list) and value for value in level):
        raise _too_deep(path)


def load_toml(path: Path) -> dict[str, Any]:
    """Return the content of a TOML file, or raise a UsageError that names the file."""
    text = read_text(path, MAX_BYTES)
    # tomllib's time and memory grow with the square of a dotted key's length, so look first.
    if _LONG_DOTTED_KEY.search(_STRING_OR_COMMENT.sub("x", text)):
        raise _too_deep(path)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise UsageError(
            f'{path} is not valid TOML: {str(error)[:300]}. Write key = "value" lines.'
        ) from None
    _check_values(table, path)
    return table
