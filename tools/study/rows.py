"""Reads a study's TOML file into rows: the methods and networks that the study compares."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path

from hvdarts.config.request import Overrides
from hvdarts.tools.comparison.groups import SweepPoint
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.keys import (
    COMMANDS,
    MAX_NAME_LENGTH,
    RowOptions,
    SettingsByTarget,
    TableOptions,
    merge_settings,
    read_settings,
    require_table,
)
from hvdarts.tools.study.sweeps import count_combinations, expand_sweep, flat_sweep
from hvdarts.utils.assignments import from_assignments, scalar_text
from hvdarts.utils.errors import UsageError, join_first, suggestion
from hvdarts.utils.options import check_value
from hvdarts.utils.toml_files import load_toml

MAX_RUNS, MAX_ROWS_WITH_SWEEPS = 10_000, 1000
_SWEPT_NUMBER = re.compile(r"(?<==)-?\d+(\.\d+)?(e[+-]?\d+)?(?=[,)])")  # In a row's name.


@dataclass(frozen=True)
class StudyRow:
    """One row of a study's table: a [rows.NAME] section, or one combination of its sweep."""

    name: str
    folder: str  # The name of the row's folder.
    options: RowOptions
    # By command, for those that the row runs. A row that names its network has no "search", and
    # with a benchmark no row has a "train".
    settings: dict[str, Overrides]
    # The settings that the row sets itself, without the shared ones.
    local_settings: dict[str, Overrides]
    point: SweepPoint | None = None
    looked_up_arch: str | None = None  # With a benchmark: the cell of a row that has no search.

    @property
    def location(self) -> str:
        """The row's place in the file, for a message."""
        return f"rows.{self.name}"


@dataclass(frozen=True)
class StudyFile:
    """The content of a study's TOML file."""

    rows: list[StudyRow]
    options: TableOptions
    shared_method_settings: list[str]  # The names in a `set` that is meant for all rows.


def safe_name(name: str) -> str:
    """Return `name` with "_" in place of the characters that are unsafe in a file's name."""
    return re.sub(r"^-|[^\w-]+", "_", unicodedata.normalize("NFC", name))


def _check_network(location: str, has_search: bool, local: Overrides, train: Overrides) -> None:
    """Raise a UsageError unless a row has either a search or a network to train."""
    if has_search and "arch" in local:
        raise UsageError(f"{location} has both a search and an arch to train. Remove one of them.")
    if not (has_search or {"arch", "init_from"} & train.keys()):
        raise UsageError(
            f'{location} has no network. Add search = {{ recipe = "darts" }} or '
            'train = { arch = "DARTS_V2" }.'
        )


def _read_section(
    name: str, table: Overrides, shared: SettingsByTarget, trains: bool, errors: StudyErrors
) -> list[StudyRow]:
    """Return the row that a [rows.NAME] section defines, or the rows of its sweep.

    Settings that `table` omits are taken from `shared`, the settings at the top of the file.
    `trains` is false if the study looks its cells up in a benchmark.
    """
    location = f"rows.{name[:MAX_NAME_LENGTH]}"
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        errors.add(f"{location} needs a name of 1 to {MAX_NAME_LENGTH} visible characters.")
    sweep = require_table(table.get("sweep", {}), f"{location}.sweep", errors)
    has_search = "search" in table or any(key.startswith("search.") for key, _ in flat_sweep(sweep))
    accepted = list(COMMANDS) if has_search else ["train"]
    written = {key: value for key, value in table.items() if key != "sweep"}
    unswept = read_settings(written, f"{location}.", accepted, errors)
    commands = ["search"] if has_search and not trains else accepted
    is_looked_up = not (trains or has_search)
    if is_looked_up and any(key not in ("arch", "train.arch") for key, _ in flat_sweep(sweep)):
        errors.add(f"{location} is only looked up, so its sweep can change nothing but arch.")
    rows = []
    for combination in expand_sweep(sweep, f"{location}.sweep", commands, errors):
        local = merge_settings(unswept, combination.settings)
        merged = merge_settings(shared, local)
        with errors.collecting():
            _check_network(location, has_search, local["train"], merged["train"])
        if has_search:
            merged["train"].pop("arch", None)
        rows.append(
            StudyRow(
                combination.name(name),
                safe_name(name) + combination.folder_suffix,
                RowOptions(**merged["repeats"]),
                {} if is_looked_up else {command: merged[command] for command in commands},
                local,
                SweepPoint(name, combination.values) if combination.values else None,
                merged["train"].get("arch") if is_looked_up else None,
            )
        )
    return rows


