"""What a search leaves: its cell in each row and in genotype.json, and the command to train it."""

import hashlib
import json
import shlex
from dataclasses import asdict
from pathlib import Path

from config.resuming import MAY_CHANGE
from config.search import ResolvedSearch
from models.origin import GENOTYPE_FILE, GENOTYPE_VERSION
from models.wiring import Cells
from nas.architecture import Architecture
from nas.derive import derive_cells, has_collapsed
from nas.space import SKIP
from runfolder.progress import Row
from runtime.shared_data import data_flags

KINDS = ("normal", "reduce")


def architecture_row(architecture: Architecture, max_skips: int | None) -> Row:
    cells = derive_cells(architecture.spec, architecture.scores().detach().cpu(), max_skips)
    weights = architecture.weights().detach().double().round(decimals=6).tolist()
    entropies = zip(KINDS, architecture.entropy().tolist(), strict=True)
    return {
        "genotype": cells.text(),
        "cells": cells.to_dict(),
        **{f"entropy_{kind}": entropy for kind, entropy in entropies},
        "weights": dict(zip(KINDS, weights, strict=True)),
    }


def _settings_digest(options: ResolvedSearch) -> str:
    """Equal for searches that differ only in seed. Defaults are left out, as versions add some."""
    skipped = MAY_CHANGE | {"seed"}
    own = sorted(item for item in asdict(options).items() if item[0] not in skipped)
    chosen = [(key, value) for key, value in own if value != getattr(ResolvedSearch, key, None)]
    return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:8]


def genotype_file(cells: Cells, epoch: int | None, options: ResolvedSearch) -> dict[str, str]:
    facts: Row = {"version": GENOTYPE_VERSION, "recipe": options.recipe, "seed": options.seed}
    facts["settings"] = _settings_digest(options)
    if epoch is not None:
        facts |= {"epoch": epoch, "epochs": options.epochs}
    if options.operations:
        facts["operations"] = Path(options.operations).name
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in (cells.to_dict() | facts).items())
    return {GENOTYPE_FILE: "{\n" + ",\n".join(lines) + "\n}\n"}


def collapse_warning(cells: Cells, options: ResolvedSearch) -> list[str]:
    """It names only the remedies that this search has not used, and that would change its cell."""
    skips = sum(name == SKIP for name, _ in cells.normal.edges)
    remedies = {
        "with --recipe beta-darts": not options.beta_decay,
        "with --recipe pc-darts": options.partial_channels == 1,
        "with --max-skips 2": skips > 2,
        "for fewer --epochs": skips > 2,
        "with more --epochs before --arch-start-epoch, as pools lead early on": skips <= 2,
    }
    warning = (
        "The cell has collapsed: over half of its normal edges are skip connections or pools, "
        f"and such cells train badly. Search {', or '.join(filter(remedies.get, remedies))}."
    )
    return [warning] * has_collapsed(cells)


def closing_lines(cells: Cells, options: ResolvedSearch, folder: Path) -> list[str]:
    """The last one is a command."""
    words = ["python", "train.py", "--arch", str(folder), *data_flags(options)]
    words += ["--recipe", "demo"] * (options.recipe == "demo")
    return [f"genotype = {cells.text()}", "To train this cell:", shlex.join(words)]
