"""The recipes in this folder."""

from pathlib import Path
from typing import Any

from config.options import Options, SharedOptions
from utils.options import read_toml


def read_recipe(name: str, asks: type[SharedOptions] = Options) -> dict[str, Any]:
    return read_toml(asks, Path(__file__).parent / asks.recipe_folder / f"{name}.toml")
