"""Implements --dry-run, which prints a run's settings and estimates its time, memory and disk use.

The estimates come from a few real training steps. No run folder is written.
"""

import multiprocessing
import re
import resource
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from hvdarts.config.options import ResolvedOptions
from hvdarts.exchange.base import ControlFlags, WorkerPosition
from hvdarts.exchange.world import World
from hvdarts.loaders.batches.sampler import EpochSampler
from hvdarts.models.errors import WarningText
from hvdarts.models.files.storage import serialize
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runtime import job_report
from hvdarts.runtime.exits import is_out_of_memory
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.rank_errors import run_on_rank_0
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training import summary
from hvdarts.training.start.task_setup import StartingPoint
from hvdarts.training.task import StepContext, Task
from hvdarts.utils.durations import format_duration
from hvdarts.utils.machine import usable_cores

# Timing ends after this many seconds or steps of training, and this many validation batches.
TIMING_SECONDS, MAX_TIMED_STEPS, VALIDATION_ROUNDS = 8, 40, 3


def _step_seconds(task: Task, epoch: int, world: World, watchdog: Watchdog) -> float:
    """Train briefly with the settings of `epoch`, and return the mean seconds per step.

    Only steps with a full batch are run. The first one or two are warm-up, and are not counted.
    """
    sampler, end_times = task.sampler, list[float]()

    def step_contexts() -> Iterator[StepContext]:
        for step in sampler.steps(epoch):
            if step.global_size == sampler.global_batch and not enough:
                watchdog.expect("a step of the dry run", slow=True)
                yield StepContext(
                    step,
                    len(end_times) + 1,
                    lambda *_: None,
                    lambda: (ControlFlags(), WorkerPosition(epoch)),
                )

    enough, started = False, time.perf_counter()
    while not enough:
        for _ in task.train(epoch, 0, step_contexts()):
            end_times.append(time.perf_counter())
            # If a step is very slow, skip only the first, to keep the dry run short.
            skipped = 1 if end_times[0] - started > 4 * TIMING_SECONDS else 2
            counted = end_times[skipped - 1 :]
            long_enough = len(counted) > 1 and counted[-1] - counted[0] > TIMING_SECONDS
            enough = world.broadcast(long_enough or len(counted) > MAX_TIMED_STEPS)
    return (counted[-1] - counted[0]) / (len(counted) - 1)


def _validation_seconds(task: Task, ledger: DamagedImageTracker) -> float:
    """Estimate the seconds that a whole validation takes on the current number of ranks.

    The estimate comes from timing a few batches.
    """
    end_times, rounds = [time.perf_counter()], 1

    def after_round(done: int, total: int) -> bool:
        nonlocal rounds
        end_times.append(time.perf_counter())
        rounds = total
        return done >= VALIDATION_ROUNDS

    task.evaluate(ledger, after_round)
    if rounds <= VALIDATION_ROUNDS:
        return end_times[-1] - end_times[0]
    return rounds * (end_times[-1] - end_times[1]) / (len(end_times) - 2)


def _describe_memory(device: torch.device) -> str:
    """Return a text with the peak memory of this process, its loader processes and its GPU."""
    worker_kib, loader_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for child in multiprocessing.active_children():
        with suppress(OSError):  # Count only the pages that the child does not share.
            smaps = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            loader_kib += sum(map(int, re.findall(r"Private_\w+: +(\d+)", smaps)))
    text = (
        f"{worker_kib / 1024:,.0f} MiB for each worker, and {loader_kib / 1024:,.0f} MiB for its "
        "loaders"
    )
    if device.type == "cuda":
        text += f"; {torch.cuda.max_memory_reserved() >> 20:,} MiB of its GPU"
    return text


