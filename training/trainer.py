"""The loop: when to step, validate, save and stop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Self

from hvdarts.exchange.base import Exchange, Outcome, Place, Votes
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.progress import Progress
from hvdarts.runfolder.records import epoch_line
from hvdarts.runtime.exits import SharedError, is_out_of_memory, note_change
from hvdarts.runtime.profiling import tracing
from hvdarts.runtime.restarts import may_restart, note_stop
from hvdarts.runtime.stopping import StopRequests, find_deadline
from hvdarts.runtime.together import on_every_rank
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training import summary
from hvdarts.training.meter import Meter
from hvdarts.training.start.opening import Start
from hvdarts.training.task import Task, Turn

MOST_FAILURES = 5  # Steps in a row that are not finite.


class Trainer:
    """Runs a task on every rank. Its `with` block records in the run folder how it ends."""

    def __init__(
        self, task: Task, start: Start, folder: RunFolder, world: World, watchdog: Watchdog
    ) -> None:
        self.task, self.start, self.folder = task, start, folder
        self.world, self.watchdog, self.log = world, watchdog, folder.log
        self.sampler = task.sampler
        options = self.options = start.experiment.options
        listing = folder.path / "damaged.tsv" if world.leads else None
        self.ledger = DamageLedger(task.sources, options.max_damaged, self.log, listing)
        deadline = find_deadline(options.time_limit, watchdog.started) if world.leads else None
        self.stop = StopRequests(folder.stop_file if world.leads else None, deadline)
        self.stopping = False  # All ranks have agreed to stop.
        self._pausing = False  # Or to validate.
        self._trace = folder.path / "trace.json" if options.profile and world.leads else None
        self._best = False  # The network has just scored its best, and is not saved yet.
        self._spoilt = False  # A step that lacked images has left a trace on this rank.
        self._work_left = False  # A stop has cut short what follows the last epoch.

        saved = start.checkpoint
        task.take_state(saved.state if saved else None)
        self.progress = deepcopy(saved.progress) if saved else Progress()
        drift = self.optimizer.drift  # A checkpoint has the slowest worker's step.
        self._first_pause = self.progress.step + drift.first_gap  # No worker is past this one.
        self.progress = self._at_step(self.progress.step + drift.lead)
        self._was_finished = self.finished
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for part in (self.stop, closing(self.folder), closing(self.task)):
                stack.enter_context(part)  # type: ignore[arg-type]
            self._derive_again()
            with on_every_rank(self.world):
                if self.world.leads:
                    self._open_folder()
            note_change()
            self.watchdog.on_stall = lambda reason: self.folder.fail(reason, self.progress)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._exits:
            try:
                if error is not None:
                    raise error
                self._conclude()
            except BaseException as failure:  # No collectives here: the others may be gone.
                if is_out_of_memory(failure):
                    failure.add_note(summary.out_of_memory_advice(self.start, self.sampler))
                self.watchdog.expect("the last save", slow=True)
                self.folder.fail_with(failure, self.progress)
                raise

    def _derive_again(self) -> None:
        """A finished run's last row follows the options that no step reads."""
        row = self.progress.last_row
        if row and self.finished and self._changed(*self.options.rederived):
            fields = self.task.row_fields(self.progress, False, self.ledger, self._after_round)
            if fields is None:
                raise SharedError("Stopped before the run was changed. Give the command again.")
            row |= fields

    def _open_folder(self) -> None:
        # A history with no checkpoint beside it would look like a lost run.
        self.folder.open(
            self.options,
            self.progress,
            self.start.damaged,
            not self._moved_in,
            self.task.results,
            self.start.experiment,
        )
        if not self.finished:
            task_lines = self.task.describe(self.start.experiment)
            for line in summary.plan(self.start, self.sampler, task_lines, self.folder.path):
                self.log.say(line, show=not isinstance(line, summary.LogOnly))
        self.log.notes(self.start.notes)
        for warning in self.start.warnings:
            self.log.warn(warning)

    @property
    def _moved_in(self) -> bool:
        return self.start.source is not None and self.start.source.parent != self.folder.path

    @property
    def optimizer(self) -> Exchange:
        return self.task.optimizer

    def _changed(self, *names: str) -> bool:
        then = self.start.checkpoint.experiment.options if self.start.checkpoint else self.options
        return any(getattr(then, name) != getattr(self.options, name) for name in names)

    @property
    def _epoch_over(self) -> bool:
        return not self.sampler.samples_at(self.progress.cursor)

    @property
    def _trial_over(self) -> bool:
        step, limit = self.progress.step, self.options.max_steps
        return limit is not None and step >= max(limit, self._first_pause)

    @property
    def _validation_due(self) -> bool:
        step, every = self.progress.step, self.options.eval_steps
        asked = every is not None and step % every == 0 and step >= self._first_pause
        return self._epoch_over or (
            (asked or self._trial_over) and step != self.progress.validated_step
        )

    @property
    def finished(self) -> bool:
        all_epochs = self.progress.epoch >= self.options.epochs
        return all_epochs or (self._trial_over and not self._validation_due)

    def epochs(self) -> Iterator[int]:
        """From 0. After a validation inside an epoch, that epoch comes again."""
        # A restart with other workers must find the global batch and the rate of the first start.
        if self._moved_in or (not self.start.checkpoint and self.world.broadcast(may_restart())):
            self.save()
        elif self._changed("name", *self.options.rederived):
            self.save()  # A finished run has no other save to carry these.
        if self.start.best and self.world.leads:
            self.folder.restore_best(self.start.best)
        while not (self.finished or self.stopping):
            yield self.progress.epoch

    def train(self, epoch: int) -> None:
        """Until it is time to validate, or the ranks agree to stop."""
        if self._validation_due and not self.optimizer.drift.lead:
            return
        if not self.progress.cursor:
            with self._timed():
                self.watchdog.expect("the start of the epoch", slow=True)
                self.stopping = not self.task.begin_epoch(epoch, self.ledger, self._after_round)
            if self.stopping:
                return
        meter = Meter(self.task, self.progress, self.ledger, self.folder, self.options)
        self._pausing, trace, self._trace = False, self._trace, None
        self.watchdog.expect("the start of the epoch", slow=True)
        with tracing(trace, self.log.say) as trace_step:
            for stepped in self.task.train(epoch, self.progress.cursor, self._turns(meter)):
                trace_step()
                self.progress.rate = stepped.rate
                meter.add(stepped.figures * stepped.outcome.applied)
                self._act_on(stepped.outcome, meter)
        self.log.close_bar()

    def _turns(self, meter: Meter) -> Iterator[Turn]:
        progress, first = self.progress, self.progress.step
        steps = self.sampler.steps(progress.epoch, progress.cursor)
        while not self._pausing:
            if self._validation_due or self.optimizer.drift.held_back:
                self.watchdog.expect("the exchange", slow=True)
                self._act_on(self.optimizer.wait(*self._vote(meter)), meter)
                continue
            step = next(steps)
            # The first batches start the loader, and a new shape may be tuned or compiled.
            new = progress.step < first + 2 or step.samples < self.sampler.global_batch
            self.watchdog.expect(f"step {progress.step + 1}", slow=new)
            yield Turn(
                step, progress.step + 1, self.ledger.note, partial(self._vote, meter, step.samples)
            )

    def _vote(self, meter: Meter, samples: int = 0) -> tuple[Votes, Place]:
        """Count a step of `samples`, then say what this rank wishes for and where it is."""
        progress, options = self.progress, self.options
        progress.cursor += samples
        progress.step += bool(samples)
        # By rank 0's clock. A slow disk postpones a timed save instead of holding up training.
        minutes, every = options.checkpoint_minutes, options.checkpoint_steps
        timed = not self.folder.saving and time.monotonic() - self._saved_at >= 60 * minutes > 0
        counted = every is not None and progress.step // every > self._saved_step // every
        save = self.world.leads and (timed or counted)
        wishes = Votes(self._wants_to_stop(), save, meter.report_due())
        return wishes, Place(progress.epoch, progress.step, self._validation_due)

    def _wants_to_stop(self) -> bool:
        self.folder.require_lock()
        return bool(self.stop.reason() or self.ledger.outage or self.ledger.excess)

    def _show_warnings(self) -> None:
        while self.task.warnings:
            self.log.warn(self.task.warnings.pop(0))

    def _act_on(self, outcome: Outcome, meter: Meter) -> None:
        (applied, votes, done), failures = outcome, self.optimizer.failures
        self._show_warnings()
        if self.ledger.outage and (applied or self.optimizer.scaler.is_enabled()):
            self._spoilt = True
        if votes.stop and not applied and any(self.world.gather(self.ledger.outage)):
            again = self._at_step(self.progress.step - 1)  # The step lacked images.
            self.progress.step, self.progress.cursor, failures = again.step, again.cursor, 0
        if failures >= MOST_FAILURES and not self._spoilt:
            raise SharedError(
                f"The loss or gradient was not finite {failures} steps in a row, up to step "
                f"{self.progress.step:,}; the checkpoints hold none of that. "
                + summary.not_finite_advice(self.options, self.world.size)
            )
        if failures and not applied:
            self.log.warn(
                f"Step {self.progress.step:,} was not finite, and was skipped on all ranks."
            )
        self.stopping, self._pausing = votes.stop, done or votes.stop
        if done or any(votes):
            meter.pool()
            meter.show()
        if votes.save and not self._pausing:
            self.save()

    def _after_round(self, done: int, total: int) -> bool:
        self.watchdog.expect("validation", slow=done == total)
        self.log.bar("validation", done, total)
        return self._wants_to_stop()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """For a task's work between steps."""
        started = time.perf_counter()
        yield
        self.log.close_bar()
        self._show_warnings()
        self.progress.device_seconds += (time.perf_counter() - started) * self.world.size

    def validate(self) -> None:
        """Score what the next checkpoint will hold, unless the ranks agree to stop."""
        if self.stopping:
            return
        progress, work = self.progress, (self.ledger, self._after_round)
        with self._timed():
            self.watchdog.expect("the first validation batch", slow=True)
            if ends_epoch := self._epoch_over:
                self.optimizer.finish_epoch()
            score = self.task.evaluate(*work)
            more = self.task.row_fields(progress, ends_epoch, *work) if score else None
            self.stopping = any(self.world.gather(self._wants_to_stop()))
        if score is not None and more is not None:
            self._best = progress.enter(score.fields("val_") | more, ends_epoch)
            if ends_epoch:
                self.log.say(epoch_line(progress.history[-1], self.options.epochs))
            else:
                self.log.say(f"Validation at step {progress.step:,}: {score}")

    def save(self) -> None:
        """A collective. Rank 0 waits for the copy to host memory, not for the write."""
        self.watchdog.expect("a save", slow=True)
        if any(self.world.gather(self._spoilt)):  # The last checkpoint resumes exactly.
            self._spoilt = True
            return
        state = self.task.give_state()
        if self.world.leads and state is not None:
            progress = deepcopy(self._at_step(self.progress.step - self.optimizer.drift.lead))
            sizes = self.sampler.pass_sizes()[1]
            self.folder.save(Checkpoint(self.start.experiment, state, progress, sizes), self._best)
        self.world.barrier()
        self._best, self._saved_at, self._saved_step = False, time.monotonic(), self.progress.step

    def finish(self, work: Callable[[AfterRound], bool]) -> None:
        """Run a collective once all epochs are done and on disk. It gives False if it stopped."""
        if self.progress.epoch < self.options.epochs:
            return
        self.watchdog.expect("the last save", slow=True)
        with on_every_rank(self.world):
            self.folder.wait_for_saves()
        self._work_left = not work(lambda done, total: self._wants_to_stop())

    def _at_step(self, step: int) -> Progress:
        steps, cursor = step - self.progress.step, self.progress.cursor
        cursor = self.sampler.moved(cursor, steps) if steps else cursor
        return replace(self.progress, cursor=cursor, step=step)

    def _conclude(self) -> None:
        self.watchdog.expect("the last save", slow=True)
        reasons = self.world.gather(self.stop.reason())
        with on_every_rank(self.world):
            self.folder.wait_for_saves()
        halt = self.ledger.halt(self.world)
        done = self.finished and not self._work_left
        if not (done or self.ledger.excess):
            note_stop(reasons)
        if halt:
            if self._spoilt:
                self.progress = replace(self.progress, step=self._saved_step)
            step = self.progress.step
            kept = f"The run is saved at step {step:,}." if step else "The run will start over."
            if self.world.leads and not self.ledger.excess:  # A scheduler may try again.
                self.folder.end("stopped", halt, f"Stopped. {kept}", [], self.progress)
            raise SharedError(f"{halt} {kept}")
        if self.world.leads:
            stopped_by = None if done else next(filter(None, reasons), "a request")
            ending = summary.ending(self.options, self.progress, stopped_by, self._was_finished)
            if doubt := summary.doubt(self.start.experiment, self.progress):
                self.log.warn(doubt)
            more = self.task.closing(self.progress, self.folder.path) if self.finished else []
            self.folder.end(*ending, [*summary.sample_notice(self.options), *more], self.progress)
        self.world.barrier()
