"""Going on with a stored run, and recording what makes it differ from one that was planned so."""

import math
from dataclasses import replace

from hvdarts.config.options import Resolved
from hvdarts.config.request import Request
from hvdarts.config.resolve import DataTraits
from hvdarts.config.resuming import other_settings, resumed_options
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import check_resume, method_flags
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.datasets import small_image_size
from hvdarts.loaders.sets.record import data_changes, going_on_with
from hvdarts.models.errors import Caution
from hvdarts.models.provenance import BY_RANK
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runtime.shared_data import traits_of
from hvdarts.training.start.opening import Opening, Start
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.options import group


def _traits(then: Experiment, dataset: Dataset) -> DataTraits:
    """Runs that held out by rank also took only square images for small ones."""
    traits, size = traits_of(dataset), small_image_size(dataset.train)
    oblong = size and size[0] != size[1] and then.provenance.splits.rule == BY_RANK
    return replace(traits, small_size=None) if oblong else traits


def _data_events(then: Experiment, dataset: Dataset, accepted: bool, where: str) -> list[str]:
    before, shrunk = then.data, (dataset.pack and dataset.pack.shrunk) or "no"
    sizes = f"{before.summary} there, {dataset.summary} here"
    if then.classes != list(dataset.classes):
        odd = some(sorted(set(then.classes) ^ set(dataset.classes))) or "their order"
        raise other_settings(where, f"--data has other classes: {odd} ({sizes})")
    if (changes := data_changes(before, dataset)) and not accepted:
        raise UsageError(
            f"--data has other {changes} than the run in {where} ({sizes}). To go on with it, add "
            "--accept-changed-data; for a new run, choose another --save."
        )
    events = {
        f"data changed: other {changes} ({before.summary} before, {dataset.summary} now)": changes,
        f"moved from images shrunk: {before.shrunk}, to: {shrunk}": before.shrunk
        not in ("", shrunk),
    }
    return [event for event, happened in events.items() if happened]


def resumed(
    request: Request,
    opening: Opening,
    dataset: Dataset,
    workers: int,
    saved: Checkpoint,
    where: str,
) -> Start:
    then, insists = saved.experiment, request.resume_from is not None
    if dataset.pack and "val_fraction" not in request.given:  # The pack has settled it.
        request = replace(
            request, config=request.config | {"val_fraction": then.options.val_fraction}
        )
    traits = _traits(then, dataset)
    options = resumed_options(request, then.options, then.first_start, workers, traits, where)
    now, events = opening.going_on(request, options, saved, where)
    exchanges = group(ExchangeOptions, then.options), group(ExchangeOptions, options)
    notes = check_resume(*exchanges, workers, saved.state.exchange, insists)
    events += _data_events(then, dataset, request.stated.accept_changed_data, where)
    events = [f"at step {saved.progress.step:,}, {event}" for event in events]
    known = replace(going_on_with(now.provenance, dataset), code=now.network.code).after(*events)
    return Start(
        replace(now, options=options, provenance=known),
        (*notes, *(Caution(f"{remark}.") for remark in known.remarks())),
        checkpoint=saved,
    )


def _largest_pass(options: Resolved, workers: int) -> int:
    share = math.ceil(options.global_batch_size / workers)
    return math.ceil(share / math.ceil(share / options.batch_size))


def departures_since(saved: Checkpoint, options: Resolved, workers: int) -> list[str]:
    """Options that a resume may change, although the run then ends with other weights."""
    then, progress = saved.experiment.options, saved.progress
    if progress.epoch >= options.epochs or not progress.step:
        return []
    largest = _largest_pass(options, workers)
    methods = [method_flags(group(ExchangeOptions, o)) or "default" for o in (then, options)]
    reset = group(ExchangeOptions, options).reset_exchange_state
    pairs = {
        "the images in a pass": (max(saved.images_per_pass, default=largest), largest),
        "the precision": (then.precision, options.precision),
        "--fp16-allreduce": (then.fp16_allreduce, options.fp16_allreduce),
        "the exchange": tuple(methods),
        "the exchange's state": ("kept", "reset" if reset else "kept"),
    }
    return [f"extended from {then.epochs} to {options.epochs} epochs"] * (
        options.epochs > then.epochs
    ) + [
        f"at step {progress.step:,}, {name} went from {before} to {now}"
        for name, (before, now) in pairs.items()
        if before != now
    ]
