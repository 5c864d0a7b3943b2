"""--dry-run: the plan, a few real steps, and what they say of the whole run. It writes nothing."""

import multiprocessing
import re
import resource
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from hvdarts.config.options import Resolved
from hvdarts.exchange.base import Place, Votes
from hvdarts.exchange.world import World
from hvdarts.loaders.batches.sampler import Sampler
from hvdarts.models.errors import Caution
from hvdarts.models.files.storage import serialize
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.progress import Progress
from hvdarts.runtime import job_report
from hvdarts.runtime.exits import is_out_of_memory
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.together import from_rank_0
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training import summary
from hvdarts.training.start.opening import Start
from hvdarts.training.task import Task, Turn
from hvdarts.utils.durations import format_duration
from hvdarts.utils.machine import usable_cores

SECONDS, MOST_STEPS, VALIDATION_ROUNDS = 8, 40, 3


def _step_seconds(task: Task, epoch: int, world: World, watchdog: Watchdog) -> float:
    """For a full step of this epoch. The first two also tune and allocate, so they do not count."""
    sampler, ends = task.sampler, list[float]()

    def turns() -> Iterator[Turn]:
        for step in sampler.steps(epoch):
            if step.samples == sampler.global_batch and not enough:
                watchdog.expect("a step of the dry run", slow=True)
                yield Turn(step, len(ends) + 1, lambda *_: None, lambda: (Votes(), Place(epoch)))

    enough, started = False, time.perf_counter()
    while not enough:
        for _ in task.train(epoch, 0, turns()):
            ends.append(time.perf_counter())
            # Where one step takes long, the second is as good as any.
            skipped = 1 if ends[0] - started > 4 * SECONDS else 2
            counted = ends[skipped - 1 :]
            long = len(counted) > 1 and counted[-1] - counted[0] > SECONDS
            enough = world.broadcast(long or len(counted) > MOST_STEPS)
    return (counted[-1] - counted[0]) / (len(counted) - 1)


def _validation_seconds(task: Task, ledger: DamageLedger) -> float:
    """For all its images, on the ranks that are here."""
    ends, rounds = [time.perf_counter()], 1

    def after_round(done: int, total: int) -> bool:
        nonlocal rounds
        ends.append(time.perf_counter())
        rounds = total
        return done >= VALIDATION_ROUNDS

    task.evaluate(ledger, after_round)
    if rounds <= VALIDATION_ROUNDS:
        return ends[-1] - ends[0]
    return rounds * (ends[-1] - ends[1]) / (len(ends) - 2)


def _memory(device: torch.device) -> str:
    own, loaders = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for child in multiprocessing.active_children():
        with suppress(OSError):  # Only what it does not share with this process.
            figures = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            loaders += sum(map(int, re.findall(r"Private_\w+: +(\d+)", figures)))
    text = f"{own / 1024:,.0f} MiB for each worker, and {loaders / 1024:,.0f} MiB for its loaders"
    if device.type == "cuda":
        text += f"; {torch.cuda.max_memory_reserved() >> 20:,} MiB of its GPU"
    return text


def _loading(cores_needed: float, machine: Machine, workers: int) -> str:
    on_gpu = machine.device.type == "cuda"
    sharing = min(workers, torch.cuda.device_count()) if on_gpu else 1
    cores = max(min(machine.loader_workers, usable_cores() // sharing - 1), 1)
    verdict = "will keep up"
    if cores_needed > cores:
        verdict = "will NOT keep up; give it more cores, or use hvdarts pack --raw"
    return f"{verdict}: each worker needs {cores_needed:.1f} core(s) for it, and has {cores}"


def _steps_left(options: Resolved, progress: Progress, sampler: Sampler) -> dict[int, int]:
    """In each epoch that this command would train in."""
    found, step = {}, progress.step
    for epoch in range(progress.epoch, options.epochs):
        taken = -(-progress.cursor // sampler.global_batch) * (epoch == progress.epoch)
        count = max(sampler.steps_per_epoch - taken, 0)
        if options.max_steps is not None:
            if step >= options.max_steps:
                break
            count = min(count, options.max_steps - step)
        found[epoch], step = count, step + count
    return found


def _estimates(task: Task, start: Start, machine: Machine, watchdog: Watchdog) -> dict[str, str]:
    options, sampler, world = start.experiment.options, task.sampler, task.optimizer.world
    progress = start.checkpoint.progress if start.checkpoint else Progress()
    epochs, start_up = _steps_left(options, progress, sampler), time.monotonic() - watchdog.started
    # Epochs whose steps cost the same are measured once.
    first = {task.workload(epoch): epoch for epoch in epochs}
    measure = partial(_step_seconds, task, world=world, watchdog=watchdog)
    steps = {kind: measure(epoch) for kind, epoch in first.items()}
    validation = _validation_seconds(task, DamageLedger(task.sources, 100, Log(False)))
    validation *= world.size / sampler.workers
    loading, size = task.load_seconds(), 0
    if (state := task.give_state()) is not None:
        size = len(serialize(Checkpoint(start.experiment, state, progress, []).write()))

    count, fed = sum(epochs.values()), loading / max(machine.loader_workers, 1)
    training = sum(n * max(steps[task.workload(epoch)], fed) for epoch, n in epochs.items())
    validations = len(epochs) + (count // options.eval_steps if options.eval_steps else 0)
    total = start_up + training + validations * validation
    trial = progress.step + count == options.max_steps
    length = f"{count:,} step(s)" if trial else f"{len(epochs):,} epoch(s)"
    files = options.keep_checkpoints + 1 + len(epochs) * bool(options.checkpoint_format)
    if world.leads:
        job_report.record_estimate(total, files * size)
    return {
        "Time": f"{format_duration(total)} for {length}, at "
        f"{count * sampler.global_batch / training:,.0f} images/s"
        + ", without the exchange between workers"
        * (sampler.workers > world.size),
        "Peak memory": _memory(machine.device),
        "Disk": f"{files * size / 2**20:,.1f} MiB, in {files:,} checkpoints",
        "Loading": _loading(loading / min(steps.values()), machine, sampler.workers),
    }


def dry_run(
    task: Task, start: Start, folder: RunFolder, machine: Machine, watchdog: Watchdog
) -> None:
    log, options = Log(task.optimizer.world.leads, kept=False), start.experiment.options
    from_rank_0(task.optimizer.world, lambda: folder.require_usable(options))
    log.say(
        "\n".join(summary.plan(start, task.sampler, task.describe(start.experiment), folder.path))
    )
    log.notes([*start.notes, *(Caution(text) for text in start.warnings)])
    saved = start.checkpoint
    if saved and not any(_steps_left(options, saved.progress, task.sampler).values()):
        log.say("Dry run: this run has no steps left, so there is nothing to estimate.")
        job_report.record_estimate(seconds=0, disk_bytes=0)
        return
    with closing(task):
        try:
            task.take_state(None)
            found = _estimates(task, start, machine, watchdog)
        except Exception as error:
            if is_out_of_memory(error):
                error.add_note(summary.out_of_memory_advice(start, task.sampler))
            raise
    log.notes(Caution(text) for text in task.warnings)
    log.say(
        f"Dry run; nothing was written. Estimates for {task.sampler.workers} worker(s), each as "
        "fast as this one:"
    )
    log.say("\n".join(f"  {name}: {text}" for name, text in found.items()))