def _read_table_options(top: Overrides, errors: StudyErrors) -> TableOptions:
    """Remove the keys of `TableOptions` from `top`, the top of the file, and return them."""
    values = {}
    for name in {field.name for field in fields(TableOptions)} & top.keys():
        with errors.collecting():
            values[name] = check_value(TableOptions, name, top.pop(name), name)
    return TableOptions(**values)


def _refuse_too_many_rows(path: Path, sections: dict[str, Overrides]) -> None:
    sweeps = [table["sweep"] for table in sections.values() if isinstance(table.get("sweep"), dict)]
    limit = MAX_ROWS_WITH_SWEEPS if sweeps else MAX_RUNS
    if len(sections) - len(sweeps) + sum(map(count_combinations, sweeps)) > limit:
        fix = "Sweep fewer values, or split" if sweeps else "Split"
        raise UsageError(f"{path} has over {limit:,} rows. {fix} it into several studies.")


def _shortest(number: re.Match[str]) -> str:
    """Return a number as a row's name has it, so that baseline = "A (weight=0.0)" is found."""
    return scalar_text(float(number[0]))


def _check_names(rows: list[StudyRow], baseline: str | None, errors: StudyErrors) -> None:
    """Record an error if two rows cannot be told apart, or if `baseline` names no row."""
    names = Counter(row.name for row in rows)
    folders = Counter(row.folder.casefold() for row in rows)
    for row in rows:
        if names[row.name] > 1:
            errors.add("two rows have this name. Rename one.", row.location)
        elif folders[row.folder.casefold()] > 1:
            errors.add("these names would share a folder. Rename a row.", row.location)
    if baseline is not None and baseline not in names:
        listed = join_first((f'"{name}"' for name in names), 10)
        errors.add(
            f"baseline {baseline[:200]!r} is not a row. Choose from: {listed}."
            + suggestion(baseline[:200], names)
        )


def read_study(path: Path, errors: StudyErrors) -> StudyFile:
    """Read the TOML file of `hvdarts study`. Invalid keys are skipped, and recorded in `errors`."""
    top = load_toml(path)
    tables = require_table(top.pop("rows", {}), "rows", errors)
    options = _read_table_options(top, errors)
    shared = read_settings(top, "", list(COMMANDS), errors)
    if not tables:
        errors.add("There is no row. Add [rows.NAME], with a search or an arch below it.")
    sections = {
        name: require_table(table, f"rows.{name}", errors) for name, table in tables.items()
    }
    _refuse_too_many_rows(path, sections)
    trains = options.benchmark is None
    rows = [
        row
        for name, table in sections.items()
        for row in _read_section(name, table, shared, trains, errors)
    ]
    if options.baseline is not None and options.baseline not in {row.name for row in rows}:
        options = replace(options, baseline=_SWEPT_NUMBER.sub(_shortest, options.baseline))
    _check_names(rows, options.baseline, errors)
    if sum(row.options.seeds * row.options.retrain_seeds for row in rows) > MAX_RUNS:
        raise UsageError(f"{path} asks for over {MAX_RUNS:,} runs. Lower seeds or retrain_seeds.")
    return StudyFile(rows, options, list(from_assignments(shared["search"].get("set", ()))))
