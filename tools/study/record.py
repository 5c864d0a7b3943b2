"""Saves the settings of `hvdarts study`, so that a resumed study can reject changed settings."""

import json
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.tools.study.files import study_file, update_study_file
from hvdarts.tools.study.jobs import has_begun
from hvdarts.tools.study.keys import COMMANDS
from hvdarts.tools.study.migration import upgrade_record
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.files import is_locked
from hvdarts.utils.option_rules import UNCHANGEABLE, Compare
from hvdarts.utils.options import format_value, options_with

RECORD_FILE, RECORD_VERSION = "settings.json", 1


@dataclass(frozen=True)
class RowRecord:
    """The content of a row's settings.json. Both dicts have a key for each command of the row."""

    settings: dict[str, dict[str, Any]]
    inputs: dict[str, dict[str, str]]  # A hash of each input, such as the data or a file of code.
    old_defaults: bool  # Whether the study was begun by an older release, whose defaults it keeps.

    def without_settings(self, command: str, names: Container[str]) -> "RowRecord":
        if command not in self.settings:
            return self
        kept = {name: value for name, value in self.settings[command].items() if name not in names}
        return replace(self, settings=self.settings | {command: kept})


def compared_settings(command: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of `settings` that affect scores, and so must not change when a study resumes.

    `command` is "search" or "train". Most paths are left out, because input files are compared by
    their hashes instead. The values are as they will be read back from JSON.
    """
    ignored = options_with(COMMANDS[command], Compare.NEVER, Compare.BY_CONTENT)
    # A path that a resume may not change, such as a search's --init-from, is compared as text too.
    ignored -= options_with(COMMANDS[command], *UNCHANGEABLE)
    compared = {key: value for key, value in settings.items() if key not in ignored}
    return json.loads(json.dumps(compared))


def read_record(row_folder: Path) -> RowRecord | None:
    """Return the content of a row's settings.json, or None if the file is not a study's record."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stored = upgrade_record(json.loads((row_folder / RECORD_FILE).read_bytes()))
        commands = [name for name in COMMANDS if name in stored]
        if stored["version"] == RECORD_VERSION and commands:
            return RowRecord(
                {name: compared_settings(name, stored[name]["settings"]) for name in commands},
                {name: dict(stored[name]["inputs"]) for name in commands},
                bool(stored["old_defaults"]),
            )
    return None


def begun_commands(row_folder: Path) -> list[str]:
    """Return the commands that have started in a row's folder: [], ["search"] or both.

    Do not call this while holding a lock on a .job-* file in `row_folder`. It opens and closes
    those files, and closing a file releases the process's POSIX lock on it.
    """
    is_running = any(map(is_locked, row_folder.glob(".job-*")))
    if is_running or any(map(has_begun, row_folder.glob("train-*-*/"))):
        return list(COMMANDS)
    return ["search"] if any(map(has_begun, row_folder.glob("search-*/"))) else []


def _changes(command: str, stored: RowRecord, current: RowRecord) -> list[str]:
    """Describe each difference between a study's saved settings and its current settings.

    An example is "train.epochs (10 then, 20 now)". `command` is "search" to compare search.py's
    settings, or "train" to compare train.py's.
    """
    if (command in stored.settings) != (command in current.settings):
        return [f"whether it has a {command}"]
    if command not in current.settings:
        return []

    def text(value: object) -> str:
        return format_value(tuple(value) if isinstance(value, list) else value)

    old, new = stored.settings[command], current.settings[command]
    values = [(key, old.get(key), new.get(key)) for key in old | new]
    inputs = current.inputs[command]
    values += [(key, then, inputs.get(key, then)) for key, then in stored.inputs[command].items()]
    return [
        f"{command}.{key} ({text(then)} then, {text(now)} now)"
        for key, then, now in values
        if then != now
    ]


def check_record(
    row_folder: Path, current: RowRecord, idle_settings: frozenset[str], overwrite: bool
) -> RowRecord:
    """Raise a UsageError if settings or input files changed after the runs in `row_folder` began.

    `current` holds the present settings and input hashes. Return it with the stored hash of any
    input that was not read this time. Training settings in `idle_settings` are not compared. Do not
    call this while holding a lock on one of the row's jobs.
    """
    # In this order, because another process writes the record before it begins a run.
    begun, stored = begun_commands(row_folder), read_record(row_folder)
    if stored is None:
        if begun:
            raise UsageError(
                f"{row_folder} holds runs, but no {RECORD_FILE} that this version of hvdarts can "
                "read as a study's. Choose another --save."
            )
        study_file(row_folder / RECORD_FILE, overwrite).check()
        return current
    stored = stored.without_settings("train", idle_settings)
    if "train" in stored.settings and "train" not in current.settings:
        # The cells are looked up for now. Trainings may go on once the benchmark is removed.
        settings = current.settings | {"train": stored.settings["train"]}
        current = replace(current, settings=settings, inputs=current.inputs | {"train": {}})
    changes = [text for command in begun for text in _changes(command, stored, current)]
    if changes:
        only_training = "search" in current.settings and not _changes("search", stored, current)
        raise UsageError(
            f"the row has changed since its runs began: {join_first(changes)}. Undo that, choose "
            "another --save, give the row another name, or "
            f"remove {row_folder / 'train-*' if only_training else row_folder}."
        )
    inputs = {
        command: stored.inputs[command] | hashes if command in begun else hashes
        for command, hashes in current.inputs.items()
    }
    return replace(current, inputs=inputs)


def write_record(row_folder: Path, record: RowRecord, overwrite: bool) -> None:
    """Write a row's settings.json, unless it already says the same. Hold the study's lock."""
    stored = read_record(row_folder)
    if stored == record:
        return
    content: dict[str, Any] = {"version": RECORD_VERSION, "old_defaults": record.old_defaults}
    for command, settings in record.settings.items():
        content[command] = {"settings": settings, "inputs": record.inputs[command]}
    text = json.dumps(content, indent=2) + "\n"
    update_study_file(row_folder / RECORD_FILE, text, stored is not None, overwrite)
