"""Lets a study that an older release began go on with its settings, and lose none of its files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdarts.models.files.migration import upgrade_study_inputs
from hvdarts.tools.study.files import backup_path
from hvdarts.tools.study.rows import COMMANDS, StudyRow
from hvdarts.utils.files import reporting_write_errors

# The settings that repeat what older releases did by default.
_OLD_DEFAULTS: dict[str, Any] = {}


def upgrade_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a row's settings.json in today's form."""
    if "old_defaults" in stored:
        return stored
    upgraded = stored | {"old_defaults": True}
    for command in COMMANDS.keys() & stored.keys():
        inputs = upgrade_study_inputs(dict(stored[command]["inputs"]))
        if command == "search":
            # This hash of the search given as init_from was computed from other parts then, and
            # cannot be converted. The path of that search is still compared.
            inputs.pop("weights", None)
        settings = _OLD_DEFAULTS | stored[command]["settings"]
        upgraded[command] = {"settings": settings, "inputs": inputs}
    return upgraded


def with_old_defaults(row: StudyRow) -> StudyRow:
    """Return `row` with the settings that make it split the data as older releases did."""
    settings = {command: _OLD_DEFAULTS | values for command, values in row.settings.items()}
    return replace(row, settings=settings)


def set_aside_old_tables(paths: list[Path]) -> list[str]:
    """Rename the tables of an older release, and return a line to print for each.

    They have no digest, so nothing shows whether the user has edited them.
    """
    lines = []
    for path in filter(os.path.isfile, paths):
        with reporting_write_errors(path):
            kept = path.rename(backup_path(path))
        lines.append(f"An older release wrote {path}. It is kept as {kept.name}.")
    return lines
