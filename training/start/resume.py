"""Resumes a run from its checkpoint, and records any changes to its data, code or options."""

import math
from dataclasses import replace

from hvdarts.config.options import ResolvedOptions
from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import DataTraits
from hvdarts.config.resuming import resumed_options, settings_mismatch
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import check_resume, method_flags
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.data_provenance import describe_data_change, record_dataset
from hvdarts.loaders.sets.datasets import small_image_size
from hvdarts.models.errors import WarningText
from hvdarts.models.provenance import BY_RANK
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runtime.shared_data import dataset_traits
from hvdarts.training.start.baseline_options import with_stored_cell_options
from hvdarts.training.start.task_setup import StartingPoint, TaskSetup
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.options import extract_options


def _resume_data_traits(stored: Experiment, dataset: Dataset) -> DataTraits:
    """Return the properties of `dataset`, such as image size, that decide the default options.

    `stored` holds the settings of the run being resumed.
    """
    traits, size = dataset_traits(dataset), small_image_size(dataset.train)
    # Older runs, recognised by their BY_RANK split rule, counted only square images as small.
    # They keep that behaviour, so that their defaults do not change.
    legacy_oblong = size and size[0] != size[1] and stored.provenance.splits.rule == BY_RANK
    return replace(traits, small_size=None) if legacy_oblong else traits


def _data_change_events(
    stored: Experiment, dataset: Dataset, accepted: bool, run_folder: str
) -> list[str]:
    """Compare `dataset` with the data that a resumed run used before, and describe each change.

    `stored` is the run's description from its checkpoint. Raises a UsageError if the classes
    differ, or if the images differ and --accept-changed-data (`accepted`) was not given.
    """
    before, shrunk = stored.data, (dataset.pack and dataset.pack.shrunk) or "no"
    sizes = f"{before.summary} there, {dataset.summary} here"
    if stored.classes != list(dataset.classes):
        differing = join_first(sorted(set(stored.classes) ^ set(dataset.classes))) or "their order"
        raise settings_mismatch(run_folder, f"--data has other classes: {differing} ({sizes})")
    changes = describe_data_change(before, dataset)
    if changes and not accepted:
        raise UsageError(
            f"--data has other {changes} than the run in {run_folder} ({sizes}). To go on with it, "
            "add --accept-changed-data; for a new run, choose another --save."
        )
    events = []
    if changes:
        events.append(
            f"data changed: other {changes} ({before.summary} before, {dataset.summary} now)"
        )
    if before.shrunk not in ("", shrunk):
        events.append(f"moved from images shrunk: {before.shrunk}, to: {shrunk}")
    return events


def resume_run(
    request: RunRequest,
    setup: TaskSetup,
    dataset: Dataset,
    workers: int,
    saved: Checkpoint,
    run_folder: str,
) -> StartingPoint:
    """Return the settings and state with which a run resumes from the checkpoint `saved`.

    Raises a UsageError if the flags change a setting that must stay fixed during a run. If the user
    has allowed changed data or code, such as with --accept-changed-data, the result records each
    change.
    """
    stored, explicit_resume = saved.experiment, request.resume_from is not None
    if dataset.pack and "val_fraction" not in request.user_values:  # A pack fixes this fraction.
        request = replace(
            request, config=request.config | {"val_fraction": stored.options.val_fraction}
        )
    request = with_stored_cell_options(request, stored)
    traits = _resume_data_traits(stored, dataset)
    options = resumed_options(
        request, stored.options, stored.first_start, workers, traits, run_folder
    )
    experiment, events = setup.check_resumed_network(request, options, saved, run_folder)
    exchanges = (
        extract_options(ExchangeOptions, stored.options),
        extract_options(ExchangeOptions, options),
    )
    notes = check_resume(*exchanges, workers, saved.state.exchange, explicit_resume)
    events += _data_change_events(stored, dataset, request.merged.accept_changed_data, run_folder)
    events = [f"at step {saved.progress.step:,}, {event}" for event in events]
    provenance = replace(
        record_dataset(experiment.provenance, dataset), code=experiment.network.code
    ).with_events(*events)
    return StartingPoint(
        replace(experiment, provenance=provenance),
        (*notes, *(WarningText(f"{remark}.") for remark in provenance.warnings())),
        checkpoint=saved,
    )


def _largest_micro_batch(options: ResolvedOptions, workers: int) -> int:
    """Return the number of images in the largest micro-batch of a full step."""
    worker_batch = math.ceil(options.global_batch_size / workers)
    return math.ceil(worker_batch / math.ceil(worker_batch / options.batch_size))


def option_change_events(saved: Checkpoint, options: ResolvedOptions, workers: int) -> list[str]:
    """Return one line for each result-affecting option that differs from the checkpoint's value.

    Examples are the number of epochs, the precision and the micro-batch size.
    """
    stored, progress = saved.experiment.options, saved.progress
    if progress.epoch >= options.epochs or not progress.step:
        return []
    largest = _largest_micro_batch(options, workers)
    methods = [
        method_flags(extract_options(ExchangeOptions, o)) or "default" for o in (stored, options)
    ]
    reset = extract_options(ExchangeOptions, options).reset_exchange_state
    # The lines are stored in checkpoints and compared between runs, so keep their wording.
    pairs = {
        "the images in a pass": (max(saved.micro_batch_sizes, default=largest), largest),
        "the precision": (stored.precision, options.precision),
        "--fp16-allreduce": (stored.fp16_allreduce, options.fp16_allreduce),
        "the exchange": tuple(methods),
        "the exchange's state": ("kept", "reset" if reset else "kept"),
    }
    events = []
    if options.epochs > stored.epochs:
        events.append(f"extended from {stored.epochs} to {options.epochs} epochs")
    for name, (before, now) in pairs.items():
        if before != now:
            events.append(f"at step {progress.step:,}, {name} went from {before} to {now}")
    return events
