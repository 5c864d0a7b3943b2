"""Reads recipes, which are named presets of options stored as TOML files.

The recipes of train.py are in this folder.
"""

from functools import cache
from typing import Any

from hvdarts.config.options import SharedOptions, TrainOptions
from hvdarts.utils.options import read_toml

_read_once = cache(read_toml)  # A study reads a recipe dozens of times for each of its rows.


def read_recipe(name: str, options_type: type[SharedOptions] = TrainOptions) -> dict[str, Any]:
    return dict(_read_once(options_type, options_type.recipe_folder / f"{name}.toml"))
