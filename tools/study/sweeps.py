"""Expands a row's `sweep` table into one set of settings for each combination of its values."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from hvdarts.config.request import Overrides
from hvdarts.models.provenance import hash_strings
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.keys import (
    COMMANDS,
    MAX_NAME_LENGTH,
    REFUSED_KEYS,
    SettingsByTarget,
    merge_settings,
    option_of,
    route_settings,
)
from hvdarts.utils.assignments import Scalar, scalar_text
from hvdarts.utils.errors import UsageError, printable

_MAX_VALUE_LENGTH, _MAX_SUFFIX_LENGTH = 40, 80  # In a row's name, and in its folder's.


@dataclass(frozen=True)
class Combination:
    """One value for each key of a sweep."""

    values: dict[str, Scalar]  # By key, for display.
    settings: SettingsByTarget

    def _assignments(self) -> list[str]:
        return [f"{key}={scalar_text(value)}" for key, value in self.values.items()]

    def name(self, row_name: str) -> str:
        """Return a name such as "Ours (weight=0.1)", or `row_name` if nothing is swept."""
        return f"{row_name} ({', '.join(self._assignments())})" if self.values else row_name

    @property
    def folder_suffix(self) -> str:
        """A text such as "-weight=0.1", which depends on nothing else in the study's file."""
        exact = "".join(f"-{text}" for text in sorted(self._assignments()))
        safe = re.sub(r"[^a-z0-9_.=+-]+", "_", exact, flags=re.IGNORECASE | re.ASCII)
        return (
            exact
            if safe[:_MAX_SUFFIX_LENGTH] == exact
            else _with_hash(safe, exact, _MAX_SUFFIX_LENGTH)
        )


def _with_hash(text: str, original: str, length: int) -> str:
    """Cut `text` to `length`, and add a hash that tells it from other versions of `original`."""
    return f"{text[:length]}-{hash_strings([original])[:6]}"


def flat_sweep(table: Overrides, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a sweep's keys and their values. TOML reads a key like search.epochs as a sub-table."""
    for key, value in table.items():
        name = prefix + key.replace("-", "_")
        if isinstance(value, dict) and value:
            yield from flat_sweep(value, f"{name}.")
        else:
            yield name, value


def count_combinations(table: Overrides) -> int:
    return math.prod(
        len(values) or 1 for _, values in flat_sweep(table) if isinstance(values, list)
    )


def _target_of(key: str, location: str, commands: list[str]) -> tuple[str, str]:
    """Return what a sweep's key changes, "search", "train" or "set", and the name to change there.

    `commands` are those that the row runs. A key that is no option is a setting of the method.
    """
    prefix, _, name = key.rpartition(".")
    prefix = "set" if prefix == "search.set" else prefix
    accepting = [command for command in COMMANDS if option_of(command, name)]
    if prefix not in ("", "set", *COMMANDS):
        raise UsageError(f"{location} must start with search., train. or set., or have no dot.")
    is_study_key = name in ("set", "benchmark", "baseline") or option_of("repeats", name)
    if prefix != "set" and (is_study_key or name in REFUSED_KEYS):
        advice = REFUSED_KEYS.get(
            name, "Sweep a flag of search.py or train.py, or a method's setting."
        )
        raise UsageError(f"{location} cannot be swept. {advice}")
    running = [command for command in accepting if command in commands]
    if not prefix and len(running) > 1:
        raise UsageError(
            f"{location} is a flag of both search.py and train.py. Write search.{name} or "
            f"train.{name}, or set.{name} for a setting of the method."
        )
    target = prefix or next(iter(running or accepting), "set" if "search" in commands else "train")
    if ("search" if target == "set" else target) not in commands:
        missing = "training, as its cells are looked up" if target == "train" else "search"
        raise UsageError(f"{location} has no effect, because the row has no {missing}. Remove it.")
    return target, name


def _shown(value: Any) -> Scalar:
    """Return a swept value in the form in which a row's name and a chart show it."""
    if isinstance(value, int | float):
        return value
    text = printable(" ".join(map(scalar_text, value)) if isinstance(value, list) else str(value))
    return text if len(text) <= _MAX_VALUE_LENGTH else _with_hash(text, text, _MAX_VALUE_LENGTH - 7)


def _choices(
    key: str, values: Any, target: tuple[str, str], location: str, errors: StudyErrors
) -> list[Combination]:
    """Check the values of one key of a sweep, and return a `Combination` for each."""
    if not (isinstance(values, list) and values):
        raise UsageError(f"{location}{key} must be a list of values, such as [0, 0.1, 1].")
    (owner, name), choices = target, list[Combination]()
    for value in values:
        table = {"set": {name: value}} if owner == "set" else {name: value}
        command = "search" if owner == "set" else owner
        settings = route_settings(table, location, [command], errors)
        if any(choice.settings == settings for choice in choices):
            raise UsageError(f"{location}{key} lists {value!r:.80} twice. Remove one of them.")
        if settings[command]:
            choices.append(Combination({key: _shown(value)}, settings))
    return choices


def expand_sweep(
    table: Overrides, location: str, commands: list[str], errors: StudyErrors
) -> list[Combination]:
    """Return every combination of the values in a row's `sweep` table. An empty table gives one.

    `location` names the table, and `commands` are those that the row runs. An invalid key is
    skipped, and recorded in `errors`.
    """
    axes: dict[tuple[str, str], list[Combination]] = {}
    for key, values in flat_sweep(table):
        where = f"{location}.{key[:MAX_NAME_LENGTH]}"
        with errors.collecting():
            owner, name = target = _target_of(key, where, commands)
            changed = target if owner == "set" else (owner, option_of(owner, name) or name)
            if changed in axes:
                raise UsageError(f"{where} sweeps {changed[1]} a second time. Remove one of them.")
            axes[changed] = _choices(key, values, target, f"{location}.", errors)
    return [
        Combination(
            {key: value for choice in choices for key, value in choice.values.items()},
            reduce(merge_settings, (choice.settings for choice in choices), SettingsByTarget()),
        )
        for choices in product(*filter(None, axes.values()))
    ]
