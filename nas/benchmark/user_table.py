"""Reads a user's benchmark: a CSV file with the columns `cell` and `accuracy`."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from hvdarts.loaders.labels.tables import MAX_HEADER_LINE, clean_cell, line_error
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.parsing.forms import AUTODL_OPERATIONS
from hvdarts.models.genotype.parsing.texts import find_cells
from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.benchmark.table import Benchmark, canonical
from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import read_text

MAX_BYTES = 1 << 28
COLUMNS = ("cell", "accuracy")
_DELIMITERS = ",;\t"  # Not "|", which a NAS-Bench-201 cell contains.
_read_csv = partial(csv.reader, skipinitialspace=True)
_PERCENTAGE = re.compile(r"\+?(\d+[.,]?\d*(?:e[+-]?\d{1,2})?|[.,]\d+)\s*%?", re.IGNORECASE)


def _headings(row: list[str]) -> list[str]:
    """Return a row's texts as letters and digits in lower case, so "Accuracy (%)" is a heading."""
    return [re.sub(r"[\W_]", "", text.lower()) for text in row]


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the cell and the accuracy of each row below the header, as text."""
    lines = io.StringIO(read_text(path, MAX_BYTES))
    headers = (
        (number, delimiter, _headings(next(_read_csv([line[:10_000]], delimiter=delimiter), [])))
        for number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1)
        for delimiter in _DELIMITERS
    )
    found = next((header for header in headers if set(COLUMNS) <= set(header[2])), None)
    if found is None:
        raise UsageError(
            f"{path} has no header with cell and accuracy. Add the line cell,accuracy."
        )
    skipped, delimiter, header = found
    if any(header.count(name) > 1 for name in COLUMNS):
        raise line_error(path, skipped, "two columns have the same name. Rename one.")
    reader = _read_csv(lines, delimiter=delimiter)
    try:
        for row in (list(map(clean_cell, row)) for row in reader):
            if not any(row) or row[0].startswith("#") or _headings(row) == header:
                continue
            line = skipped + reader.line_num
            if any(row[len(header) :]):
                raise line_error(path, line, f"too many fields. Quote any that hold {delimiter!r}.")
            fields = dict(zip(header, row, strict=False))
            yield line, fields.get("cell", ""), fields.get("accuracy", "")
    except csv.Error as error:
        raise line_error(path, skipped + reader.line_num, f"{error}. Check its quotes.") from None


def _parse_accuracy(text: str) -> float | None:
    number = _PERCENTAGE.fullmatch(text)
    accuracy = float(number[1].replace(",", ".")) if number else None
    return accuracy if accuracy is not None and accuracy <= 100 else None


def read_user_table(path: Path) -> Benchmark:
    """Read a CSV file of cells and their accuracies in percent."""
    entries: dict[Cells, tuple[float, int]] = {}  # Each cell's accuracy, and its line.
    for line, cell_text, accuracy_text in _rows(path):
        try:
            parsed = find_cells(cell_text, None, False, [])[0]
        except ModelError as error:
            raise line_error(path, line, f"{cell_text[:80]!r} is not a cell: {error}") from None
        cells, accuracy = (
            canonical(parsed.renamed(AUTODL_OPERATIONS)),
            _parse_accuracy(accuracy_text),
        )
        if accuracy is None:
            problem = f"{accuracy_text[:40]!r} is not an accuracy. Give a percentage, such as 93.4."
            raise line_error(path, line, problem)
        earlier, earlier_line = entries.setdefault(cells, (accuracy, line))
        if earlier != accuracy:
            problem = f"line {earlier_line} gives this cell another accuracy. Give their mean once."
            raise line_error(path, line, problem)
        if cells.skeleton != next(iter(entries)).skeleton:
            raise line_error(path, line, "DARTS and NAS-Bench-201 cells are mixed. Split the file.")
    accuracies = {cells: accuracy for cells, (accuracy, _) in entries.items()}
    if not accuracies:
        raise UsageError(f"{path} has no cells. Add a line for each below the header.")
    if max(accuracies.values()) <= 1:
        raise UsageError(
            f"{path} has no accuracy above 1. Give percentages, such as 93.4, not fractions."
        )
    return Benchmark(str(path), accuracies, f"the accuracy that {path.name} gives")
