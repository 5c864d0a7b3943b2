"""Reads the genotype from the run folder of a search or a training run."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdarts.models.errors import ModelError, WarningText
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.storage import is_hvdarts_file
from hvdarts.models.genotype.parsing.texts import read_text
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.provenance import Provenance

GENOTYPE_FILE, GENOTYPE_VERSION = "genotype.json", 1
CHECKPOINT_FILE = "checkpoint.pth.tar"
_BASE64_HASHES = re.compile(r'(?<="base64":) ?"[\w+/=]*"')
# The entries of genotype.json that are copied into the provenance's `cell_origin`, and their types.
_ORIGIN_FIELDS: dict[str, type] = dict.fromkeys(
    ("recipe", "operations", "settings", "search", "scope"), str
)
_ORIGIN_FIELDS |= dict.fromkeys(("seed", "epoch", "epochs"), int) | {"device_seconds": float}
_ORIGIN_FIELDS |= {"budget": dict, "set": dict}


def _read_latest_checkpoint(folder: Path) -> dict[str, Any]:
    """Load a run folder's latest checkpoint as a dict, or return {} if hvdarts saved none there."""
    path = folder / CHECKPOINT_FILE
    content = read_content(path) if os.path.isfile(path) else {}
    return content if is_hvdarts_file(content) else {}


def cell_provenance(search: Provenance) -> Provenance:
    """Return the part of a search's provenance that travels with the cell that it found."""
    origin = {"search": " ".join(search.facts().values())}
    # A search that continued another is not an independent repeat, so it keeps the first seed.
    origin |= {key: value for key, value in search.cell_origin.items() if key == "seed"}
    return Provenance(
        searched=search.searched, code=search.code, method=search.method, cell_origin=origin
    )


def read_genotype_text(path: Path) -> str:
    """Read a file that holds a genotype, without the image hashes that a genotype.json has."""
    return _BASE64_HASHES.sub(' ""', read_text(path))


def _read_genotype_file(path: Path) -> tuple[Cells, Provenance]:
    """Read the genotype.json that a search wrote. Return (genotype, details of that search)."""
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ModelError(f"its {path.name} is damaged. Give the search's log.txt instead.")
    if values.get("version", GENOTYPE_VERSION) != GENOTYPE_VERSION:
        raise ModelError(f"its {path.name} has a format of another version. Upgrade hvdarts.")
    origin = {
        key: values[key]
        for key, value_type in _ORIGIN_FIELDS.items()
        if type(values.get(key)) is value_type
    }
    stored_warnings = values.get("doubts")
    warnings = list(map(str, stored_warnings)) if isinstance(stored_warnings, list) else []
    if origin.keys() >= {"epoch", "epochs"} and origin["epoch"] < origin["epochs"]:
        warnings.append(
            f"its search has done {origin['epoch']} of its {origin['epochs']} epochs, so it may "
            "still change"
        )
    try:
        provenance = (
            Provenance.from_dict(values["provenance"]) if "provenance" in values else Provenance()
        )
        origin |= provenance.cell_origin
    except (TypeError, ValueError, KeyError, AttributeError):
        raise ModelError(f"its {path.name} is damaged. Search again.") from None
    # A checkpoint adds how long the search took. Before release 0.4.0, only it named the images.
    content = _read_latest_checkpoint(path.parent)
    if content and content["command"] == "search":
        search = Provenance.from_dict(content["provenance"])
        from_checkpoint = cell_provenance(search)
        # A copy of genotype.json may lie beside the checkpoint of another search.
        if "provenance" not in values or from_checkpoint.cell_origin == provenance.cell_origin:
            provenance = from_checkpoint
            seconds = content["progress"]["device_seconds"]
            seconds += search.cell_origin.get("device_seconds", 0)
            origin |= provenance.cell_origin | {"device_seconds": seconds}
    elif "epochs" in origin and "provenance" not in values:
        warnings.append(
            f"its {path.name} is too old to record which images guided its search, so keep the "
            "search's checkpoint beside it"
        )
    origin = {"file": str(path)} | origin
    return Cells.from_dict(values), replace(provenance, doubts=tuple(warnings), cell_origin=origin)


def read_run_cell(folder: Path) -> tuple[Cells, Provenance]:
    """Read the genotype from the folder of a search or training run.

    Return (genotype, details of the search that found it).
    """
    path = folder / GENOTYPE_FILE
    if os.path.isfile(path):
        return _read_genotype_file(path)
    content, path = _read_latest_checkpoint(folder), folder / CHECKPOINT_FILE
    if not (content and content["network"]["cells"]):
        raise ModelError(
            f"the folder has no {GENOTYPE_FILE} and no checkpoint that records a cell. Give the "
            "folder of a search that has finished an epoch, or a file that holds the genotype."
        )
    network, run = content["network"], Provenance.from_dict(content["provenance"])
    operations = {"operations": network["operations"]["name"]} if "operations" in network else {}
    origin = run.cell_origin | {"file": str(path)} | operations
    provenance = Provenance(
        searched=run.searched, cell_origin=origin, method=run.method, doubts=run.doubts
    )
    return Cells.from_dict(network["cells"]), provenance


def provenance_of_file(path: Path, cells: Cells) -> Provenance:
    """Return details of the hvdarts search that found `cells`, a genotype read from `path`.

    The details come from `path` itself or from a genotype.json in the same folder. If neither
    describes that search, the result is empty.
    """
    for file in (path, path.with_name(GENOTYPE_FILE)):
        with suppress(ModelError):
            searched_cells, provenance = _read_genotype_file(file)
            if searched_cells == cells and "recipe" in provenance.cell_origin:
                return provenance
            if file != path and path.name == "log.txt":  # The cell of an earlier epoch.
                return Provenance(searched=provenance.searched, code=provenance.code)
    return Provenance()


def cell_origin_notes(provenance: Provenance) -> list[str]:
    """Return lines to print: the file that a genotype came from, then any warnings about it."""
    origin = provenance.cell_origin
    warnings: list[str] = [WarningText(f"{remark}.") for remark in provenance.warnings()]
    if not origin:
        return warnings
    details = ", ".join(
        f"{key} {origin[key]}" for key in ("recipe", "seed", "epoch") if key in origin
    )
    suffix = f" ({details})" if details else ""
    return [f"The cell is from {origin.get('file')}{suffix}.", *warnings]
