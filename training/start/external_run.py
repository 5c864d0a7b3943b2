"""Continuing a run from another program's checkpoint, such as one written by the DARTS scripts.

The other program's folder is only read, never written.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdarts.config.papers import PAPER_SETTINGS
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.config.resolve import resolve
from hvdarts.models.files.loading import StoredNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment, TrainingState
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runfolder.records import TEXT_FILES
from hvdarts.training.schedules import Schedule
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import extract_options, flag_name

MAX_GUESSED_WORKERS = (
    512  # The largest job that is tried when guessing an old run's learning rate flags.
)


def network_overrides(spec: NetworkSpec) -> Overrides:
    """Return the option values that fix the shape of the network `spec`, such as width and depth.

    The dict is empty for a network that is not built from cells.
    """
    names = ("network", "init_channels", "layers", "auxiliary", "variant")
    return {name: getattr(spec, name) for name in names} if spec.kind == "darts" else {}


def require_matching_network(
    path: Path, stored: StoredNetwork, request: RunRequest, classes: int
) -> None:
    """Raise a UsageError if a checkpoint's network, `stored`, conflicts with the flags or data.

    For example, its depth may differ from --layers, or its number of outputs from `classes`.
    """
    for name, value in network_overrides(stored.spec).items():
        if request.user_values.get(name, value) != value and name != "variant":
            raise UsageError(
                f"{path} was trained with {flag_name(name)} {value}. Leave that flag out."
            )
    if stored.spec.classes != classes:
        raise UsageError(
            f"{path} has {stored.spec.classes:,} classes, but the data has {classes:,}. Give the "
            "data that it was trained on, or fine-tune with --init-from."
        )


def _optimizer_state(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Return the optimizer state in another program's checkpoint. Raise a UsageError if absent."""
    state = content.get("optimizer", content.get("optimizer_state_dict"))
    if not (isinstance(state, dict) and state.get("param_groups") and "state" in state):
        raise UsageError(
            f"{path} holds no optimizer state, so its run cannot be continued. To start a new "
            "one from its weights, use --init-from."
        )
    return state


def _epochs_done(path: Path, content: dict[str, Any]) -> int:
    """Return how many epochs were finished when another program saved the checkpoint at `path`.

    If the checkpoint's `content` has no "epoch" entry, the number is read from the file name.
    """
    # Horovod's ImageNet example records the epoch only in the file name.
    in_name = re.search(r"(\d{1,6})\.pth?(\.tar)?$", path.name)
    if "epoch" not in content and not in_name:
        raise UsageError(
            f"{path} does not record its epoch. Copy it to checkpoint-N.pth.tar, where N is the "
            "number of epochs that it has finished."
        )
    return int(content["epoch"] if "epoch" in content or not in_name else in_name[1])


def _schedule_gives_lr(schedule: Schedule, epoch: int, lr: float) -> bool:
    """Return whether `schedule` gives the learning rate `lr` after `epoch` finished epochs.

    `lr` comes from another program's checkpoint. Some programs store the rate of the last finished
    epoch and others the rate of the next epoch, so either may match.
    """
    neighbours = (e for e in (epoch - 1, epoch) if 0 <= e < schedule.epochs)
    return epoch <= schedule.epochs and any(
        math.isclose(schedule.lr_at(e), lr, rel_tol=1e-6) for e in neighbours
    )


def _published_schedules() -> Iterator[tuple[str, Schedule]]:
    """Yield the learning rate schedules that papers used, as (flags, schedule) pairs.

    `flags` is the command-line text that selects the schedule, such as "--recipe msr-darts ...".
    """
    for recipe in PAPER_SETTINGS:
        if recipe != "msr-darts":
            yield (
                f"--recipe {recipe}",
                extract_options(Schedule, resolve(RunRequest(recipe, {}, {}), 1)),
            )
    # MSR-DARTS's script adds its warm-up to --epochs 290, but ends its cosine at 290.
    for scheduler, epochs in (("cosine", 290), ("cosine", 300), ("step", 300)):
        flags = {"scheduler": scheduler, "epochs": epochs, "warmup_epochs": 10.0}
        base = extract_options(Schedule, resolve(RunRequest("msr-darts", {}, flags), 1))
        for workers in range(1, MAX_GUESSED_WORKERS + 1):
            yield (
                f"--recipe msr-darts --scheduler {scheduler} --epochs {epochs} --warmup-epochs 10 "
                f"--global-batch-size {128 * workers} --peak-lr {workers / 10:g} "
                f"--warmup-from {1 / workers:.10g}",
                replace(base, peak_lr=workers / 10, warmup_from=1 / workers),
            )


