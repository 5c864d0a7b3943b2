"""Rank 0 settles what this run is, from the request, the data and what an earlier job left."""

import shlex
from dataclasses import replace
from pathlib import Path

import torch

from hvdarts.config.request import Request
from hvdarts.config.resolve import check_exchange
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import require_workers
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.stale import staleness
from hvdarts.models.errors import Caution
from hvdarts.runfolder.checkpoint import RunMark
from hvdarts.runfolder.rotation import BEST, Recovered, find_best, require_own_epoch_files
from hvdarts.runtime.precision import choose_precision
from hvdarts.training.start.opening import Opening, Start
from hvdarts.training.start.resumed import departures_since, resumed
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import group


def _new(request: Request, opening: Opening, dataset: Dataset, workers: int) -> Start:
    if not (stale := staleness(dataset)):
        return opening.new(request, dataset, workers)
    if not request.stated.accept_changed_data:
        raise UsageError(
            f"The pack {request.stated.data} is out of date: {stale}. Pack the data again; to use "
            "the pack as it is, add --accept-changed-data."
        )
    start = opening.new(request, dataset, workers)
    return replace(start, notes=(*start.notes, f"The pack is used as it is, although {stale}."))


def _which_checkpoint(request: Request, found: Recovered, folder: Path) -> list[str]:
    named = request.resume_from and Path(request.resume_from).resolve()
    if not (named and found.path) or named in (found.path.resolve(), found.path.parent.resolve()):
        return []
    return [
        f"--resume {request.resume_from} is not used: {folder} has a checkpoint of its own, which "
        "comes first so that one command serves every restart. To go on from the other, choose "
        "a new --save."
    ]


def settle(
    request: Request,
    opening: Opening,
    dataset: Dataset,
    folder: Path,
    found: Recovered,
    ranks: int,
    device: torch.device,
) -> Start:
    if dataset.needs_pack:
        data = str(request.stated.data)
        raise UsageError(
            f"{data} can only be read in order, and training shuffles. Pack it once, then train "
            f"on the pack: {shlex.join(['hvdarts', 'pack', data, data.rstrip('/') + '-pack'])}"
        )
    stored = found.checkpoint.experiment.options if found.checkpoint else None
    keeps_method = stored and request.resume_from is not None and "exchange" not in request.given
    exchange = group(ExchangeOptions, stored if keeps_method else request.stated)
    workers = require_workers(exchange, ranks)
    if found.path and found.checkpoint:
        start = resumed(
            request, opening, dataset, workers, found.checkpoint, str(found.path.parent)
        )
    elif found.path:
        start = opening.foreign(request, dataset, workers, found.path)
    else:
        start = _new(request, opening, dataset, workers)
    options = start.experiment.options
    check_exchange(options, request, workers)
    precision = choose_precision(options.precision, stored.precision if stored else None, device)
    experiment = replace(start.experiment, options=replace(options, precision=precision))
    if found.checkpoint:
        events = departures_since(found.checkpoint, experiment.options, workers)
        experiment = replace(experiment, provenance=experiment.provenance.after(*events))
    if not (found.in_place and experiment.run.id):
        experiment = replace(experiment, run=RunMark.new(folder))
    done = start.checkpoint.progress.epoch if start.checkpoint else 0
    require_own_epoch_files(experiment, folder, done, found.in_place)
    notes, best = [*start.notes, *dataset.notes, *_which_checkpoint(request, found, folder)], None
    lacks_best = folder / BEST in found.damaged or not (folder / BEST).exists()
    if lacks_best and found.path and found.checkpoint and found.checkpoint.progress.best_step:
        best = find_best(found.checkpoint, found.path.parent)
        lost = Caution(f"No checkpoint holds the best score; {BEST} appears once it is beaten.")
        notes.append(f"Making {BEST} from {best}." if best else lost)
    return replace(
        start,
        experiment=experiment,
        notes=tuple(notes),
        source=found.path,
        damaged=found.damaged,
        best=best,
        flags=frozenset(request.flags),
        layout=dataset.layout,
    )
