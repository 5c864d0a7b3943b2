"""The training recipes, as TOML files, and the function that reads any command's recipe."""

from typing import Any

from hvdarts.config.options import Options, SharedOptions
from hvdarts.utils.options import read_toml


def read_recipe(name: str, asks: type[SharedOptions] = Options) -> dict[str, Any]:
    return read_toml(asks, asks.recipe_folder / f"{name}.toml")