def _require_matching_schedule(path: Path, schedule: Schedule, epoch: int, lr: float) -> None:
    """Raise a UsageError unless `schedule` gives the learning rate `lr` after `epoch` epochs.

    Both numbers come from another program's checkpoint at `path`. The error message suggests flags
    that would give the stored rate.
    """
    if _schedule_gives_lr(schedule, epoch, lr):
        return
    fitting = [
        flags
        for flags, candidate in _published_schedules()
        if _schedule_gives_lr(candidate, epoch, lr)
    ][:3]
    scheduled_lr = schedule.lr_at(min(max(epoch - 1, 0), schedule.epochs - 1))
    if scheduled_lr and epoch <= schedule.epochs and not fitting:
        peak_lr = schedule.peak_lr * lr / scheduled_lr
        fitting = [f"--peak-lr {peak_lr:.8g}, if the schedule's shape is right"]
    raise UsageError(
        f"{path} stopped after epoch {epoch} at the learning rate {lr:.6g}, but these flags give "
        f"{scheduled_lr:.6g} there, in a run of {schedule.epochs} epochs. Old scripts record "
        "neither their number of workers nor their schedule, so give --epochs (including "
        "warm-up), --global-batch-size and --peak-lr."
        + "".join(f"\n  This fits: {flags}" for flags in fitting)
    )


def _read_history(folder: Path, epochs: int) -> list[MetricsRow]:
    """Read each epoch's metrics from another program's text files, such as train_acc.txt.

    Returns one dict per epoch, with None for missing values.
    """
    rows: list[MetricsRow] = [{"epoch": n, "imported": True} for n in range(1, epochs + 1)]
    for name, key in TEXT_FILES.items():
        values: list[float] = []
        with suppress(OSError, ValueError):
            values = [float(word) for word in (folder / name).read_text().split()]
        for i, row in enumerate(rows):
            row[key] = values[i] if i < len(values) else None
    return rows


def convert_checkpoint(path: Path, stored: StoredNetwork, experiment: Experiment) -> Checkpoint:
    """Convert another program's checkpoint into an hvdarts Checkpoint to resume from.

    Raises a UsageError if the stored optimizer type or learning rate does not match the options of
    the run that is to continue it.
    """
    content, options = stored.content, experiment.options
    optimizer, epoch = _optimizer_state(path, content), _epochs_done(path, content)
    first_group = optimizer["param_groups"][0]
    count = sum(len(param_group["params"]) for param_group in optimizer["param_groups"])
    trainable = sum(key.endswith((".weight", ".bias")) for key in stored.state)
    if stored.spec.kind == "darts" and count != trainable:
        raise UsageError(f"The optimizer in {path} does not match its weights. Use --init-from.")
    if options.optimizer not in (("adam", "adamw") if "betas" in first_group else ("sgd",)):
        raise UsageError(
            f"{path} was not trained with {options.optimizer}. Set --optimizer to match."
        )
    _require_matching_schedule(
        path, extract_options(Schedule, options), epoch, float(first_group["lr"])
    )
    step = epoch * math.ceil(experiment.data.counts["train"] / options.global_batch_size)
    best = content.get("best_acc_top1")
    progress = RunProgress(
        epoch=epoch,
        step=step,
        validated_step=step,
        rate=float(first_group["lr"]),
        best_top1=None if best is None else float(best),
        history=_read_history(path.parent, epoch),
    )
    return Checkpoint(experiment, TrainingState(stored.state, optimizer), progress, [])
