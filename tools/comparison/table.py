"""Builds a report's table: selects its columns and sorts its rows."""

from dataclasses import dataclass, replace

from hvdarts.tools.comparison.columns import LATENCY, PERCENTILE, all_columns
from hvdarts.tools.comparison.groups import ReportRow, row_label, same_name_rows
from hvdarts.tools.comparison.notes import legend, row_warnings
from hvdarts.tools.comparison.results import ImageSet, all_match, representatives
from hvdarts.tools.comparison.values import MISSING, ReportColumn, Statistic
from hvdarts.utils.errors import UsageError, printable, suggestion


@dataclass(frozen=True)
class ReportTable:
    """The columns and rows of a report, ready to be rendered in any format."""

    columns: list[ReportColumn]
    rows: list[ReportRow]
    remarks: tuple[str, ...] = ()  # Notes on the whole table, which open the legend.

    def cells(self, row: ReportRow) -> list[str | Statistic]:
        values = (column.read(row) for column in self.columns)
        return [printable(value) if isinstance(value, str) else value for value in values]

    def without_notes(self) -> "ReportTable":
        return replace(self, columns=[column for column in self.columns if column.name != "notes"])

    def notes(self, row: ReportRow) -> str:
        return "".join(printable(str(c.read(row))) for c in self.columns if c.name == "notes")

    def _footnote_label(self, row: ReportRow) -> str:
        """Return the label of `row`, with its position unless a column tells it from the others."""
        label, names = printable(row_label(row, self.rows)), {c.name for c in self.columns}
        is_named = "run" in names or ("name" in names and not same_name_rows(row, self.rows))
        return label if is_named else f"Row {self.rows.index(row) + 1}, {label}"

    @property
    def footnotes(self) -> list[str]:
        """A line "row label: notes" for each row that has notes, to print below the table."""
        notes = ((self._footnote_label(row), self.notes(row)) for row in self.rows)
        return [f"{label}: {text}" for label, text in notes if text]

    @property
    def legend(self) -> list[str]:
        """The lines below the table that explain its columns."""
        lines = [*self.remarks, *legend(self.rows, [column.accuracy for column in self.columns])]
        lines += [f"{c.title}: {c.explanation}" for c in self.columns if c.explanation]
        return list(map(printable, lines))

    def column_note(self, column: ReportColumn) -> str:
        """Return the part of the legend that explains `column`, for use as its footnote."""
        is_first = column is next(c for c in self.columns if c.accuracy == column.accuracy)
        lines = legend(self.rows, [column.accuracy]) if is_first else []
        return printable(" ".join([*lines, column.explanation]).strip())


def _columns_by_name(text: str, flag: str, columns: list[ReportColumn]) -> list[ReportColumn]:
    """Return those of `columns` that are named in `text`, a comma-separated list.

    An unknown name raises a UsageError that mentions `flag`, the option that `text` came from.
    """
    known = {column.name: column for column in columns}
    known |= {f"{column.name}_error": column for column in columns if column.accuracy}
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known:
            listed = f" The columns are: {', '.join(column.name for column in columns)}."
            raise UsageError(f"{flag} has no column {name!r}.{suggestion(name, known) or listed}")
    return list(dict.fromkeys(known[name] for name in names))


def _default_columns(
    columns: list[ReportColumn], rows: list[ReportRow], for_csv: bool
) -> list[ReportColumn]:
    """Return those of `columns` that a report shows when the user does not pass --columns.

    A column marked `optional` is dropped if it is empty in every row. Unless `for_csv` is set,
    columns that only repeat other information in the report are dropped too.
    """
    named = any(row.name for row in rows)
    values = {column.name: [str(column.read(row)) for row in rows] for column in columns}
    left_out = {c.name for c in columns if c.optional and set(values[c.name]) <= {MISSING, ""}}
    if "search_sd" in left_out:  # Then the ± after the score already shows retrain_sd.
        left_out.add("retrain_sd")
    if not named:
        left_out.add("name")
    if not for_csv:
        left_out |= {column.name for column in columns if column.csv_only}
        if named and not any(same_name_rows(row, rows) for row in rows):
            left_out.add("run")
        for column in columns:
            if column.duplicate_of:
                pairs = zip(values[column.name], values[column.duplicate_of], strict=True)
                if all(value in (other, MISSING) for value, other in pairs):
                    left_out.add(column.name)
    shown = [column for column in columns if column.name not in left_out]
    return sorted(shown, key=lambda column: column.csv_order) if for_csv else shown


def _scored_images(column: ReportColumn, row: ReportRow) -> ImageSet | None:
    """Return the images on which a row's value in `column` was measured, if it is a score."""
    if column.accuracy in ("", "Paper", "Benchmark") or str(column.read(row)) == MISSING:
        return None
    tested = column.accuracy in ("Test", "Control") and row.test_set
    return row.test_set if tested else row.validation_set


def _sorted_by(column: ReportColumn, rows: list[ReportRow]) -> list[ReportRow]:
    """Return `rows` sorted by their values in `column`.

    Accuracies sort in descending order, and only among those that are on the same images. Other
    values sort in ascending order. Missing values go last.
    """
    blocks = representatives(_scored_images(column, row) for row in rows)

    is_score = column.accuracy or column.name == PERCENTILE

    def key(row: ReportRow) -> tuple[bool, int, str | float]:
        value, images = column.read(row), _scored_images(column, row)
        if isinstance(value, str):
            return not value, 0, value.casefold()
        block = list(blocks.values()).index(blocks[images]) if images else 0
        return value.mean is None, block, (value.mean or 0) * (-1 if is_score else 1)

    return sorted(rows, key=key)


def make_table(
    rows: list[ReportRow],
    names: str | None = None,
    sort: str | None = None,
    error: bool = False,
    for_csv: bool = False,
    latency: bool = False,
) -> ReportTable:
    """Build the table that shows `rows`.

    `names` and `sort` are comma-separated column names, as in --columns and --sort. `error` shows
    error rates instead of accuracies, and `for_csv` selects the default columns of a CSV file. If a
    row has a warning, such as "unfinished", a notes column is added even if `names` lacks it.
    """
    known = all_columns(rows)
    columns = _default_columns([c for c in known if latency or c.name != LATENCY], rows, for_csv)
    if names is not None:
        columns = _columns_by_name(f"{names},{LATENCY}" if latency else names, "--columns", known)
        if not error and "_error" in names:
            raise UsageError(
                "--columns names an _error column, which needs --error. Add that flag."
            )
        if [column.name for column in columns] == ["notes"]:
            raise UsageError("--columns has only the notes. Add name, to say whose they are.")
        has_notes = any(column.name == "notes" for column in columns)
        warnings = {} if has_notes else {row: "; ".join(row_warnings(row, rows)) for row in rows}
        if any(warnings.values()):
            columns.append(ReportColumn("notes", "Notes", warnings.__getitem__))
    keys = [] if sort is None else _columns_by_name(sort, "--sort", known)
    ordered = rows
    for key in reversed(keys):  # Each sort keeps the order of the one before among equal values.
        ordered = _sorted_by(key, ordered)
    is_ranked = all(all_match(*(_scored_images(key, row) for row in rows)) for key in keys)
    return ReportTable(
        [column.as_error() if error and column.accuracy else column for column in columns],
        ordered,
        () if is_ranked else ("Rows are sorted only among those scored on the same images.",),
    )
