"""What a search leaves: its cell in each row and in genotype.json, and the command to train it."""

import hashlib
import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from hvdarts.config.resolve import DataTraits
from hvdarts.config.resuming import MAY_CHANGE
from hvdarts.models.errors import Caution
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE, GENOTYPE_VERSION
from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.final import training_flags
from hvdarts.nas.options import BudgetOptions, ResolvedSearch
from hvdarts.nas.spaces.costs import LATENCY, MULT_ADDS, PARAMETERS
from hvdarts.nas.spaces.rules import count_skips, has_collapsed
from hvdarts.nas.spaces.space import NONE, Space
from hvdarts.runfolder.progress import Progress, Row
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.shared_data import data_flags
from hvdarts.utils.options import flag_name, group

DIVERGED_LOSS = 100  # Guessing among a million classes has a loss of 14.


def cell_row(space: Space, cells: Cells, weights: Tensor) -> Row:
    """Its weights have a column for each of the space's candidates; None where an edge lacks it."""
    totals = weights.sum(2, keepdim=True)
    shares = torch.where((totals - 1).abs() < 1e-5, weights, weights / totals).nan_to_num()
    entropies = torch.special.entr(shares.clamp(min=0)).sum(2).mean(1).tolist()
    rounded = weights.double().round(decimals=6).tolist()
    by_name = [
        [dict(zip(*edge, strict=True)) for edge in zip(*kind, strict=True)]
        for kind in zip(space.names, rounded, strict=True)
    ]
    return {
        "genotype": cells.text(),
        "cells": cells.to_dict(),
        "skips": count_skips(cells),
        **{f"entropy_{kind}": x for kind, x in zip(space.kinds, entropies, strict=True)},
        "weights": {
            kind: [list(map(edge.get, space.candidates)) for edge in edges]
            for kind, edges in zip(space.kinds, by_name, strict=True)
        },
    }


def is_finite(row: Row) -> bool:
    """Whether the supernet's outputs were."""
    return row["val_loss"] is not None and math.isfinite(row["val_loss"])


def _took_a_step(row: Row) -> bool:
    """A skipped step adds nothing to the training figures."""
    return bool(row["train_loss"] or row["train_top1"])


def _unlearnt(options: ResolvedSearch, progress: Progress, learns: bool) -> str | None:
    # A method with no α judges only as an epoch ends.
    rows = progress.history + progress.evaluations * learns
    rows = [row for row in rows if row["epoch"] > options.arch_start_epoch]
    if any(map(_took_a_step, rows)):
        return None
    why = f"the architecture learns only from epoch {options.arch_start_epoch + 1}"
    if rows:
        why = "every step of the architecture was skipped"
    elif not learns:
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


def doubts(options: ResolvedSearch, progress: Progress, learns: bool) -> list[str]:
    """Why the latest cell is no result. Each phrase can follow "this cell is doubtful: "."""
    if not (row := progress.last_row):
        return []
    found = [_unlearnt(options, progress, learns), _diverged(progress, row), *row.get("doubts", ())]
    if has_collapsed(Cells.from_dict(row["cells"])):
        found.append("it has collapsed, with no weights on over half of its normal edges")
    return list(filter(None, found))


def settings_digest(options: ResolvedSearch) -> str:
    """Equal for searches that differ only in seed. Defaults are left out, as versions add some."""
    skipped = MAY_CHANGE | {"seed", "method_file", "init_from"}
    own = sorted(item for item in asdict(options).items() if item[0] not in skipped)
    chosen = [(key, value) for key, value in own if value != getattr(ResolvedSearch, key, None)]
    return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:8]


def identity(options: ResolvedSearch) -> Row:
    """What genotype.json says of any search."""
    facts = {"version": GENOTYPE_VERSION, "recipe": options.label, "seed": options.seed}
    return facts | {"settings": settings_digest(options)}


