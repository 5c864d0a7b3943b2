"""Reads config files of any release, and keeps the defaults with which a stored run began."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hvdarts.config.options import ResolvedOptions, SharedOptions, TrainOptions
from hvdarts.utils.options import check_table, option_aliases
from hvdarts.utils.toml_files import load_toml

_EARLIER_MIN_IMAGE_SIZE = 28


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


def earlier_defaults(
    requested: SharedOptions, stored: ResolvedOptions, small_size: int | None
) -> dict[str, Any]:
    """Return the values in a run's `stored` options that are the defaults of an earlier release.

    Earlier releases did not scale the minimum learning rate with --global-batch-size, and enlarged
    images under 28 px to that size. The command that began such a run must still resume it.
    `requested` holds that command's options before resolving, and `small_size` is the images' side.
    """
    values: dict[str, Any] = {}
    if stored.learning_rate_min == requested.learning_rate_min:
        values["learning_rate_min"] = stored.learning_rate_min
    was_enlarged = small_size and small_size < stored.image_size == _EARLIER_MIN_IMAGE_SIZE
    if was_enlarged and stored.network == "cifar" and requested.image_size is None:
        values["image_size"] = stored.image_size
    return values
