"""Parses label files: CSV tables, JSON lines and plain lists of images and labels."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hvdarts.loaders.files.listing import is_image
from hvdarts.loaders.labels.spellings import find_missing_values, missing_value_message
from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import read_start, read_text

MAX_TABLE_BYTES = 1 << 30
PREDICTIONS_NOTE = "seems to hold a network's predictions, not true labels."
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # The header must be within this many lines. A title may precede it.
# The accepted headings of the image, label and split columns, in order of preference. They are
# compared without case, spaces or underscores.
_COLUMNS = (
    "path filepath imagepath imgpath filename file imagename image img imageid name id filepaths",
    "label class classname labels category target predictionstring wnid classid y",
    "split set subset partition phase",
)
_PREDICTION_HEADING = re.compile(r"(y|top1)?pred(s|ictions?|icted)?(label|class|category)?")
_CONFIDENCE_HEADINGS = {"probability", "prob", "confidence"}
_CAPTION_HEADINGS = {"text", "caption", "prompt", "description"}
_ONE_HOT_VALUES = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}
_LABELLED_LINE = re.compile(r"(.*\S)\s+(\d{1,6}|n\d{8})", re.ASCII)
# Padding of fixed-width exports, terminal colours, and Markdown's fences.
_JUNK = re.compile(r"\0|\x1b\[[0-9;]*m|^```\w*$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class LabelEntry:
    """One row of a label file: a line number, an image name, a label and perhaps a split."""

    line: int
    name: str
    label: str
    split: str = ""


def line_error(path: Path, line: int, problem: str) -> UsageError:
    """Return a UsageError that reports `problem` at a line of the file at `path`."""
    return UsageError(f"{path}, line {line}: {problem}")


def require_valid_labels(path: Path, entries: list[LabelEntry]) -> None:
    """Raise a UsageError if an entry's label stands for a missing value, or spans several lines."""
    missing = find_missing_values({entry.label for entry in entries})
    if missing:
        first = next(entry for entry in entries if entry.label in missing)
        raise line_error(path, first.line, missing_value_message(first.label))
    broken = next((entry for entry in entries if "\n" in entry.label), None)
    if broken:
        problem = f"the label {broken.label[:60]!r} spans lines. Check its quotes."
        raise line_error(path, broken.line, problem)


def _read_clean_text(path: Path) -> str:
    return _JUNK.sub("", read_text(path, MAX_TABLE_BYTES))