def _scope(options: ResolvedSearch) -> str:
    """A digest of which cells it could have given. Its fairest control has the same."""
    space, limits = options.first_space, asdict(group(BudgetOptions, options))
    idle = {NONE} if space.skeleton == "darts" else set()
    edges = [[sorted(set(edge) - idle) for edge in kind] for kind in space.offered]
    limits = limits | {"budget_weight": None} if options.has_budget else {}
    return hashlib.sha256(json.dumps([edges, options.max_skips, limits]).encode()).hexdigest()[:8]


def genotype_file(cells: Cells, options: ResolvedSearch, more: Row) -> dict[str, str]:
    facts = identity(options) | {"scope": _scope(options)}
    facts |= {key: value for key, value in more.items() if value not in ([], {})}
    if options.operations:
        facts["operations"] = Path(options.operations).name
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in (cells.to_dict() | facts).items())
    return {GENOTYPE_FILE: "{\n" + ",\n".join(lines) + "\n}\n"}


def against_collapse(cells: Cells, options: ResolvedSearch) -> str:
    """Only the remedies that this search has not used, and that would change its cell."""
    remedies = (
        options.remedies(options.partial_channels) + ["in a wider budget"] * options.has_budget
    )
    if count_skips(cells) > 2:
        remedies += ["with --max-skips 2, which needs no training", "for fewer --epochs"]
    else:
        remedies.append("with more --epochs before --arch-start-epoch, as pools lead early on")
    return f"Such cells train badly. Search {', or '.join(remedies)}."


def doubt_lines(cells: Cells, options: ResolvedSearch, found: list[str]) -> list[str]:
    alone = len(found) == 1 and has_collapsed(cells)  # Otherwise the collapse is only a symptom.
    remedy = f" {against_collapse(cells, options)}" if alone else ""
    return [Caution(f"this cell is doubtful: {doubt}.{remedy}") for doubt in found]


def cost_lines(costs: dict[str, float]) -> list[str]:
    units = {PARAMETERS: "parameters", MULT_ADDS: "mult-adds", LATENCY: "ms of latency"}
    words = (f"{cost:,.10g} {units[name]}" for name, cost in costs.items())
    return [f"Its final network has {' and '.join(words)}."] * bool(costs)


def closing_lines(
    cells: Cells, options: ResolvedSearch, traits: DataTraits, folder: Path
) -> list[str]:
    """The last one is a command."""
    words = ["python", "train.py", "--arch", str(folder), *data_flags(options)]
    for name, value in training_flags(options, traits).items():
        words += [flag_name(name), str(value)]
    return [f"genotype = {cells.text()}", "To train this cell:", shlex.join(words)]


def files_of(options: ResolvedSearch, progress: Progress, learns: bool) -> dict[str, str]:
    if not (row := progress.last_row):
        return {}
    facts = {"epoch": len(progress.history), "epochs": options.epochs}
    more = facts | {"doubts": doubts(options, progress, learns), "costs": row.get("costs", {})}
    return genotype_file(Cells.from_dict(row["cells"]), options, more)


def ending(
    options: ResolvedSearch, progress: Progress, learns: bool, traits: DataTraits, folder: Path
) -> list[str]:
    if not (row := progress.last_row):
        return []
    cells = Cells.from_dict(row["cells"])
    return [
        "These scores are the supernet's. The cell has none until it is trained.",
        *doubt_lines(cells, options, doubts(options, progress, learns)),
        *cost_lines(row.get("costs", {})),
        *closing_lines(cells, options, traits, folder),
    ]


def require_result(options: ResolvedSearch, progress: Progress, limits: dict[str, float]) -> None:
    """For the end of a search. All ranks have the same rows."""
    if (row := progress.last_row) and not is_finite(row):
        clip = ", or a --grad-clip above 0" * (not options.grad_clip)
        raise SharedError(
            "The search diverged: the supernet's outputs are not finite, so its cell means "
            f"nothing. Search again in another --save, with a lower --peak-lr{clip}."
        )
    for name, cost in (row or {}).get("costs", {}).items():
        if cost > limits[name]:
            raise SharedError(
                f"No cell of its last stage meets {flag_name(name)}; the best has {cost:,.10g}. "
                "Search again in another --save, with a higher limit."
            )
