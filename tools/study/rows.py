"""Reads each compared method's search and training settings from the TOML file of a study."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hvdarts.config.options import TrainOptions
from hvdarts.config.request import Overrides
from hvdarts.nas.options import REFUSED_FLAGS, SearchOptions
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import check_value, flag_name, option, option_aliases
from hvdarts.utils.toml_files import load_toml

COMMANDS: dict[str, type] = {"search": SearchOptions, "train": TrainOptions}
MAX_SEEDS, MAX_RUNS, MAX_NAME_LENGTH = 1000, 10_000, 60
_RESUMES = "The same command resumes the study."
# Keys that a study cannot pass on, and what to do instead.
_REFUSED = {
    "seed": "Set seeds, the number of searches for each row.",
    "name": "A row is named by its heading, [rows.NAME].",
    "config": "Write that file's settings into this one.",
    "max_steps": "A run that is cut short gets no test score. Lower epochs or train_fraction.",
    "time_limit": "A study stops cleanly at a signal, and before Slurm's limit.",
    "accept_changed_data": "A row's runs must share their data.",
    "accept_changed_code": "A row's runs must share their code.",
    **dict.fromkeys(("resume", "resume_dir", "reset_exchange_state"), _RESUMES),
    **dict.fromkeys(("save", "dry_run", "launcher", "job"), "It is a flag of hvdarts study."),
}
# Keys that mean different things to search.py and train.py, and so cannot be shared.
_AMBIGUOUS_KEYS = ("max_mult_adds", "init_from")
# Keys that go to search.py if both scripts could take them. train.py gets them from its own table.
_SEARCH_FIRST_KEYS = ("max_params", "max_latency")


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """The keys of a study's TOML file that configure `hvdarts study`, not search.py or train.py."""

    seeds: int = option(3, "Searches for each row.", min=1, max=MAX_SEEDS)
    retrain_seeds: int = option(1, "Trainings of each cell.", min=1, max=MAX_SEEDS)
    latency: bool = option(False, "Time each network for the table.")


@dataclass(frozen=True)
class StudyRow:
    """One method or network that a study compares, from a [rows.NAME] table of its TOML file."""

    name: str
    options: RowOptions
    settings: dict[str, Overrides]  # By command. A row that names its network has no "search".
    # The settings that the row sets itself, without the shared ones.
    local_settings: dict[str, Overrides]

    @property
    def folder(self) -> str:
        """The name of this method's folder: `name`, with unsafe characters replaced by "_"."""
        return re.sub(r"^-|[^\w-]+", "_", unicodedata.normalize("NFC", self.name))


# The option classes to which a key can belong.
_TARGETS = COMMANDS | {"repeats": RowOptions}
# What the top of the file, or one row, sets for each of those targets.
_SettingsByTarget = dict[str, Overrides]


@cache
def _option_of(target: str, key: str) -> str | None:
    """Return the name of the option that the TOML key `key` sets, or None if it sets no option.

    `target` selects the options to look in: "search" for search.py's, "train" for train.py's, or
    "repeats" for those of `hvdarts study` itself.
    """
    cls = _TARGETS[target]
    name = option_aliases(cls).get(key.replace("-", "_"))
    is_retired = target == "search" and flag_name(name or "") in REFUSED_FLAGS
    return None if is_retired else name


def _unknown_key_error(key: str, location: str, targets: list[str]) -> UsageError:
    """Return the error for an unknown or misplaced key in a study file, with a hint for the fix."""
    other = next((target for target in _TARGETS if _option_of(target, key)), None)
    if other:
        owner = "a row or of the whole study" if other == "repeats" else f"{other}.py"
        return UsageError(f"{location} has no effect there: it is a setting of {owner}. Move it.")
    known = [
        name
        for target in targets
        for name in option_aliases(_TARGETS[target])
        if _option_of(target, name)
    ]
    hint = suggestion(key.lower(), [*known, *COMMANDS, "rows"])
    return UsageError(
        f"{location} is unknown.{hint or ' Keys are flags of search.py and train.py.'}"
    )


