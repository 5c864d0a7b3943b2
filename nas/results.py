"""Builds a search's outputs: logged metrics, genotype.json, warnings and the final printout."""

import hashlib
import json
import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from hvdarts.config.resolve import DataTraits
from hvdarts.models.errors import WarningText
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE, GENOTYPE_VERSION, cell_provenance
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.provenance import Provenance
from hvdarts.models.width import describe_costs
from hvdarts.nas.final_network import training_flags, with_final_classes
from hvdarts.nas.options import BudgetOptions, ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.rules import count_skips, count_weightless_edges, has_collapsed
from hvdarts.nas.spaces.space import NONE, SearchSpace
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.shared_data import data_flags
from hvdarts.utils.assignments import from_assignments
from hvdarts.utils.option_rules import UNCHANGEABLE, Compare, Resume
from hvdarts.utils.options import extract_options, flag_name, options_with

DIVERGED_LOSS = 100  # Guessing among a million classes has a loss of 14.
# Search warnings are stored in genotype.json, and reports group runs by their exact text.
COLLAPSED = "it has collapsed, with no weights on over half of its normal edges"


def cell_metrics(space: SearchSpace, cells: Cells, weights: Tensor) -> MetricsRow:
    """Return a search's fields for metrics.jsonl: genotype, operation weights and their entropy.

    Each edge's weights are listed in the order of `space.candidates`, with None for an operation
    that is not a candidate on that edge.
    """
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
        **{
            f"entropy_{kind}": entropy for kind, entropy in zip(space.kinds, entropies, strict=True)
        },
        "weights": {
            kind: [list(map(edge.get, space.candidates)) for edge in edges]
            for kind, edges in zip(space.kinds, by_name, strict=True)
        },
    }


def has_finite_loss(row: MetricsRow) -> bool:
    """Return whether the validation loss is finite in `row`, one entry of metrics.jsonl."""
    return row["val_loss"] is not None and math.isfinite(row["val_loss"])


def _has_applied_step(row: MetricsRow) -> bool:
    """Return whether any optimizer step was applied in the training that `row` reports on.

    `row` is one entry of metrics.jsonl. A step is skipped if its gradient is not finite.
    """
    # A skipped step adds nothing to the training loss or accuracy, so both are 0 if all were.
    return bool(row["train_loss"] or row["train_top1"])


def _untrained_warning(options: ResolvedSearch, progress: RunProgress, learns: bool) -> str | None:
    """Return a warning if the architecture has not been trained yet, or None if it has.

    A cell derived from an untrained architecture is random. `learns` says whether the search method
    trains α by gradient descent.
    """
    # A method without α scores its candidates only at the end of an epoch.
    rows = progress.history + progress.evaluations if learns else progress.history
    rows = [row for row in rows if row["epoch"] > options.arch_start_epoch]
    if any(map(_has_applied_step, rows)):
        return None
    reason = f"the architecture learns only from epoch {options.arch_start_epoch + 1}"
    if rows:
        reason = "every step of the architecture was skipped"
    elif not learns:
        reason = "no epoch of its search has ended"
    return f"it is only the random start, as {reason}"


def _divergence_warning(progress: RunProgress, row: MetricsRow) -> str | None:
    """Return a warning if the search has diverged, or None. `row` holds its latest metrics."""
    if not has_finite_loss(row):
        return "its search diverged, and the supernet's outputs are not finite"
    if progress.history and not _has_applied_step(progress.history[-1]):
        return "its search diverged, and all steps of the last epoch were not finite"
    if row["train_loss"] > DIVERGED_LOSS:
        return f"its search diverged, to a training loss of {row['train_loss']:.3g}"
    return None