def clean_cell(cell: str) -> str:
    return cell.strip(" \t\n\xa0\ufeff\u200b\x1a")


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return a text file's stripped lines with their numbers, skipping blank lines and comments."""
    lines = enumerate(map(clean_cell, _read_clean_text(path).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("# ")]


def _normalise_headings(row: list[str]) -> list[str]:
    """Return a table row's cells in lower case, with only their letters and digits kept.

    For example, the heading "File_Name" becomes "filename".
    """
    return [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in row]


def _find_columns(row: list[str]) -> list[int | None]:
    """Return the indices of the image, label and split columns in a header, each None if absent."""
    keys = _normalise_headings(row)
    return [next((keys.index(n) for n in names.split() if n in keys), None) for names in _COLUMNS]


def _header_columns(row: list[str]) -> list[int | None] | None:
    """Return the indices of the image, label and split columns if `row` is a table's header.

    A header must name an image column and at least one of the other two. Otherwise returns None.
    """
    columns = _find_columns(row)
    return columns if columns[0] is not None and columns[1:] != [None, None] else None


class _TableFormat(NamedTuple):
    """The format of a CSV label table: its delimiter, its header, and which column holds what."""

    delimiter: str
    skipped: int  # The number of lines before the first data row.
    columns: list[int | None]  # The indices of the image, label and split columns.
    header: list[str]
    one_hot: tuple[int, ...] = ()  # The indices of the class columns, if labels are one-hot.


def _split_cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [clean_cell(cell) for cell in next(reader, [])]


def _detect_one_hot(
    path: Path, header: list[str], later_lines: list[str], delimiter: str
) -> _TableFormat | None:
    """Return a CSV table's delimiter and column roles if its labels are one-hot, or else None.

    One-hot means that the first data row has a 0 or 1 in two or more columns, one for each class.
    """
    image, label, split = _find_columns(header)
    # Roboflow's _classes.csv is one-hot even if a class is named like a label column, such as "y".
    if image is None or (label is not None and not path.name.endswith("_classes.csv")):
        return None
    rows = (_split_cells(line, delimiter) for line in later_lines if not line.startswith("# "))
    first = next((row for row in rows if any(row) and row != header), [])
    pairs = enumerate(zip(header, first, strict=False))
    flags = tuple(
        i for i, (name, cell) in pairs if name and i != image and cell.lower() in _ONE_HOT_VALUES
    )
    columns = [image, None, None if split in flags else split]
    return _TableFormat(delimiter, 0, columns, header, flags) if len(flags) > 1 else None


def _detect_format(path: Path, text: str) -> _TableFormat | None:
    """Detect a CSV table's delimiter, header and columns. Return None if `text` is not a table."""
    lines = text[: 1 << 16].split("\n")
    for number, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in DELIMITERS:
            row = _split_cells(line, delimiter)
            one_hot = _detect_one_hot(path, row, lines[number + 1 :], delimiter)
            if one_hot:
                return one_hot._replace(skipped=number + 1)
            columns = _header_columns(row)
            if columns:
                return _TableFormat(delimiter, number + 1, columns, row)
            if len(row) in (2, 3) and is_image(row[0]):
                # Without a known header, the first column is the image and the second its label.
                return _TableFormat(delimiter, number, [0, 1, 2 if len(row) == 3 else None], [])
    return None


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _json_row(path: Path, line: int, text: str) -> dict[str, object]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise line_error(path, line, 'write one object on each line: {"file_name": …, "label": …}')
    return row


def _read_table_start(path: Path) -> str:
    """Return the first 128 KB of a table: enough to detect its format without reading it all."""
    return _JUNK.sub("", read_start(path, 1 << 17))


def _read_headings(path: Path) -> list[str]:
    """Return the column headings of the table at `path`, or [] if it has no header.

    Each heading is reduced to lower-case letters and digits.
    """
    text = _read_table_start(path)
    if _is_json_lines(path):
        first = next((line for line in text.split("\n") if "{" in line), "")
        return _normalise_headings(re.findall(r'"([^"]+)"\s*:', first))
    table_format = _detect_format(path, text)
    if table_format is None or not table_format.skipped:
        return []
    return _normalise_headings(
        table_format.header
        or _split_cells(text.split("\n")[table_format.skipped - 1], table_format.delimiter)
    )


def _any_header(path: Path, text: str) -> _TableFormat | None:
    """Return the format of a CSV table that has a header, with or without a column of labels.

    If no heading is a usual one for images, the images are taken to be in the first column.
    """
    table_format = _detect_format(path, text)
    if table_format and (table_format.header or not table_format.skipped):
        return table_format
    lines = enumerate(text[: 1 << 16].split("\n")[:MAX_HEADER_LINE], 1)
    rows = (
        (number, delimiter, _split_cells(line, delimiter))
        for number, line in lines
        for delimiter in DELIMITERS
    )
    headers = [
        _TableFormat(delimiter, number, _find_columns(row), row)
        for number, delimiter, row in rows
        if sum(map(bool, row)) > 1
    ]
    named = (header for header in headers if header.columns[0] is not None)
    return next(named, headers[0]._replace(columns=[0, None, None]) if headers else None)


def read_headings(path: Path) -> list[str]:
    """Return the column headings of a CSV or JSON-lines table of images, as they are written."""
    text = _read_table_start(path)
    if _is_json_lines(path):
        return list(dict.fromkeys(re.findall(r'"([^"]+)"\s*:', text)))
    table_format = _any_header(path, text)
    return table_format.header if table_format else []


def _json_cells(row: dict[str, object]) -> list[str]:
    texts = (str(value) if isinstance(value, str | int | float) else "" for value in row.values())
    return [clean_cell(_JUNK.sub("", text)) for text in texts]


def _json_rows(path: Path) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line number, the keys and the values of each row of a JSON-lines table."""
    for line, text in numbered_lines(path):
        if not text.startswith("//"):
            row = _json_row(path, line, text)
            yield line, list(row), _json_cells(row)


def _csv_rows(path: Path, text: str, table_format: _TableFormat) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row of a CSV table that describes an image."""
    stream, skipped = io.StringIO(text), table_format.skipped
    for _ in range(skipped):
        stream.readline()
    reader = csv.reader(stream, delimiter=table_format.delimiter, skipinitialspace=True)
    try:
        for row in ([clean_cell(cell) for cell in cells] for cells in reader):
            is_empty_or_comment = not any(row) or row[0].startswith("# ")
            if not (is_empty_or_comment or row == table_format.header or _header_columns(row)):
                yield skipped + reader.line_num, row
    except csv.Error as error:
        raise line_error(path, skipped + reader.line_num, f"{error}. Check its quotes.") from None


def _cell(row: list[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def read_column(path: Path, heading: str) -> Iterator[LabelEntry]:
    """Yield an entry for each row of a table, whose label is the row's text under `heading`."""
    if _is_json_lines(path):
        for line, keys, cells in _json_rows(path):
            value = cells[keys.index(heading)] if heading in keys else ""
            yield LabelEntry(line, _cell(cells, _find_columns(keys)[0]).replace("\\", "/"), value)
        return
    text = _read_clean_text(path)
    table_format = _any_header(path, text)
    assert table_format, "the heading comes from this table"
    image, column = table_format.columns[0], table_format.header.index(heading)
    for line, row in _csv_rows(path, text, table_format):
        yield LabelEntry(line, _cell(row, image).replace("\\", "/"), _cell(row, column))


def is_predictions(path: Path) -> bool:
    """Return whether a file is a table with the columns that infer.py writes for predictions."""
    is_table = path.suffix.lower() in (".csv", ".jsonl")
    return is_table and {"path", "label", "probability", "error"} <= set(_read_headings(path))


def prediction_heading(path: Path) -> str | None:
    """Return the column heading, such as "pred", that marks a table as a network's predictions.

    Returns None if there is no such heading, or if the table also has a column of true labels.
    """
    headings = _read_headings(path)
    predicted = next(filter(_PREDICTION_HEADING.fullmatch, headings), None)
    if predicted and len(headings) > 2 and has_label_heading(headings):
        return None
    if predicted in headings[:2]:
        return predicted
    return (
        None
        if predicted
        else next((name for name in headings if name in _CONFIDENCE_HEADINGS), None)
    )


def predictions_note(path: Path) -> list[str]:
    """Return a list with one note for the user if the table at `path` holds predictions, or [].

    The note says that the table's labels seem to come from a network, and are not true labels.
    """
    return [f"{path} {PREDICTIONS_NOTE}"] if prediction_heading(path) else []


def predictions_error(path: Path) -> UsageError:
    """Return a UsageError saying that the table at `path` holds predictions, not true labels."""
    return UsageError(
        f"{path} has the column {prediction_heading(path)}, so it {PREDICTIONS_NOTE} A score on "
        "them would only measure agreement with that network. Give true labels with --val-dir; if "
        "these are true, rename that column."
    )


def is_label_table(path: Path) -> bool:
    """Return whether a table holds class labels, as opposed to captions or other metadata."""
    headings = _read_headings(path)
    if has_label_heading(headings):
        return True
    table_format = None if _is_json_lines(path) else _detect_format(path, _read_table_start(path))
    if table_format is None or _CAPTION_HEADINGS.intersection(headings):
        return False
    return table_format.columns[1] is not None or path.name.endswith("_classes.csv")


def has_label_heading(headings: list[str]) -> bool:
    """Return whether one of `headings` is a usual name for a column of labels."""
    return _find_columns(headings)[1] is not None


def has_label_column(path: Path) -> bool:
    table_format = _detect_format(path, _read_table_start(path))
    return table_format is not None and table_format.columns[1] is not None


def _one_hot_class(path: Path, line: int, row: list[str], table_format: _TableFormat) -> str:
    """Return the class name for one row of a one-hot label table: the heading above the row's 1."""
    flags = [
        _ONE_HOT_VALUES.get(row[i].lower()) if i < len(row) else None for i in table_format.one_hot
    ]
    if flags.count(1) != 1 or None in flags:
        raise line_error(
            path, line, "an image needs exactly one 1, and 0 for the other classes. Fix the row."
        )
    return table_format.header[table_format.one_hot[flags.index(1)]]


def _make_entry(path: Path, line: int, name: str, label: str, split: str) -> LabelEntry:
    if not name or not label:
        raise line_error(
            path, line, "the image or its label is missing. Add it, or remove the row."
        )
    return LabelEntry(line, name.replace("\\", "/"), label, split.lower())


def _read_json_lines(path: Path) -> list[LabelEntry]:
    entries, has_predictions = [], is_predictions(path)
    for line, keys, cells in _json_rows(path):
        name, label, split = (_cell(cells, column) for column in _find_columns(keys))
        if label or not has_predictions:
            entries.append(_make_entry(path, line, name, label, split))
    return entries


def read_table(path: Path) -> list[LabelEntry] | None:
    """Return the rows of a CSV or JSON-lines label table, or None for any other file."""
    if _is_json_lines(path):
        return _read_json_lines(path)
    text = _read_clean_text(path)
    table_format = _detect_format(path, text)
    if table_format is None:
        return None
    delimiter, skipped, columns = table_format[:3]
    if columns[1] is None and not table_format.one_hot:
        raise line_error(path, skipped, "no column of labels was found. Name it label.")
    header = list(islice(io.StringIO(text), skipped))[-1:]
    width = len(next(csv.reader(header, delimiter=delimiter), [])) or 3
    entries, has_predictions = [], is_predictions(path)
    for line, row in _csv_rows(path, text, table_format):
        name, label, split = (_cell(row, column) for column in columns)
        if any(row[max(width, 2) :]):
            raise line_error(path, line, f"too many fields. Quote any that hold {delimiter!r}.")
        if table_format.one_hot:
            label = _one_hot_class(path, line, row, table_format)
        if label or not has_predictions:  # A damaged image has no prediction.
            entries.append(_make_entry(path, line, name, label, split))
    return entries


def read_path_list(path: Path) -> list[LabelEntry]:
    """Read a text file that has an image path on each line, and return entries with empty labels.

    Returns [] if at least half of the lines also have a label, as in "cat/1.jpg 0".
    """
    lines = numbered_lines(path)
    if 2 * sum(bool(_LABELLED_LINE.fullmatch(text)) for _, text in lines) >= len(lines):
        return []
    return [LabelEntry(line, text.strip('"').replace("\\", "/"), "") for line, text in lines]


def read_labelled_list(path: Path) -> list[LabelEntry]:
    """Read a Caffe-style list, in which each line has an image path and a label.

    A path may contain spaces, so the label is whatever follows the last space.
    """
    entries = []
    for line, text in numbered_lines(path):
        match = _LABELLED_LINE.fullmatch(text)
        if not match:
            raise line_error(
                path, line, f"{text[:60]!r} is not an image and a label, like a.jpg 7."
            )
        label = str(int(match[2])) if match[2].isdigit() else match[2]
        entries.append(LabelEntry(line, clean_cell(match[1]).replace("\\", "/"), label))
    return entries
