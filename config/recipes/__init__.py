"""Reads recipes, which are named presets of options stored as TOML files.

The recipes of train.py are in this folder.
"""

from typing import Any

from hvdarts.config.options import SharedOptions, TrainOptions
from hvdarts.utils.options import read_toml


def read_recipe(name: str, options_type: type[SharedOptions] = TrainOptions) -> dict[str, Any]:
    return read_toml(options_type, options_type.recipe_folder / f"{name}.toml")
