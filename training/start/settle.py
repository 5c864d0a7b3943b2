"""Rank 0 settles what this run is, from the request, the data and what an earlier job left."""

import shlex
from dataclasses import replace
from pathlib import Path

import torch

from config.request import Request
from config.resolve import check_exchange
from config.resuming import other_settings, resumed_options
from exchange.options import ExchangeOptions
from exchange.rules import check_resume, require_workers
from loaders.files.source import HELD_OUT, Dataset
from runfolder.checkpoint import Checkpoint, DataRecord, Experiment, RunMark
from runfolder.rotation import BEST, Recovered, find_best, require_own_epoch_files
from runtime.precision import choose_precision
from runtime.shared_data import traits_of
from training.start.opening import Opening, Start
from utils.errors import UsageError, some
from utils.options import group


def _resumed(
    request: Request,
    opening: Opening,
    dataset: Dataset,
    workers: int,
    saved: Checkpoint,
    where: str,
) -> Start:
    then, insists = saved.experiment, request.resume_from is not None
    traits = traits_of(dataset)
    options = resumed_options(request, then.options, then.first_start, workers, traits, where)
    network, changed = opening.same_network(request, saved, where)
    exchanges = group(ExchangeOptions, then.options), group(ExchangeOptions, options)
    notes = check_resume(*exchanges, workers, saved.state.exchange, insists)
    data = DataRecord.of(dataset, then.data)
    if then.data.fingerprint != dataset.fingerprint:
        change = _data_change(then, dataset, request.stated.accept_changed_data, where)
        data = replace(data, changes=[*data.changes, f"at step {saved.progress.step:,}, {change}"])
        notes.append(f"warning: Going on with changed data: {change}.")
    return Start(
        replace(then, options=options, network=network, data=data),
        (*changed, *notes),
        checkpoint=saved,
    )


def _data_change(then: Experiment, dataset: Dataset, accepted: bool, where: str) -> str:
    sizes = f"{then.data.summary} there, {dataset.summary} here"
    if then.classes != list(dataset.classes):
        odd = some(sorted(set(then.classes) ^ set(dataset.classes))) or "their order"
        raise other_settings(where, f"--data has other classes: {odd} ({sizes})")
    if not accepted:
        raise UsageError(
            f"--data has other file names or labels than the run in {where} ({sizes}). To go on "
            "with it, add --accept-changed-data; for a new run, choose another --save."
        )
    moved = dataset.val_origin == HELD_OUT and then.data.held_out is None
    return (
        f"other file names or labels ({sizes.replace('there', 'before').replace('here', 'now')})"
        + "; the held-out images are drawn anew, so some have been trained on" * moved
    )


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
        start = _resumed(
            request, opening, dataset, workers, found.checkpoint, str(found.path.parent)
        )
    elif found.path:
        start = opening.foreign(request, dataset, workers, found.path)
    else:
        start = opening.new(request, dataset, workers)
    options = start.experiment.options
    check_exchange(options, request, workers)
    precision = choose_precision(options.precision, stored.precision if stored else None, device)
    experiment = replace(start.experiment, options=replace(options, precision=precision))
    if not (found.in_place and experiment.run.id):
        experiment = replace(experiment, run=RunMark.new(folder))
    done = start.checkpoint.progress.epoch if start.checkpoint else 0
    require_own_epoch_files(experiment, folder, done, found.in_place)
    notes, best = [*start.notes, *dataset.notes, *_which_checkpoint(request, found, folder)], None
    lacks_best = folder / BEST in found.damaged or not (folder / BEST).exists()
    if lacks_best and found.path and found.checkpoint and found.checkpoint.progress.best_step:
        best = find_best(found.checkpoint, found.path.parent)
        lost = f"warning: No checkpoint holds the best score; {BEST} appears once it is beaten."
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
