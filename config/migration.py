"""Reads config files of any release, and keeps the defaults with which a stored run began."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hvdarts.config.options import SharedOptions, TrainOptions
from hvdarts.utils.options import check_table, option_aliases
from hvdarts.utils.toml_files import load_toml

_EARLIER_MIN_IMAGE_SIZE = 28
# The options whose defaults have changed. A begun run keeps its values of them.
CHANGED_DEFAULTS = ("image_size", "learning_rate_min", "recipe_version")


def read_config(options_type: type, path: Path) -> dict[str, Any]:
    """Read a TOML config file, validate it, and return its option values by name."""
    # The first release with a search also wrote train.py's options into a search's config.toml,
    # although the search never read them. Such an option is ignored if it has its default value.
    known = option_aliases(options_type)
    obsolete = {
        name: json.dumps(default)
        for name, default in asdict(TrainOptions()).items()
        if name not in known
    }
    table = {
        key: value
        for key, value in load_toml(path).items()
        if obsolete.get(key) != json.dumps(value, default=str)
    }
    return check_table(options_type, table, path)


def with_stored_version(
    options_type: type[SharedOptions], config: dict[str, Any]
) -> dict[str, Any]:
    """Return the values of a config file, plus the recipe's version if a run left that unset.

    A run stores no number for a recipe's first version, whereas a user who gives none means the
    latest.
    """
    if options_type.stored_config_keys <= config.keys() and options_type.has_versions(config):
        return {"recipe_version": 1} | config
    return config


def earlier_defaults(
    requested: SharedOptions, network: str, small_size: int | None
) -> dict[str, Any]:
    """Return the values that earlier releases gave the options whose defaults have changed.

    They did not scale the minimum learning rate with --global-batch-size, and enlarged images under
    28 px to that size. `requested` holds a command's options before resolving, and `small_size` is
    the images' side.
    """
    values: dict[str, Any] = {"learning_rate_min": requested.learning_rate_min}
    was_enlarged = small_size and small_size < _EARLIER_MIN_IMAGE_SIZE and network == "cifar"
    if was_enlarged and requested.image_size is None:
        values["image_size"] = _EARLIER_MIN_IMAGE_SIZE
    return values
