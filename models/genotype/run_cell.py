"""The cell that a run's folder holds: the result of a search, or the cell of a training run."""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..files.storage import is_ours, read_file
from .parsing.texts import read_text
from .wiring import Cells

GENOTYPE_FILE, GENOTYPE_VERSION = "genotype.json", 1
CHECKPOINT_FILE = "checkpoint.pth.tar"
_FACTS: dict[str, type] = dict.fromkeys(("recipe", "operations", "settings"), str)
_FACTS |= dict.fromkeys(("seed", "epoch", "epochs"), int)
Origin = dict[str, Any]  # The "file", and those of the facts above that it gives.


def _searched(path: Path) -> tuple[Cells, Origin]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ModelError(f"its {path.name} is damaged. Give the search's log.txt instead.")
    if values.get("version", GENOTYPE_VERSION) != GENOTYPE_VERSION:
        raise ModelError(f"its {path.name} has a format of another version. Upgrade hvdarts.")
    facts = {key: values[key] for key, kind in _FACTS.items() if type(values.get(key)) is kind}
    return Cells.from_dict(values), {"file": str(path)} | facts


def read_folder(folder: Path) -> tuple[Cells, Origin]:
    if os.path.isfile(path := folder / GENOTYPE_FILE):
        return _searched(path)
    content = read_file(path) if os.path.isfile(path := folder / CHECKPOINT_FILE) else {}
    if not (is_ours(content) and content["network"].get("cells")):
        raise ModelError(
            f"the folder has no {GENOTYPE_FILE} and no checkpoint that records a cell. Give the "
            "folder of a search that has finished an epoch, or a file that holds the genotype."
        )
    network = content["network"]
    own = {"operations": network["operations"]["name"]} if "operations" in network else {}
    return Cells.from_dict(network["cells"]), {"file": str(path)} | own


def notes_about(origin: Origin) -> list[str]:
    facts = ", ".join(
        f"{key} {origin[key]}" for key in ("recipe", "seed", "epoch") if key in origin
    )
    notes = [f"The cell is from {origin['file']}" + f" ({facts})" * bool(facts) + "."]
    if origin.keys() >= {"epoch", "epochs"} and origin["epoch"] < origin["epochs"]:
        notes.append(
            f"warning: that search has done {origin['epoch']} of its {origin['epochs']} epochs, "
            "so its cell may still change."
        )
    return notes
