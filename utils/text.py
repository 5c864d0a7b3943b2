"""Reading text files as editors and spreadsheets save them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from charset_normalizer import from_bytes

from utils.errors import UsageError

_ENCODING: ContextVar[str | None] = ContextVar("encoding", default=None)


@contextmanager
def encoded_as(encoding: str | None) -> Iterator[None]:
    """The files that are read in this block have the user's --encoding."""
    token = _ENCODING.set(encoding)
    try:
        yield
    finally:
        _ENCODING.reset(token)


def read_text(path: Path, most_bytes: int) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, and end every line with a line feed."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > most_bytes:
        raise UsageError(
            f"{path} is over the limit of {most_bytes >> 20} MB for such a file. Check the path."
        )
    decoded = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None:
        raise UsageError(f"{path} is not text in an encoding that we can tell. Save it as UTF-8.")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")
