"""The cell that a run's folder holds: the result of a search, or the cell of a training run."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdarts.models.errors import Caution, ModelError
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.storage import is_ours
from hvdarts.models.genotype.parsing.texts import read_text
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.provenance import Provenance

GENOTYPE_FILE, GENOTYPE_VERSION = "genotype.json", 1
CHECKPOINT_FILE = "checkpoint.pth.tar"
_FACTS: dict[str, type] = dict.fromkeys(
    ("recipe", "operations", "settings", "search", "scope"), str
)
_FACTS |= dict.fromkeys(("seed", "epoch", "epochs"), int) | {"device_seconds": float}


def _checkpoint_in(folder: Path) -> dict[str, Any]:
    content = read_content(path) if os.path.isfile(path := folder / CHECKPOINT_FILE) else {}
    return content if is_ours(content) else {}


def _searched(path: Path) -> tuple[Cells, Provenance]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ModelError(f"its {path.name} is damaged. Give the search's log.txt instead.")
    if values.get("version", GENOTYPE_VERSION) != GENOTYPE_VERSION:
        raise ModelError(f"its {path.name} has a format of another version. Upgrade hvdarts.")
    facts = {key: values[key] for key, kind in _FACTS.items() if type(values.get(key)) is kind}
    doubts = list(map(str, found)) if isinstance(found := values.get("doubts"), list) else []
    if facts.keys() >= {"epoch", "epochs"} and facts["epoch"] < facts["epochs"]:
        doubts.append(
            f"its search has done {facts['epoch']} of its {facts['epochs']} epochs, so it may "
            "still change"
        )
    try:
        known = (
            Provenance.from_dict(values["provenance"]) if "provenance" in values else Provenance()
        )
        known = replace(known, doubts=tuple(doubts))
    except (TypeError, ValueError, KeyError):
        raise ModelError(f"its {path.name} is damaged. Search again.") from None
    if content := _checkpoint_in(path.parent):
        search = Provenance.from_dict(content["provenance"])
        facts |= {"search": " ".join(search.facts().values())}
        # One that went on from another search is no more of a repeat than that one was.
        facts |= {key: value for key, value in search.cell_origin.items() if key == "seed"}
        earlier = search.cell_origin.get("device_seconds", 0)
        facts |= {"device_seconds": content["progress"]["device_seconds"] + earlier}
        known = replace(known, searched=search.searched, code=search.code, method=search.method)
    return Cells.from_dict(values), replace(known, cell_origin={"file": str(path)} | facts)


def read_folder(folder: Path) -> tuple[Cells, Provenance]:
    """With what is known of the cell alone."""
    if os.path.isfile(path := folder / GENOTYPE_FILE):
        return _searched(path)
    content, path = _checkpoint_in(folder), folder / CHECKPOINT_FILE
    if not (content and content["network"]["cells"]):
        raise ModelError(
            f"the folder has no {GENOTYPE_FILE} and no checkpoint that records a cell. Give the "
            "folder of a search that has finished an epoch, or a file that holds the genotype."
        )
    network, run = content["network"], Provenance.from_dict(content["provenance"])
    own = {"operations": network["operations"]["name"]} if "operations" in network else {}
    origin = run.cell_origin | {"file": str(path)} | own
    known = Provenance(
        searched=run.searched, cell_origin=origin, method=run.method, doubts=run.doubts
    )
    return Cells.from_dict(network["cells"]), known


def origin_of_file(path: Path, cells: Cells) -> Provenance:
    """For a copy of a genotype.json, or a file in a search's folder such as its log."""
    for file in (path, path.with_name(GENOTYPE_FILE)):
        with suppress(ModelError):
            found, known = _searched(file)
            if found == cells and "recipe" in known.cell_origin:
                return known
            if file != path and path.name == "log.txt":  # An earlier epoch's.
                return Provenance(searched=known.searched, code=known.code)
    return Provenance()


def notes_about(known: Provenance) -> list[str]:
    origin, warnings = known.cell_origin, [Caution(f"{remark}.") for remark in known.remarks()]
    facts = ", ".join(
        f"{key} {origin[key]}" for key in ("recipe", "seed", "epoch") if key in origin
    )
    source = f"The cell is from {origin.get('file')}" + f" ({facts})" * bool(facts) + "."
    return [source] * bool(origin) + warnings
