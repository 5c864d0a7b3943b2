"""Reads config files, including the config.toml files that earlier releases wrote."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hvdarts.config.options import TrainOptions
from hvdarts.utils.options import check_table, load_toml, option_aliases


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
