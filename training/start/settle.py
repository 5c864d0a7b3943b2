"""Rank 0 settles what this run is, from the request, the data and what an earlier job left."""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from config.notices import notices
from config.request import Request
from config.resolve import check_exchange
from config.resuming import other_settings, resumed_options
from exchange.rules import check_resume, require_workers
from inference.trained import read_trained
from loaders.outputs import match_outputs
from loaders.source import Dataset
from models.arch import resolve_arch
from models.build import build_network
from models.loading import read_checkpoint
from models.recognition import first_misfit
from runfolder.checkpoint import Checkpoint, DataRecord, Experiment
from runfolder.folder import RunFolder
from runfolder.rotation import LATEST, Recovered, recover
from runtime.precision import choose_precision
from runtime.shared_data import traits_of
from training.start.finetuned import inherited_options, kept_weights
from training.start.foreign import as_checkpoint, network_layer, require_fit
from training.start.fresh import fresh, recipe_of
from utils.errors import UsageError


@dataclass(frozen=True)
class Start:
    """Where this launch starts. Rank 0 broadcasts it, so no other needs to see the run folder."""

    experiment: Experiment
    notes: tuple[str, ...] = ()
    weights: dict[str, Tensor] = field(default_factory=dict)  # To fine-tune from.
    checkpoint: Checkpoint | None = None  # To go on from.
    source: Path | None = None  # Its file.
    damaged: list[Path] = field(default_factory=list)  # Checkpoints to set aside.
    flags: frozenset[str] = frozenset()  # The options that the command itself sets.
    layout: str = ""  # Of the data.
    findings: tuple[str, ...] = ()  # Of the start-up checks.
    warnings: tuple[str, ...] = ()


def _own_run_folder(source: Path) -> Path | None:
    folder = source.parent if source.name == LATEST else source
    return folder if (folder / "config.toml").exists() and (folder / ".lock").exists() else None


def choose_folder(request: Request) -> Path:
    stated = request.stated
    if stated.save:
        return Path(stated.save)
    if source := request.resume_from:
        path = Path(source).resolve()
        # Any other file is continued in a folder of its own, which the same command finds again.
        mark = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        name = path.name if path.is_dir() else path.parent.name
        return _own_run_folder(Path(source)) or Path("runs", f"{name}-continued-{mark}")
    if stated.init_from and "arch" not in request.given:
        cell = read_checkpoint(stated.init_from).spec.name
    else:
        cell = resolve_arch(stated.arch).name
    return Path(
        "runs", f"{re.sub(r'[^0-9A-Za-z_-]', '_', cell)}-{request.recipe}-seed{stated.seed}"
    )


def _earlier_work(request: Request, folder: RunFolder) -> Recovered:
    """The run folder's own checkpoint comes first, so that one command serves every restart."""
    folder.lock_if_used()
    found, source = recover(folder.path, request.stated.checkpoint_format), request.resume_from
    if found.path and not found.checkpoint:
        raise UsageError(
            f"{found.path} was written by another program and would be overwritten. To continue "
            f"it, pass --resume-dir {folder.path} and another --save."
        )
    if found.path is None and source:
        path = Path(source)
        if path.is_dir():
            # Horovod's example names its files like this.
            found = replace(recover(path, "{exp}/checkpoint-{epoch}.pth.tar"), damaged=[])
        else:
            found = Recovered.of(path)
        if found.path and found.path.parent.resolve() == folder.path.resolve():
            raise UsageError(f"--save {folder.path} is the old run's own folder. Choose a new one.")
    if found.path is None and source is not None:
        raise UsageError(
            f"There is no checkpoint to resume in {source or folder.path}. Name the run with "
            "--resume-dir, or leave out --resume to start one."
        )
    return found


def _fine_tuned(request: Request, dataset: Dataset, workers: int) -> Start:
    path = str(request.stated.init_from)
    trained = read_trained(path, request.given.get("arch"))
    request = replace(request, inherited=inherited_options(trained))
    experiment, notes = fresh(request, dataset, workers)
    network = build_network(experiment.network)
    weights, note = kept_weights(trained, network, experiment.classes, path)
    return Start(experiment, (*trained.stored.notes, *notes, note), weights)


def _foreign(request: Request, dataset: Dataset, workers: int, path: Path) -> Start:
    stored = read_checkpoint(path, request.given.get("arch"))
    require_fit(path, stored, request, len(dataset.classes))
    request = replace(request, inherited=network_layer(stored.spec))
    experiment, notes = fresh(request, dataset, workers)
    if misfit := first_misfit(experiment.network, stored.state):
        raise UsageError(f"{path} does not fit these flags: {misfit}. Leave out --variant.")
    order = request.stated.class_order
    outputs = match_outputs(dataset.train, stored.spec.classes, None, order, str(path))
    notes = (*stored.notes, *notes, *outputs.notes[len(dataset.train.notes) :])
    return Start(experiment, notes, checkpoint=as_checkpoint(path, stored, experiment))


def _resumed(
    request: Request, dataset: Dataset, workers: int, saved: Checkpoint, where: str
) -> Start:
    then, insists = saved.experiment, request.resume_from is not None
    traits = traits_of(dataset)
    options = resumed_options(request, then.options, then.first_start, workers, traits, where)
    if not insists or "arch" in request.given:
        arch = resolve_arch(replace(request, inherited=then.first_start.inherited).stated.arch)
        if not arch.builds(then.network):
            wired = ", wired differently" * (arch.name == then.network.name)
            raise other_settings(
                where, f"--arch ({then.network.name} there, {arch.name} here{wired})"
            )
    if then.data.fingerprint != dataset.fingerprint:
        raise other_settings(
            where,
            f"--data has other file names or labels ({then.data.summary} there, "
            f"{dataset.summary} here)",
        )
    notes = check_resume(then.options, options, workers, saved.state.exchange, insists)
    now = replace(then, options=options, data=DataRecord.of(dataset))
    return Start(now, tuple(notes), checkpoint=saved)


def settle(
    request: Request, dataset: Dataset, folder: RunFolder, ranks: int, device: torch.device
) -> Start:
    if dataset.needs_pack:
        data = str(request.stated.data)
        raise UsageError(
            f"{data} can only be read in order, and training shuffles. Pack it once, then train "
            f"on the pack: {shlex.join(['hvdarts', 'pack', data, data.rstrip('/') + '-pack'])}"
        )
    found = _earlier_work(request, folder)
    stored = found.checkpoint.experiment.options if found.checkpoint else None
    keeps_method = stored and request.resume_from is not None and "exchange" not in request.given
    workers = require_workers(stored if stored and keeps_method else request.stated, ranks)
    if found.path and found.checkpoint:
        start = _resumed(request, dataset, workers, found.checkpoint, str(found.path.parent))
    elif found.path:
        start = _foreign(request, dataset, workers, found.path)
    elif request.stated.init_from:
        start = _fine_tuned(request, dataset, workers)
    else:
        experiment, notes = fresh(request, dataset, workers)
        advice = notices(request, experiment.options, recipe_of(experiment.network))
        start = Start(experiment, (*notes, *(f"Notice: {text}" for text in advice)))
    options = start.experiment.options
    check_exchange(options, request, workers)
    precision = choose_precision(options.precision, stored.precision if stored else None, device)
    return replace(
        start,
        experiment=replace(start.experiment, options=replace(options, precision=precision)),
        notes=(*start.notes, *dataset.notes),
        source=found.path,
        damaged=found.damaged,
        flags=frozenset(request.flags),
        layout=dataset.layout,
    )
