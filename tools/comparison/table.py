"""Builds a report's table: selects its columns and sorts its rows."""

from dataclasses import dataclass

from hvdarts.tools.comparison.columns import LATENCY, MISSING, ReportColumn, Statistic, all_columns
from hvdarts.tools.comparison.groups import RunGroup, row_label, same_name_groups
from hvdarts.tools.comparison.notes import legend, row_warnings
from hvdarts.utils.errors import UsageError, printable, suggestion


@dataclass(frozen=True)
class ReportTable:
    """The columns and rows of a report, ready to be rendered in any format."""

    columns: list[ReportColumn]
    groups: list[RunGroup]
    remarks: tuple[str, ...] = ()  # Notes on the whole table, which open the legend.

    def cells(self, group: RunGroup) -> list[str | Statistic]:
        values = (column.read(group) for column in self.columns)
        return [printable(value) if isinstance(value, str) else value for value in values]

    def without_notes(self) -> "ReportTable":
        return ReportTable(
            [column for column in self.columns if column.name != "notes"], self.groups
        )

    def notes(self, group: RunGroup) -> str:
        return "".join(printable(str(c.read(group))) for c in self.columns if c.name == "notes")

    @property
    def footnotes(self) -> list[str]:
        """A line "row label: notes" for each row that has notes, to print below the table."""
        notes = (
            (printable(row_label(group, self.groups)), self.notes(group)) for group in self.groups
        )
        return [f"{name}: {text}" for name, text in notes if text]

    @property
    def legend(self) -> list[str]:
        """The lines below the table that explain its columns."""
        lines = [*self.remarks, *legend(self.groups, [column.accuracy for column in self.columns])]
        lines += [column.explanation for column in self.columns if column.explanation]
        return list(map(printable, lines))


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
    columns: list[ReportColumn], groups: list[RunGroup], for_csv: bool
) -> list[ReportColumn]:
    """Return those of `columns` that a report shows when the user does not pass --columns.

    A column marked `optional` is dropped if it is empty in every row. Unless `for_csv` is set,
    columns that only repeat other information in the report are dropped too.
    """
    named = any(group[0].options.name for group in groups)
    values = {column.name: [str(column.read(group)) for group in groups] for column in columns}
    left_out = {c.name for c in columns if c.optional and set(values[c.name]) <= {MISSING, ""}}
    if "search_sd" in left_out:  # Then the ± after the score already shows retrain_sd.
        left_out.add("retrain_sd")
    if not named:
        left_out.add("name")
    if not for_csv:
        left_out |= {column.name for column in columns if column.csv_only}
        if named and not any(same_name_groups(group, groups) for group in groups):
            left_out.add("run")
        for column in columns:
            if column.duplicate_of:
                pairs = zip(values[column.name], values[column.duplicate_of], strict=True)
                if all(value in (other, MISSING) for value, other in pairs):
                    left_out.add(column.name)
    shown = [column for column in columns if column.name not in left_out]
    return sorted(shown, key=lambda column: column.csv_order) if for_csv else shown


def _sort_key(column: ReportColumn, group: RunGroup) -> tuple[bool, str | float]:
    """Return the key that sorts a table row by `column`.

    Accuracies sort in descending order, and other values in ascending order. Missing values go
    last.
    """
    value = column.read(group)
    if isinstance(value, str):
        return not value, value.casefold()
    return value.mean is None, (value.mean or 0) * (-1 if column.accuracy else 1)


def make_table(
    groups: list[RunGroup],
    names: str | None = None,
    sort: str | None = None,
    error: bool = False,
    for_csv: bool = False,
    latency: bool = False,
) -> ReportTable:
    """Build the table that has one row for each group of runs.

    `names` and `sort` are comma-separated column names, as in --columns and --sort. `error` shows
    error rates instead of accuracies, and `for_csv` selects the default columns of a CSV file. If a
    row has a warning, such as "unfinished", a notes column is added even if `names` lacks it.
    """
    known = all_columns(groups)
    columns = _default_columns([c for c in known if latency or c.name != LATENCY], groups, for_csv)
    if names is not None:
        columns = _columns_by_name(f"{names},{LATENCY}" if latency else names, "--columns", known)
        if not error and "_error" in names:
            raise UsageError(
                "--columns names an _error column, which needs --error. Add that flag."
            )
        if [column.name for column in columns] == ["notes"]:
            raise UsageError("--columns has only the notes. Add name, to say whose they are.")
        has_notes = any(column.name == "notes" for column in columns)
        if not has_notes and any(row_warnings(group, groups) for group in groups):
            columns.append(
                ReportColumn("notes", "Notes", lambda row: "; ".join(row_warnings(row, groups)))
            )
    keys = [] if sort is None else _columns_by_name(sort, "--sort", known)
    return ReportTable(
        [column.as_error() if error and column.accuracy else column for column in columns],
        sorted(groups, key=lambda group: [_sort_key(key, group) for key in keys]),
    )