def _describe_loading(cores_needed: float, machine: Machine, workers: int) -> str:
    """Return a text that says whether the data loader has enough cores to keep up with training."""
    on_gpu = machine.device.type == "cuda"
    sharing = min(workers, torch.cuda.device_count()) if on_gpu else 1
    cores = max(min(machine.loader_workers, usable_cores() // sharing - 1), 1)
    verdict = "will keep up"
    if cores_needed > cores:
        verdict = "will NOT keep up; give it more cores, or use hvdarts pack --raw"
    return f"{verdict}: each worker needs {cores_needed:.1f} core(s) for it, and has {cores}"


def _steps_left(
    options: ResolvedOptions, progress: RunProgress, sampler: EpochSampler
) -> dict[int, int]:
    """Return a map from each remaining epoch to the number of steps left to take in it."""
    steps_by_epoch, step = {}, progress.step
    for epoch in range(progress.epoch, options.epochs):
        taken = -(-progress.cursor // sampler.global_batch) if epoch == progress.epoch else 0
        count = max(sampler.steps_per_epoch - taken, 0)
        if options.max_steps is not None:
            if step >= options.max_steps:
                break
            count = min(count, options.max_steps - step)
        steps_by_epoch[epoch], step = count, step + count
    return steps_by_epoch


def _estimate_run(
    task: Task, start: StartingPoint, machine: Machine, watchdog: Watchdog
) -> dict[str, str]:
    """Time a few training and validation steps, and return estimates for the whole run.

    The result maps the headings "Time", "Peak memory", "Disk" and "Loading" to texts to print.
    """
    options, sampler, world = start.experiment.options, task.sampler, task.optimizer.world
    progress = start.checkpoint.progress if start.checkpoint else RunProgress()
    epochs, start_up = _steps_left(options, progress, sampler), time.monotonic() - watchdog.started
    # Epochs whose steps cost the same are measured once.
    epoch_of_workload = {task.workload_key(epoch): epoch for epoch in epochs}
    measure = partial(_step_seconds, task, world=world, watchdog=watchdog)
    step_seconds = {workload: measure(epoch) for workload, epoch in epoch_of_workload.items()}
    validation = _validation_seconds(task, DamagedImageTracker(task.sources, 100, Log(False)))
    validation *= world.size / sampler.workers
    loading, checkpoint_bytes = task.load_seconds(), 0
    state = task.state_dict()
    if state is not None:
        checkpoint_bytes = len(
            serialize(Checkpoint(start.experiment, state, progress, []).to_content())
        )

    count, loader_seconds = sum(epochs.values()), loading / max(machine.loader_workers, 1)
    training = sum(
        n * max(step_seconds[task.workload_key(epoch)], loader_seconds)
        for epoch, n in epochs.items()
    )
    validations = len(epochs) + (count // options.eval_steps if options.eval_steps else 0)
    total = start_up + training + validations * validation
    if task.probe_images and progress.last_row is None:
        total += validation * (1 + task.probe_images / len(task.sources["val"]))
    ends_at_max_steps = progress.step + count == options.max_steps
    length = f"{count:,} step(s)" if ends_at_max_steps else f"{len(epochs):,} epoch(s)"
    files = options.keep_checkpoints + 1 + (len(epochs) if options.checkpoint_format else 0)
    caveat = ", without the exchange between workers" if sampler.workers > world.size else ""
    if world.is_main:
        # For the study that started this run, if there is one.
        job_report.record_estimate(total, files * checkpoint_bytes)
    return {
        "Time": f"{format_duration(total)} for {length}, at "
        f"{count * sampler.global_batch / training:,.0f} images/s{caveat}",
        "Peak memory": _describe_memory(machine.device),
        "Disk": f"{files * checkpoint_bytes / 2**20:,.1f} MiB, in {files:,} checkpoints",
        "Loading": _describe_loading(
            loading / min(step_seconds.values()), machine, sampler.workers
        ),
    }


def dry_run(
    task: Task, start: StartingPoint, folder: RunFolder, machine: Machine, watchdog: Watchdog
) -> None:
    """Print a run's settings and its estimated time, memory and disk use, instead of training."""
    log, options = Log(task.optimizer.world.is_main, has_file=False), start.experiment.options
    run_on_rank_0(task.optimizer.world, lambda: folder.require_usable(options))
    log.info(
        "\n".join(
            summary.describe_plan(start, task.sampler, task.describe(start.experiment), folder.path)
        )
    )
    log.notes([*start.notes, *(WarningText(text) for text in start.warnings)])
    saved = start.checkpoint
    if saved and not any(_steps_left(options, saved.progress, task.sampler).values()):
        log.info("Dry run: this run has no steps left, so there is nothing to estimate.")
        job_report.record_estimate(seconds=0, disk_bytes=0)
        return
    with closing(task):
        try:
            task.load_state_dict(None)
            estimates = _estimate_run(task, start, machine, watchdog)
        except Exception as error:
            if is_out_of_memory(error):
                error.add_note(summary.out_of_memory_advice(start, task.sampler))
            raise
    log.notes(WarningText(text) for text in task.warnings)
    log.info(
        f"Dry run; nothing was written. Estimates for {task.sampler.workers} worker(s), each as "
        "fast as this one:"
    )
    log.info("\n".join(f"  {name}: {text}" for name, text in estimates.items()))
