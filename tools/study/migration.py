"""Lets a study that an older release began go on with its settings, and lose none of its files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdarts.config.migration import CHANGED_DEFAULTS, read_config
from hvdarts.config.request import Overrides
from hvdarts.models.files.migration import upgrade_study_inputs
from hvdarts.tools.study.files import backup_path
from hvdarts.tools.study.jobs import has_begun
from hvdarts.tools.study.keys import COMMANDS
from hvdarts.tools.study.rows import StudyRow
from hvdarts.utils.files import reporting_write_errors

# The settings that repeat what older releases did by default.
_OLD_DEFAULTS = {"group_by": "none"}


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
        upgraded[command] = stored[command] | {"inputs": inputs}
    return upgraded


def settings_of_begun_runs(row: StudyRow, row_folder: Path) -> dict[str, Overrides]:
    """Return, by command, the settings that make a row's new seeds run as its begun ones did."""
    configs: dict[str, Overrides] = {command: {} for command in COMMANDS}
    for command, options_type in COMMANDS.items():
        files = sorted(row_folder.glob(f"{command}-*/config.toml"))
        file = next((file for file in files if has_begun(file.parent)), None)
        if file:
            configs[command] = read_config(options_type, file)
    configs["train"].setdefault("recipe_version", 1)
    if configs["search"]:
        configs["search"].setdefault("recipe_version", 1)
    if "final_image_size" in configs["search"]:  # The search's budget is for this size.
        configs["train"].setdefault("image_size", configs["search"]["final_image_size"])
    return {
        command: {
            name: configs[command][name]
            for name in CHANGED_DEFAULTS
            if name in configs[command] and name not in settings
        }
        for command, settings in row.settings.items()
    }


def with_old_defaults(row: StudyRow, begun: dict[str, Overrides]) -> StudyRow:
    """Return `row` with older releases' defaults. `begun` is from `settings_of_begun_runs`."""
    settings = {
        command: _OLD_DEFAULTS | begun[command] | values for command, values in row.settings.items()
    }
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
