"""The training and validation loops."""

import time
from collections.abc import Iterator
from itertools import count, tee

from exchange.base import Outcome, Place, Votes
from exchange.optimizer import Rates
from inference.evaluation import Evaluator, Score
from loaders.batches import Order
from loaders.feed import Feed
from loaders.sampler import Step
from runfolder.measurements import epoch_means
from runfolder.progress import Row, Tally
from runfolder.records import epoch_line
from runtime.exits import SharedError
from runtime.profiling import tracing
from training.classification import Ready
from training.job import Job
from training.meter import Meter
from training.schedules import image_size, learning_rate

MOST_FAILURES = 5  # Steps in a row that are not finite.


def train_steps(job: Job) -> None:
    """Train until it is time to validate, or the ranks agree to stop."""
    meter = Meter(job)
    with tracing(job.take_trace_path(), job.log.say) as trace_step:
        for applied, votes, done in _turns(job, meter):
            trace_step()
            _note_failures(job, applied)
            job.stopping = votes.stop
            if done or any(votes):
                meter.pool()
                meter.show()
            if done or votes.stop:
                break
            if votes.save:
                job.save()
    job.log.close_bar()


def _turns(job: Job, meter: Meter) -> Iterator[Outcome]:
    run = job.run
    epoch, size = run.progress.epoch, image_size(run.options, run.progress.epoch)
    steps, to_load, to_feed = tee(run.sampler.steps(epoch, run.progress.cursor), 3)
    run.network.train()
    job.watchdog.expect("the capture of CUDA graphs", slow=True)
    run.passes.prepare_graphs(epoch, run.sampler.own_pass_sizes())
    loaded = run.loader.batches(
        Order("train", indices, epoch, size) for step in to_load for indices in step.passes
    )
    # The ranks' gradients are averaged, so this weighs every image alike.
    workers = run.exchange.workers
    weighted = ((indices, workers / step.samples) for step in to_feed for indices in step.passes)
    batches = run.passes.feed(loaded, weighted, epoch)
    for turn in count():
        if run.out_of_steps or run.exchange.too_far_ahead:
            job.watchdog.expect("the wait for slower workers", slow=True)
            yield run.exchange.wait(*_standing(job, meter))
            continue
        step = next(steps)
        # The first batches start the loader, and a new shape may be tuned or compiled.
        new = turn < 2 or step.samples < run.sampler.global_batch
        job.watchdog.expect(f"step {run.progress.step + 1}", slow=new)
        yield take_step(job, step, batches, meter)


def _standing(job: Job, meter: Meter) -> tuple[Votes, Place]:
    """What this rank wishes for, and where it is."""
    progress = job.run.progress
    wishes = Votes(job.stop.reason() is not None, job.save_due(), meter.report_due())
    return wishes, Place(progress.epoch, progress.step, job.run.out_of_steps)


def take_step(job: Job, step: Step, batches: Feed[Ready], meter: Meter) -> Outcome:
    run = job.run
    options, progress, exchange, sampler = run.options, run.progress, run.exchange, run.sampler
    place = progress.cursor // sampler.global_batch
    progress.rate = learning_rate(options, progress.epoch, place, sampler.steps_per_epoch)

    exchange.begin_step()
    figures = []
    for _ in step.passes:
        batch = next(batches)
        job.ledger.note("train", batch.damaged)
        figures.append(run.passes(batch, progress.epoch))
    batches.look_ahead()
    progress.cursor += step.samples
    progress.step += 1
    rates = Rates(progress.rate, head_only=progress.epoch < options.freeze_epochs)
    outcome = exchange.step(rates, *_standing(job, meter))

    if outcome.applied:
        run.average.update(progress.step)
        meter.add(figures)
    while run.passes.warnings:
        job.log.warn(run.passes.warnings.pop(0))
    return outcome


def _note_failures(job: Job, applied: bool) -> None:
    step, failures = job.run.progress.step, job.run.exchange.failures
    if failures >= MOST_FAILURES:
        raise SharedError(
            f"The loss or gradient was not finite {failures} steps in a row, up to step "
            f"{step:,}; the checkpoints hold none of that. Resume with --precision fp32 and no "
            "--fp16-allreduce, or start a run with a lower rate."
        )
    if failures and not applied:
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
    if tally.exchange:
        row["exchange"] = epoch_means(tally.exchange)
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
