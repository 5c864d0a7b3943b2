"""Saves the settings of `hvdarts study`, so that a resumed study can reject changed settings."""

import json
from pathlib import Path
from typing import Any

from hvdarts.models.files.migration import upgrade_study_inputs
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.models.provenance import hash_strings
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.tools.study.preflight import CheckedRow, CheckedRun
from hvdarts.tools.study.rows import COMMANDS
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.files import is_locked, write_result
from hvdarts.utils.option_rules import UNCHANGEABLE, Compare
from hvdarts.utils.options import format_value, options_with

RECORD_FILE, RECORD_VERSION = "settings.json", 1
RowRecord = dict[str, dict[str, dict[str, Any]]]  # By command: its "settings" and its "inputs".


def _compared(command: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of `settings` that affect scores, and so must not change when a study resumes.

    `command` is "search" or "train". Most paths are left out, because input files are compared by
    their hashes instead.
    """
    ignored = options_with(COMMANDS[command], Compare.NEVER, Compare.BY_CONTENT)
    # A path that a resume may not change, such as a search's --init-from, is compared as text too.
    ignored -= options_with(COMMANDS[command], *UNCHANGEABLE)
    return {key: value for key, value in settings.items() if key not in ignored}


def _input_hashes(run: CheckedRun, has_placeholder: bool) -> dict[str, str]:
    """Return hashes of a run's inputs, such as its data and code, to detect later changes.

    `has_placeholder` means that the run's architecture is not known yet. In that case, only the
    data is described.
    """
    facts = run.provenance.facts() | {"space": f"#{hash_strings([str(run.edges)])[:8]}"}
    if has_placeholder:
        return {key: value for key, value in facts.items() if key in ("data", "pixels", "shrunk")}
    return facts


def make_record(checked: CheckedRow) -> RowRecord:
    """Return the settings and input hashes of one method that `hvdarts study` compares.

    The result has an entry for "train" and, if the method searches, for "search". The caller saves
    it as settings.json, so that a resumed study can detect changes.
    """
    record = {
        command: {
            "settings": _compared(command, settings),
            "inputs": _input_hashes(
                checked.runs[command], command == "train" and "search" in checked.runs
            ),
        }
        for command, settings in checked.row.settings.items()
    }
    return json.loads(json.dumps(record))  # As it will be read back.


def _read_record(row_folder: Path) -> RowRecord | None:
    """Return the run settings and input hashes that a study saved in `row_folder`/settings.json.

    Return None if that file does not exist.
    """
    path = row_folder / RECORD_FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == RECORD_VERSION:
            return {
                command: {
                    "settings": _compared(command, dict(stored[command]["settings"])),
                    "inputs": upgrade_study_inputs(dict(stored[command]["inputs"])),
                }
                for command in COMMANDS
                if command in stored
            }
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UsageError(
        f"{path} was not written by a study, or is from a newer hvdarts. Choose another --save."
    )


def _begun_commands(row_folder: Path) -> list[str]:
    """Return the phases that have started in `row_folder`: [], ["search"] or ["search", "train"].

    `row_folder` holds the runs of one method that `hvdarts study` compares.
    """

    # A run has begun if it is running, or has saved a checkpoint or a genotype.
    def has_begun(run: Path) -> bool:
        has_result = (run / GENOTYPE_FILE).exists() or any(run.glob("*.pth.tar"))
        return has_result or ((run / LOCK_FILE).exists() and is_locked(run / LOCK_FILE))

    if any(map(has_begun, row_folder.glob("train-*-*/"))) or any(
        map(is_locked, row_folder.glob(".job-*"))
    ):
        return list(COMMANDS)
    return ["search"] if any(map(has_begun, row_folder.glob("search-*/"))) else []


def _changes(command: str, stored: RowRecord, current: RowRecord) -> list[str]:
    """Describe each difference between a study's saved settings and its current settings.

    An example is "train.epochs (10 then, 20 now)". `command` is "search" to compare search.py's
    settings, or "train" to compare train.py's.
    """
    if (command in stored) != (command in current):
        return [f"whether it has a {command}"]
    if command not in current:
        return []

    def text(value: object) -> str:
        return format_value(tuple(value) if isinstance(value, list) else value)

    old, new = stored[command], current[command]
    keys = [("settings", key) for key in old["settings"] | new["settings"]]
    keys += [("inputs", key) for key in old["inputs"] if key in new["inputs"]]
    return [
        f"{command}.{key} ({text(old[part].get(key))} then, {text(new[part].get(key))} now)"
        for part, key in keys
        if old[part].get(key) != new[part].get(key)
    ]


def require_unchanged(row_folder: Path, current: RowRecord) -> None:
    """Raise a UsageError if settings or input files changed after the runs in `row_folder` began.

    `current` holds the present settings and input hashes. Do not call this while holding a lock on
    a .job-* file in `row_folder`, because the call would release that lock.
    """
    # `_begun_commands` opens and closes the .job-* files, and closing a file releases the
    # process's POSIX lock on it.
    stored, begun = _read_record(row_folder), _begun_commands(row_folder)
    if stored is None and begun:
        raise UsageError(f"{row_folder} holds runs that no study made. Choose another --save.")
    changes = [text for command in begun for text in _changes(command, stored or {}, current)]
    if changes:
        only_training = not _changes("search", stored or {}, current) and "search" in current
        raise UsageError(
            f"the row has changed since its runs began: {join_first(changes)}. Undo that, give it "
            f"another name, or remove {row_folder / 'train-*' if only_training else row_folder}."
        )


def write_record(row_folder: Path, record: RowRecord) -> None:
    text = json.dumps({"version": RECORD_VERSION} | record, indent=2)
    write_result(row_folder / RECORD_FILE, text + "\n")