def _route_settings(
    table: Overrides, prefix: str, targets: list[str], errors: StudyErrors
) -> _SettingsByTarget:
    """Split a TOML table into one dict for each command, holding the settings that it accepts.

    `targets` lists the commands to consider: "search" (search.py), "train" (train.py) or "repeats"
    (`hvdarts study` itself). Invalid keys are recorded in `errors`.
    """
    settings: _SettingsByTarget = {target: {} for target in _TARGETS}
    for key, value in table.items():
        location = prefix + key[:MAX_NAME_LENGTH]
        names = {target: name for target in targets if (name := _option_of(target, key))}
        if names.get("search") in _SEARCH_FIRST_KEYS:
            names.pop("train", None)
        advice = _REFUSED.get(key.replace("-", "_"))
        if advice:
            errors.add(f"{location} cannot be set in a study file. {advice}")
            continue
        with errors.collecting():
            if len(names) > 1 and names["train"] in _AMBIGUOUS_KEYS:
                raise UsageError(
                    f"{location} means one thing to search.py and another to train.py. Move it "
                    "into the search or the train table."
                )
            if not names:
                raise _unknown_key_error(key, location, targets)
            for target, name in names.items():
                if name in settings[target]:
                    raise UsageError(f"{location} sets {name} a second time. Remove one of them.")
                settings[target][name] = check_value(_TARGETS[target], name, value, location)
    return settings


def _require_table(value: Any, location: str, errors: StudyErrors) -> Overrides:
    """Return `value` if it is a TOML table. Otherwise record an error and return an empty table."""
    if isinstance(value, dict):
        return value
    errors.add(f"{location} must be a table. Write [{location}], with key = value lines below it.")
    return {}


def _read_settings(
    table: Overrides, prefix: str, commands: list[str], errors: StudyErrors
) -> _SettingsByTarget:
    """Split a TOML table's settings into dicts for search.py, train.py and `hvdarts study` itself.

    `table` is the top level of a study's TOML file, or one [rows.NAME] table. Values in its
    sub-tables `search` and `train` override values set directly in `table`.
    """
    direct = {key: value for key, value in table.items() if key not in COMMANDS}
    settings = _route_settings(direct, prefix, [*commands, "repeats"], errors)
    for command in commands:
        sub_table = _require_table(table.get(command, {}), prefix + command, errors)
        settings[command] |= _route_settings(sub_table, f"{prefix}{command}.", [command], errors)[
            command
        ]
    return settings


def _read_row(
    name: str, table: Overrides, shared: _SettingsByTarget, errors: StudyErrors
) -> StudyRow:
    """Parse one [rows.NAME] table of a study's TOML file. Each such table defines a method to run.

    Settings that `table` omits are taken from `shared`, the settings at the top of the file.
    """
    location, has_search = f"rows.{name[:MAX_NAME_LENGTH]}", "search" in table
    commands = list(COMMANDS) if has_search else ["train"]
    row_settings = _read_settings(table, f"{location}.", commands, errors)
    settings = {command: shared[command] | row_settings[command] for command in commands}
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        errors.add(f"{location} needs a name of 1 to {MAX_NAME_LENGTH} visible characters.")
    if has_search and "arch" in row_settings["train"]:
        errors.add(f"{location} has both a search and an arch to train. Remove one of them.")
    if has_search:
        settings["train"].pop("arch", None)
    elif not {"arch", "init_from"} & settings["train"].keys():
        errors.add(
            f'{location} has no network. Add search = {{ recipe = "darts" }} or '
            'train = { arch = "DARTS_V2" }.'
        )
    return StudyRow(
        name, RowOptions(**shared["repeats"] | row_settings["repeats"]), settings, row_settings
    )


def read_rows(path: Path, errors: StudyErrors) -> list[StudyRow]:
    """Read the TOML file of `hvdarts study`; return one entry for each method that it compares.

    Each method is a [rows.NAME] table in the file. Invalid keys are skipped, and recorded in
    `errors`.
    """
    top = load_toml(path)
    tables = _require_table(top.pop("rows", {}), "rows", errors)
    shared = _read_settings(top, "", list(COMMANDS), errors)
    if not tables:
        errors.add("There is no row. Add [rows.NAME], with a search or an arch below it.")
    if len(tables) > MAX_RUNS:
        raise UsageError(f"{path} has over {MAX_RUNS:,} rows. Split it into several studies.")
    rows = [
        _read_row(name, _require_table(table, f"rows.{name}", errors), shared, errors)
        for name, table in tables.items()
    ]
    folders = Counter(row.folder.casefold() for row in rows)
    for row in rows:
        if folders[row.folder.casefold()] > 1:
            errors.add("these names would share a folder. Rename a row.", f"rows.{row.name}")
    if sum(row.options.seeds * row.options.retrain_seeds for row in rows) > MAX_RUNS:
        raise UsageError(f"{path} asks for over {MAX_RUNS:,} runs. Lower seeds or retrain_seeds.")
    return rows
