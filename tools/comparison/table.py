"""The comparison as rows: which columns it has, and in which order the rows come."""

from dataclasses import dataclass

from hvdarts.tools.comparison.columns import LATENCY, NOTHING, Column, Figure, all_columns
from hvdarts.tools.comparison.groups import Group, label, namesakes
from hvdarts.tools.comparison.notes import cautions, legend
from hvdarts.utils.errors import UsageError, printable, suggestion


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    groups: list[Group]
    remarks: tuple[str, ...] = ()  # On the whole table.

    def cells(self, group: Group) -> list[str | Figure]:
        values = (column.read(group) for column in self.columns)
        return [printable(value) if isinstance(value, str) else value for value in values]

    def without_notes(self) -> "Table":
        return Table([column for column in self.columns if column.name != "notes"], self.groups)

    def notes(self, group: Group) -> str:
        return "".join(printable(str(c.read(group))) for c in self.columns if c.name == "notes")

    @property
    def footnotes(self) -> list[str]:
        """For forms in which the notes stand below the table."""
        notes = ((printable(label(group, self.groups)), self.notes(group)) for group in self.groups)
        return [f"{name}: {text}" for name, text in notes if text]

    @property
    def legend(self) -> list[str]:
        lines = [*self.remarks, *legend(self.groups, [column.accuracy for column in self.columns])]
        lines += [column.explanation for column in self.columns if column.explanation]
        return list(map(printable, lines))


def _named(text: str, flag: str, columns: list[Column]) -> list[Column]:
    known = {column.name: column for column in columns}
    known |= {f"{column.name}_error": column for column in columns if column.accuracy}
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known:
            listed = f" Join some with commas: {', '.join(column.name for column in columns)}."
            raise UsageError(f"{flag} has no column {name!r}.{suggestion(name, known) or listed}")
    return list(dict.fromkeys(known[name] for name in names))


def _defaults(columns: list[Column], groups: list[Group], for_program: bool) -> list[Column]:
    """People get a name in place of the folders, and the splits in words below the table."""
    named = any(group[0].options.name for group in groups)
    values = {column.name: [str(column.read(group)) for group in groups] for column in columns}
    left_out = {c.name for c in columns if c.optional and set(values[c.name]) <= {NOTHING, ""}}
    if "search_sd" in left_out:  # Then ± is that of the retrainings.
        left_out.add("retrain_sd")
    if not named:
        left_out.add("name")
    if not for_program:
        left_out |= {column.name for column in columns if column.csv_only}
        if named and not any(namesakes(group, groups) for group in groups):
            left_out.add("run")
        for column in columns:
            if column.repeats:
                pairs = zip(values[column.name], values[column.repeats], strict=True)
                if all(value in (other, NOTHING) for value, other in pairs):
                    left_out.add(column.name)
    shown = [column for column in columns if column.name not in left_out]
    return sorted(shown, key=lambda column: column.csv_order) if for_program else shown


def _rank(column: Column, group: Group) -> tuple[bool, str | float]:
    """The best score first, and otherwise the least. Rows that lack it come last."""
    value = column.read(group)
    if isinstance(value, str):
        return not value, value.casefold()
    return value.mean is None, (value.mean or 0) * (-1 if column.accuracy else 1)


def make_table(
    groups: list[Group],
    names: str | None = None,
    sort: str | None = None,
    error: bool = False,
    for_program: bool = False,
    latency: bool = False,
) -> Table:
    known = all_columns(groups)
    columns = _defaults([c for c in known if latency or c.name != LATENCY], groups, for_program)
    if names is not None:
        columns = _named(names + f",{LATENCY}" * latency, "--columns", known)
        if not error and "_error" in names:
            raise UsageError("--columns names an error, which needs --error. Add that.")
        if [column.name for column in columns] == ["notes"]:
            raise UsageError("--columns has only the notes. Add name, to say whose they are.")
        if "notes" not in [c.name for c in columns] and any(
            cautions(own, groups) for own in groups
        ):
            columns.append(Column("notes", "Notes", lambda own: "; ".join(cautions(own, groups))))
    keys = [] if sort is None else _named(sort, "--sort", known)
    return Table(
        [column.as_error() if error and column.accuracy else column for column in columns],
        sorted(groups, key=lambda group: [_rank(key, group) for key in keys]),
    )
