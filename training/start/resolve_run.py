"""Works out a run's final options, and whether it starts anew or resumes from a checkpoint.

Only rank 0 runs this code.
"""

import shlex
from dataclasses import replace
from pathlib import Path

import torch

from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import check_exchange
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import require_workers
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.group_hold_out import describe_groups
from hvdarts.loaders.sets.stale_packs import require_current_pack
from hvdarts.models.errors import WarningText
from hvdarts.runfolder.checkpoint import RunIdentity
from hvdarts.runfolder.rotation import (
    BEST,
    RecoveredCheckpoint,
    check_epoch_file_paths,
    find_best_checkpoint,
)
from hvdarts.runtime.precision import choose_precision
from hvdarts.runtime.shared_data import data_paths
from hvdarts.training.start.resume import option_change_events, resume_run
from hvdarts.training.start.task_setup import StartingPoint, TaskSetup
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import extract_options


def _check_pack(request: RunRequest, dataset: Dataset) -> list[str]:
    """Raise a UsageError if the data is a pack that is out of date. Return any notes to print."""
    paths = replace(data_paths(request.merged), group_by=dataset.read_options["group_by"])
    accepted = request.merged.accept_changed_data
    return require_current_pack(paths, accepted, dataset.train, dataset.val)


def _ignored_resume_note(
    request: RunRequest, recovered: RecoveredCheckpoint, folder: Path
) -> list[str]:
    """Return a note if --resume is ignored because the run folder already has a checkpoint."""
    named = request.resume_from and Path(request.resume_from).resolve()
    if not (named and recovered.path) or named in (
        recovered.path.resolve(),
        recovered.path.parent.resolve(),
    ):
        return []
    return [
        f"--resume {request.resume_from} is not used: {folder} already has a checkpoint, which "
        "comes first so that one command serves every restart. To continue from the --resume "
        "path instead, choose a new --save."
    ]


def resolve_run(
    request: RunRequest,
    setup: TaskSetup,
    dataset: Dataset,
    folder: Path,
    recovered: RecoveredCheckpoint,
    ranks: int,
    device: torch.device,
) -> StartingPoint:
    """Return a run's final options, with the checkpoint or initial weights that it starts from.

    The run resumes if `recovered` holds a checkpoint, and is new otherwise. No files are written.
    Raises a UsageError if the options, the data and the checkpoint do not fit together.
    """
    if dataset.needs_pack:
        data = str(request.merged.data)
        raise UsageError(
            f"{data} can only be read in order, and training shuffles. Pack it once, then train "
            f"on the pack: {shlex.join(['hvdarts', 'pack', data, data.rstrip('/') + '-pack'])}"
        )
    data_notes = [*describe_groups(dataset), *_check_pack(request, dataset)]
    stored = recovered.checkpoint.experiment.options if recovered.checkpoint else None
    keeps_method = (
        stored and request.resume_from is not None and "exchange" not in request.user_values
    )
    exchange = extract_options(ExchangeOptions, stored if keeps_method else request.merged)
    workers = require_workers(exchange, ranks)
    if recovered.path and recovered.checkpoint:
        start = resume_run(
            request, setup, dataset, workers, recovered.checkpoint, str(recovered.path.parent)
        )
    elif recovered.path:
        start = setup.start_from_external(request, dataset, workers, recovered.path)
    else:
        start = setup.start_new(request, dataset, workers)
    options = start.experiment.options
    check_exchange(options, request, workers)
    precision = choose_precision(options.precision, stored.precision if stored else None, device)
    experiment = replace(start.experiment, options=replace(options, precision=precision))
    if recovered.checkpoint:
        events = option_change_events(recovered.checkpoint, experiment.options, workers)
        experiment = replace(experiment, provenance=experiment.provenance.with_events(*events))
    if not (recovered.in_place and experiment.run.id):
        experiment = replace(experiment, run=RunIdentity.new(folder))
    epochs_done = start.checkpoint.progress.epoch if start.checkpoint else 0
    check_epoch_file_paths(experiment, folder, epochs_done, recovered.in_place)
    notes = [
        *data_notes,
        *start.notes,
        *dataset.notes,
        *_ignored_resume_note(request, recovered, folder),
    ]
    best = None
    lacks_best = folder / BEST in recovered.damaged or not (folder / BEST).exists()
    if (
        lacks_best
        and recovered.path
        and recovered.checkpoint
        and recovered.checkpoint.progress.best_step is not None
    ):
        best = find_best_checkpoint(recovered.checkpoint, recovered.path.parent)
        lost_warning = WarningText(
            f"No checkpoint holds the best score; {BEST} appears once it is beaten."
        )
        notes.append(f"Making {BEST} from {best}." if best else lost_warning)
    return replace(
        start,
        experiment=experiment,
        notes=tuple(notes),
        source=recovered.path,
        damaged=recovered.damaged,
        best=best,
        flags=frozenset(request.flags),
        layout=dataset.layout,
    )