def search_warnings(options: ResolvedSearch, progress: RunProgress, learns: bool) -> list[str]:
    """Return the reasons to distrust a search's latest cell, such as a diverged loss.

    Each reason is a phrase that can follow "this cell may be unreliable: ". `learns` says whether
    the search method trains α by gradient descent.
    """
    row = progress.last_row
    if not row:
        return []
    warnings = [
        _untrained_warning(options, progress, learns),
        _divergence_warning(progress, row),
        *row.get("doubts", ()),
    ]
    if has_collapsed(Cells.from_dict(row["cells"])):
        warnings.append(COLLAPSED)
    return list(filter(None, warnings))


def settings_hash(options: ResolvedSearch) -> str:
    """Return a short hash of the search's options, equal for searches that differ only in seed.

    Options such as --epochs, which may change when a search resumes, are not hashed. Nor are
    options at their default value, so that adding an option to hvdarts does not change the hash.
    """
    names = options_with(ResolvedSearch, Compare.BY_VALUE, Compare.BY_EFFECT)
    names &= options_with(ResolvedSearch, *UNCHANGEABLE, Resume.SAME_CONTENT, Resume.REDERIVES_CELL)
    items = sorted(item for item in asdict(options).items() if item[0] in names)
    chosen = [(key, value) for key, value in items if value != getattr(ResolvedSearch, key, None)]
    return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:8]


def identity_fields(options: ResolvedSearch) -> MetricsRow:
    """Return the fields of genotype.json that identify the search that wrote it.

    They are the file format's version, the recipe's name, the seed and a hash of the options.
    """
    metadata = {"version": GENOTYPE_VERSION, "recipe": options.label, "seed": options.seed}
    return metadata | {"settings": settings_hash(options)}


def scope_hash(options: ResolvedSearch) -> str:
    """Return a short hash of the search space and of the limits on skips, size and latency.

    Two searches with the same hash choose from the same cells, so they can be compared fairly.
    """
    space, limits = options.first_space, asdict(extract_options(BudgetOptions, options))
    del limits["final_classes"]  # Stored searches were hashed without it.
    never_kept = {NONE} if space.skeleton == "darts" else set()
    edges = [[sorted(set(edge) - never_kept) for edge in kind] for kind in space.offered]
    limits = limits | {"budget_weight": None} if options.has_budget else {}
    return hashlib.sha256(json.dumps([edges, options.max_skips, limits]).encode()).hexdigest()[:8]


def genotype_file(
    cells: Cells, options: ResolvedSearch, extra_fields: MetricsRow
) -> dict[str, str]:
    """Return {"genotype.json": text}, where the text holds the cells and the search's metadata."""
    metadata = identity_fields(options) | {"scope": scope_hash(options)}
    if options.set:
        metadata["set"] = from_assignments(options.set)
    metadata |= {key: value for key, value in extra_fields.items() if value not in ([], {})}
    if options.operations:
        metadata["operations"] = Path(options.operations).name
    lines = (
        f"  {json.dumps(name)}: {json.dumps(content)}"
        for name, content in (cells.to_dict() | metadata).items()
    )
    return {GENOTYPE_FILE: "{\n" + ",\n".join(lines) + "\n}\n"}


def collapse_advice(cells: Cells, options: ResolvedSearch) -> str:
    """Return advice for a search whose cell collapsed to mostly skip connections or pooling.

    The advice suggests flags for another search, and omits remedies that this search already used.
    """
    remedies = options.collapse_remedies(options.partial_channels)
    if options.has_budget:
        remedies.append("with a larger budget")
    if count_skips(cells) > 2:
        remedies.append("with fewer --epochs")
        at_once = " To derive another cell at once, run this command again with --max-skips 2."
    else:
        at_once = ""
        remedies.append("with more --epochs before --arch-start-epoch, since pooling wins early on")
    return f"Such cells train badly. Search again {', or '.join(remedies)}.{at_once}"


