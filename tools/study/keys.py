"""Checks the keys of a study's TOML file, and passes each to the commands that take it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from hvdarts.config.options import TrainOptions
from hvdarts.config.request import Overrides
from hvdarts.nas.options import BENCHMARK_HELP, REFUSED_FLAGS, SearchOptions
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import check_value, flag_name, merge_options, option, option_aliases

COMMANDS: dict[str, type] = {"search": SearchOptions, "train": TrainOptions}
MAX_SEEDS, MAX_NAME_LENGTH = 1000, 60
_RESUMES = "The same command resumes the study."
# Keys that a study cannot pass on, and what to do instead.
REFUSED_KEYS = {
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
# Keys that have one place in the file.
_PLACES = {
    **dict.fromkeys(("benchmark", "baseline"), "at the top of the file, above the first [heading]"),
    "sweep": "directly below a [rows.NAME] heading",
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


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The keys at the top of a study's TOML file that say how its rows are scored and compared."""

    benchmark: str | None = option(None, BENCHMARK_HELP)
    baseline: str | None = option(None, "The row that the others are compared with.")


# The option classes to which a key can belong.
_TARGETS = COMMANDS | {"repeats": RowOptions}
# What the top of the file, or one row, sets for each of those targets.
SettingsByTarget = dict[str, Overrides]


@cache
def option_of(target: str, key: str) -> str | None:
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
    if key in _PLACES:
        return UsageError(f"{location} has no effect there. Put it {_PLACES[key]}.")
    other = next((target for target in _TARGETS if option_of(target, key)), None)
    if other:
        owner = "a row or of the whole study" if other == "repeats" else f"{other}.py"
        return UsageError(f"{location} has no effect there: it is a setting of {owner}. Move it.")
    known = [
        name
        for target in targets
        for name in option_aliases(_TARGETS[target])
        if option_of(target, name)
    ]
    hint = suggestion(key.lower(), [*known, *COMMANDS, *_PLACES, "rows"])
    return UsageError(
        f"{location} is unknown.{hint or ' Keys are flags of search.py and train.py.'}"
    )


def route_settings(
    table: Overrides, prefix: str, targets: list[str], errors: StudyErrors
) -> SettingsByTarget:
    """Split a TOML table into one dict for each command, holding the settings that it accepts.

    `targets` lists the commands to consider: "search" (search.py), "train" (train.py) or "repeats"
    (`hvdarts study` itself). Invalid keys are recorded in `errors`.
    """
    settings: SettingsByTarget = {target: {} for target in _TARGETS}
    for key, value in table.items():
        location = prefix + key[:MAX_NAME_LENGTH]
        names = {target: name for target in targets if (name := option_of(target, key))}
        if names.get("search") in _SEARCH_FIRST_KEYS:
            names.pop("train", None)
        advice = REFUSED_KEYS.get(key.replace("-", "_"))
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


def require_table(value: Any, location: str, errors: StudyErrors) -> Overrides:
    """Return `value` if it is a TOML table. Otherwise record an error and return an empty table."""
    if isinstance(value, dict):
        return value
    errors.add(f"{location} must be a table. Write [{location}], with key = value lines below it.")
    return {}


def read_settings(
    table: Overrides, prefix: str, commands: list[str], errors: StudyErrors
) -> SettingsByTarget:
    """Split a TOML table's settings into dicts for search.py, train.py and `hvdarts study` itself.

    `table` is the top level of a study's TOML file, or one [rows.NAME] table. Values in its
    sub-tables `search` and `train` override values set directly in `table`.
    """
    direct = {key: value for key, value in table.items() if key not in COMMANDS}
    settings = route_settings(direct, prefix, [*commands, "repeats"], errors)
    for command in commands:
        sub_table = require_table(table.get(command, {}), prefix + command, errors)
        specific = route_settings(sub_table, f"{prefix}{command}.", [command], errors)
        settings = merge_settings(settings, specific)
    return settings


def merge_settings(base: SettingsByTarget, later: SettingsByTarget) -> SettingsByTarget:
    """Return the settings in `base`, overridden by those in `later`."""
    return {
        target: merge_options(cls, base.get(target, {}), later.get(target, {}))
        for target, cls in _TARGETS.items()
    }
