"""Reads status.json, in which a run records its state and progress."""

import json
from pathlib import Path
from typing import Any


def read_status(folder: Path) -> dict[str, Any]:
    """Return the content of a run's status.json, or an empty dict if it cannot be read."""
    try:
        status = json.loads((folder / "status.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return status if isinstance(status, dict) else {}
