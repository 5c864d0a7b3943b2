"""What a search leaves: its cell in each row and in genotype.json, and the command to train it."""

import hashlib
import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path

from config.options import Options
from config.request import Layer, Request
from config.resolve import DataTraits, resolve
from config.resuming import MAY_CHANGE
from config.search import SKIP, ResolvedSearch
from models.genotype.run_cell import GENOTYPE_FILE, GENOTYPE_VERSION
from models.genotype.wiring import Cells
from nas.architecture import Architecture
from nas.derive import derive_cells, has_collapsed
from runfolder.progress import Progress, Row
from runtime.shared_data import data_flags
from utils.options import flag_name

KINDS = ("normal", "reduce")
DIVERGED_LOSS = 100  # Guessing among a million classes has a loss of 14.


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


def is_finite(row: Row) -> bool:
    """Whether the supernet's outputs were."""
    return row["val_loss"] is not None and math.isfinite(row["val_loss"])


def _took_a_step(row: Row) -> bool:
    """A skipped step adds nothing to the training figures."""
    return bool(row["train_loss"] or row["train_top1"])


def _unlearnt(options: ResolvedSearch, progress: Progress) -> str | None:
    # Stable ranks are measured only as an epoch ends.
    rows = progress.history + progress.evaluations * (options.method == "gradient")
    rows = [row for row in rows if row["epoch"] > options.arch_start_epoch]
    if any(map(_took_a_step, rows)):
        return None
    why = f"the architecture learns only from epoch {options.arch_start_epoch + 1}"
    if rows:
        why = "every step of the architecture was skipped"
    elif options.method != "gradient":
        why = "no epoch of its search has ended"
    return f"it is only the random start, as {why}"


def _diverged(progress: Progress, row: Row) -> str | None:
    if not is_finite(row):
        return "its search diverged, and the supernet's outputs are not finite"
    if progress.history and not _took_a_step(progress.history[-1]):
        return "its search diverged, and all steps of the last epoch were not finite"
    if row["train_loss"] > DIVERGED_LOSS:
        return f"its search diverged, to a training loss of {row['train_loss']:.3g}"
    return None


def doubts(options: ResolvedSearch, progress: Progress) -> list[str]:
    """Why the latest cell is no result. Each phrase can follow "this cell is doubtful: "."""
    if not (row := progress.last_row):  # A random control has no rows.
        return []
    found = [_unlearnt(options, progress), _diverged(progress, row)]
    if has_collapsed(Cells.from_dict(row["cells"])):
        found.append("it has collapsed, with skips or pools on over half of its normal edges")
    return list(filter(None, found))


def _settings_digest(options: ResolvedSearch) -> str:
    """Equal for searches that differ only in seed. Defaults are left out, as versions add some."""
    skipped = MAY_CHANGE | {"seed"}
    own = sorted(item for item in asdict(options).items() if item[0] not in skipped)
    chosen = [(key, value) for key, value in own if value != getattr(ResolvedSearch, key, None)]
    return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:8]


def genotype_file(cells: Cells, options: ResolvedSearch, progress: Progress) -> dict[str, str]:
    recipe = "random" if options.method == "random" else options.recipe  # Not "darts", say.
    facts: Row = {"version": GENOTYPE_VERSION, "recipe": recipe, "seed": options.seed}
    facts["settings"] = _settings_digest(options)
    if progress.last_row:
        facts |= {"epoch": len(progress.history), "epochs": options.epochs}
    if found := doubts(options, progress):
        facts["doubts"] = found
    if options.operations:
        facts["operations"] = Path(options.operations).name
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in (cells.to_dict() | facts).items())
    return {GENOTYPE_FILE: "{\n" + ",\n".join(lines) + "\n}\n"}


def _against_collapse(cells: Cells, options: ResolvedSearch) -> str:
    """Only the remedies that this search has not used, and that would change its cell."""
    skips = sum(name == SKIP for name, _ in cells.normal.edges)
    remedies = {
        "with --recipe beta-darts": not options.beta_decay,
        "with --recipe pc-darts": options.partial_channels == 1,
        "with --max-skips 2": skips > 2,
        "for fewer --epochs": skips > 2,
        "with more --epochs before --arch-start-epoch, as pools lead early on": skips <= 2,
    }
    return f"Search {', or '.join(filter(remedies.get, remedies))}."


def collapse_warning(cells: Cells, options: ResolvedSearch) -> list[str]:
    warning = (
        "The cell has collapsed: over half of its normal edges are skip connections or pools, "
        f"and such cells train badly. {_against_collapse(cells, options)}"
    )
    return [warning] * has_collapsed(cells)


def doubt_lines(cells: Cells, options: ResolvedSearch, progress: Progress) -> list[str]:
    lines = [f"warning: this cell is doubtful: {doubt}." for doubt in doubts(options, progress)]
    if len(lines) == 1 and has_collapsed(cells):  # Otherwise the collapse is only a symptom.
        lines[0] += f" Such cells train badly. {_against_collapse(cells, options)}"
    return lines


def _training_flags(options: ResolvedSearch, traits: DataTraits) -> list[str]:
    """The recipe that fits the search's network, and what that recipe would choose otherwise."""
    default = Options.default_recipe
    recipe = "cifar10" if options.network == "cifar" else default
    recipe = "demo" if options.recipe == "demo" else recipe
    flags: Layer = {} if recipe == default else {"recipe": recipe}
    for name in ("network", "image_size"):  # The usual size depends on the network.
        if getattr(resolve(Request(recipe, {}, flags), 1, traits), name) != getattr(options, name):
            flags[name] = getattr(options, name)
    return [word for name, value in flags.items() for word in (flag_name(name), str(value))]


def closing_lines(
    cells: Cells, options: ResolvedSearch, traits: DataTraits, folder: Path
) -> list[str]:
    """The last one is a command."""
    words = ["python", "train.py", "--arch", str(folder), *data_flags(options)]
    words += _training_flags(options, traits)
    return [f"genotype = {cells.text()}", "To train this cell:", shlex.join(words)]