def warning_lines(cells: Cells, options: ResolvedSearch, warnings: list[str]) -> list[str]:
    """Format `warnings` (reasons to distrust the derived cell) as lines to print."""
    # Beside another warning, a collapse is only a symptom, so its remedies would not help.
    only_collapsed = len(warnings) == 1 and has_collapsed(cells)
    remedy = f" {collapse_advice(cells, options)}" if only_collapsed else ""
    collapse = (
        f"the search collapsed: {count_weightless_edges(cells)} of the normal cell's "
        f"{len(cells.normal.edges)} edges are skip connections, pooling or other operations "
        "without weights"
    )
    texts = (
        collapse if text == COLLAPSED else f"this cell may be unreliable: {text}"
        for text in warnings
    )
    return [WarningText(f"{text}.{remedy}") for text in texts]


def cost_lines(costs: dict[str, float]) -> list[str]:
    """Format `costs` for printing, as in ["The final network has 3,300,000 parameters."].

    Return [] if `costs` is empty.
    """
    return [f"The final network has {describe_costs(costs)}."] if costs else []


def closing_lines(
    cells: Cells,
    options: ResolvedSearch,
    traits: DataTraits,
    folder: Path,
    width: int | None = None,
) -> list[str]:
    """Return a search's last printed lines: the genotype, and a train.py command to train it.

    `width` is the width of the final network, if a budget has decided it.
    """
    options = replace(options, final_init_channels=width or options.final_init_channels)
    command = [
        "python",
        "train.py",
        "--arch",
        str(folder),
        *data_flags(with_final_classes(options, traits)),
    ]
    for name, value in training_flags(options, traits).items():
        command += [flag_name(name), str(value)]
    return [f"genotype = {cells.text()}", "To train this cell:", shlex.join(command)]


def result_files(
    options: ResolvedSearch,
    progress: RunProgress,
    learns: bool,
    budget: Budget | None = None,
    provenance: Provenance | None = None,
) -> dict[str, str]:
    """Return {"genotype.json": text} for the latest derived cell, or {} if there is none yet.

    `provenance` is the search's. The file records which images guided the search, so that no copy
    of it leads to a network that is scored on them.
    """
    row = progress.last_row
    if not row:
        return {}
    epochs = {"epoch": len(progress.history), "epochs": options.epochs}
    extra_fields = epochs | {
        "doubts": search_warnings(options, progress, learns),
        "costs": row.get("costs", {}),
        "budget": budget.record(row.get("final_width")) if budget else {},
        "provenance": cell_provenance(provenance).to_dict() if provenance else {},
    }
    return genotype_file(Cells.from_dict(row["cells"]), options, extra_fields)


def summary_lines(
    options: ResolvedSearch, progress: RunProgress, learns: bool, traits: DataTraits, folder: Path
) -> list[str]:
    """Return the summary lines that a finished search prints.

    They give any warnings, the final network's size or latency, the genotype, and a train.py
    command for training it.
    """
    row = progress.last_row
    if not row:
        return []
    cells = Cells.from_dict(row["cells"])
    return [
        "These accuracies are the supernet's. Train the cell to learn its accuracy.",
        *warning_lines(cells, options, search_warnings(options, progress, learns)),
        *cost_lines(row.get("costs", {})),
        *closing_lines(cells, options, traits, folder, row.get("final_width")),
    ]


def require_result(
    options: ResolvedSearch, progress: RunProgress, limits: dict[str, float]
) -> None:
    """Raise an error if a finished search diverged, or if its cell is too large or too slow.

    `limits` holds the user's limits on parameters, mult-adds and latency. All ranks raise together.
    """
    row = progress.last_row
    if row and not has_finite_loss(row):
        clip = "" if options.grad_clip else ", or a --grad-clip above 0"
        raise SharedError(
            "The search diverged: the supernet's outputs are not finite, so its cell means "
            f"nothing. Search again in another --save, with a lower --peak-lr{clip}."
        )
    for name, cost in (row or {}).get("costs", {}).items():
        if cost > limits[name]:
            raise SharedError(
                f"No cell of the search's last stage meets {flag_name(name)}; the best has "
                f"{cost:,.10g}. Search again in another --save, with a higher limit."
            )
