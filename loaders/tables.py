"""CSV files and plain lists of images and labels, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from loaders.listing import is_image
from utils.errors import UsageError
from utils.text import read_text

MOST_BYTES = 1 << 30
HEADER_WITHIN = 20  # Lines; titles may come first.
# Headers in order of preference, without case, spaces or underscores.
_COLUMNS = (
    "path filepath imagepath imgpath filename file imagename image img imageid name id",
    "label class classname labels category target predictionstring wnid classid y",
    "split set subset partition phase",
)
_JUNK = re.compile(r"\0|\x1b\[[0-9;]*m")  # Padding of fixed-width exports, and terminal colours.


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    name: str
    label: str
    split: str = ""


def bad_line(path: Path, line: int, problem: str) -> UsageError:
    return UsageError(f"{path}, line {line}: {problem}")


def name_key(name: str) -> str:
    """The same however a name's accents are composed, and whatever the locale made of them."""
    if name.isascii():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text)


def _text_of(path: Path) -> str:
    return _JUNK.sub("", read_text(path, MOST_BYTES))


def _clean(cell: str) -> str:
    return cell.strip(" \t\n\xa0\ufeff\u200b\x1a")


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(map(_clean, _text_of(path).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("# ")]


def _header(row: list[str]) -> list[int | None] | None:
    keys = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in row]
    found = [next((keys.index(n) for n in names.split() if n in keys), None) for names in _COLUMNS]
    return found if found[0] is not None and found[1:] != [None, None] else None


def _layout(text: str) -> tuple[str, int, list[int | None]] | None:
    """The delimiter, the number of lines before the data, and the columns in use."""
    for number, line in enumerate(text[: 1 << 16].split("\n")[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            row = [
                _clean(c)
                for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if columns := _header(row):
                return delimiter, number + 1, columns
            if len(row) in (2, 3) and is_image(row[0]):
                # With no header of ours, the first column is the image and the second its label.
                return delimiter, number, [0, 1, 2 if len(row) == 3 else None]
    return None


def read_table(path: Path) -> list[Entry] | None:
    """None if the file is not a table of images and labels."""
    text = _text_of(path)
    if (layout := _layout(text)) is None:
        return None
    delimiter, skipped, columns = layout
    if columns[1] is None:
        raise bad_line(path, skipped, "no column of labels was found. Name it label.")
    stream = io.StringIO(text)
    header = [stream.readline() for _ in range(skipped)][-1:]
    width = len(next(csv.reader(header, delimiter=delimiter), [])) or 3
    reader, entries = csv.reader(stream, delimiter=delimiter, skipinitialspace=True), []
    try:
        for row in ([_clean(cell) for cell in cells] for cells in reader):
            line = skipped + reader.line_num
            if not any(row) or row[0].startswith("# ") or _header(row):
                continue
            name, label, split = (row[i] if i is not None and i < len(row) else "" for i in columns)
            if any(row[max(width, 2) :]):
                raise bad_line(path, line, f"too many fields. Quote any that hold {delimiter!r}.")
            if not name or not label:
                raise bad_line(
                    path, line, "the image or its label is missing. Add it, or remove the row."
                )
            entries.append(Entry(line, name.replace("\\", "/"), label, split.lower()))
    except csv.Error as error:
        raise bad_line(path, skipped + reader.line_num, f"{error}. Check its quotes.") from None
    return entries


def read_list(path: Path) -> list[Entry]:
    """Caffe's form. A name may hold spaces, so the label is what follows the last one."""
    entries = []
    for line, text in numbered_lines(path):
        found = re.fullmatch(r"(.*\S)\s+(\d{1,6}|n\d{8})", text, re.ASCII)
        if not found:
            raise bad_line(path, line, f"{text[:60]!r} is not an image and a label, like a.jpg 7.")
        label = str(int(found[2])) if found[2].isdigit() else found[2]
        entries.append(Entry(line, _clean(found[1]).replace("\\", "/"), label))
    return entries
