"""The training and validation loops."""

import time
from collections.abc import Iterator
from itertools import tee

from exchange.base import Votes
from exchange.optimizer import Rates
from loaders.batches import Batch, Order
from loaders.sampler import Step
from training.entry import SharedError
from training.evaluation import Evaluator, Score
from training.job import Job
from training.meter import Meter
from training.profiling import tracing
from training.progress import Row, Tally
from training.records import epoch_line
from training.schedules import image_size, learning_rate

MOST_FAILURES = 5  # Steps in a row that are not finite.


def train_steps(job: Job) -> None:
    """Train until it is time to validate, or the ranks agree to stop."""
    run, meter = job.run, Meter(job)
    options, progress = run.options, run.progress
    epoch, size = progress.epoch, image_size(options, progress.epoch)
    steps, ahead = tee(run.sampler.steps(epoch, progress.cursor))
    batches = run.loader.batches(
        Order("train", indices, epoch, size) for step in ahead for indices in step.passes
    )
    run.network.train()
    with tracing(job.take_trace_path(), job.log) as trace_step:
        for count, step in enumerate(steps):
            # The first batches start the loader, and a new shape may be tuned or compiled.
            new = count < 2 or step.samples < run.sampler.global_batch
            job.watchdog.expect(f"step {progress.step + 1}", slow=new)
            votes = take_step(job, step, batches, meter)
            trace_step()

            job.stopping = votes.stop
            last = votes.stop or run.validation_due
            save = votes.save or progress.step % (options.checkpoint_steps or 1 << 62) == 0
            line = progress.step % options.report_freq == 0 or progress.step == 1
            if last or save or line or votes.report:
                meter.pool()
                meter.show(line)
            if last:
                break
            if save:
                job.save()
    job.log.close_bar()


def take_step(job: Job, step: Step, batches: Iterator[Batch], meter: Meter) -> Votes:
    run = job.run
    options, progress, exchange, sampler = run.options, run.progress, run.exchange, run.sampler
    place = progress.cursor // sampler.global_batch
    progress.rate = learning_rate(options, progress.epoch, place, sampler.steps_per_epoch)
    # The ranks' gradients are averaged, so this weighs every image alike.
    weight = exchange.workers / step.samples

    exchange.begin_step()
    figures = []
    for indices in step.passes:
        batch = next(batches)
        job.ledger.note("train", batch.damaged)
        figures.append(run.passes(batch, indices, progress.epoch, weight))
    rates = Rates(progress.rate, head_only=progress.epoch < options.freeze_epochs)
    wishes = Votes(job.stop.reason() is not None, job.save_due(), meter.report_due())
    applied, votes = exchange.step(rates, wishes)

    progress.cursor += step.samples
    progress.step += 1
    if applied:
        run.average.update(progress.step)
        meter.add(figures)
    elif exchange.failures:
        _note_failure(job)
    while run.passes.warnings:
        job.log.warn(run.passes.warnings.pop(0))
    return votes


def _note_failure(job: Job) -> None:
    step = job.run.progress.step
    if job.run.exchange.failures >= MOST_FAILURES:
        raise SharedError(
            f"The loss or gradient was not finite {MOST_FAILURES} steps in a row, up to step "
            f"{step:,}; the checkpoints hold none of that. Resume with --precision fp32 and no "
            "--fp16-allreduce, or start a run with a lower rate."
        )
    job.log.warn(f"Step {step:,} was not finite, and was skipped on all ranks.")


def validate(job: Job) -> Score | None:
    """Score the network that the next checkpoint will hold. None if the ranks agree to stop."""
    run, started = job.run, time.perf_counter()

    def after_round(done: int, total: int) -> bool:
        job.watchdog.expect("validation")
        job.log.bar("validation", done, total)
        return job.stop.reason() is not None

    job.watchdog.expect("the first validation batch", slow=True)
    if run.epoch_over:
        run.exchange.finish_epoch()
    evaluator = Evaluator(
        run.world, run.loader, run.augmenter, job.ledger, run.options.val_batch_size
    )
    with run.exchange.consensus(), run.average.applied(run.world):
        score = evaluator.score(run.network, after_round)
    job.log.close_bar()
    job.stopping = any(run.world.gather(job.stop.reason()))
    run.progress.device_seconds += (time.perf_counter() - started) * run.world.size
    return score


def record(job: Job, score: Score) -> bool:
    """Enter a score in the run's progress, closing the epoch if it is over. True for a new best."""
    run, progress, tally = job.run, job.run.progress, job.run.progress.tally
    row: Row = {
        "epoch": progress.epoch + 1,
        "step": progress.step,
        "lr": progress.rate,
        "train_loss": tally.mean(tally.loss),
        "train_top1": 100 * tally.mean(tally.top1),
        "train_top5": 100 * tally.mean(tally.top5),
        "val_loss": score.loss,
        "val_top1": score.top1,
        "val_top5": score.top5,
        "val_images": score.images,
        "val_damaged": score.damaged,
        "images_per_s": progress.cursor / tally.seconds,
        "data_wait": tally.waited / tally.seconds,
        "time": round(time.time()),
    }
    progress.validated_step = progress.step
    if run.epoch_over:
        progress.history.append(row)
        progress.epoch, progress.cursor, progress.tally = progress.epoch + 1, 0, Tally()
        job.log.say(epoch_line(row, run.options.epochs))
    else:
        progress.evaluations.append(row)
        job.log.say(f"Validation at step {progress.step:,}: {score}")
    best = progress.best_top1 is None or score.top1 > progress.best_top1
    if best:
        progress.best_top1 = score.top1
    return best
