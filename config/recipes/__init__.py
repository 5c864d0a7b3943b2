"""Reads recipes, which are named presets of options stored as TOML files.

The recipes of train.py are in this folder.
"""

from functools import cache
from pathlib import Path
from typing import Any

from hvdarts.config.options import SharedOptions, TrainOptions
from hvdarts.utils.options import read_toml


@cache  # A study reads a recipe dozens of times for each of its rows.
def _read_once(options_type: type, path: Path) -> dict[str, Any]:
    return read_toml(options_type, path)


def read_recipe(name: str, options_type: type[SharedOptions] = TrainOptions) -> dict[str, Any]:
    cls: type = options_type
    return dict(_read_once(cls, options_type.recipe_folder / f"{name}.toml"))
