"""Reading text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from utils.errors import UsageError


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
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
