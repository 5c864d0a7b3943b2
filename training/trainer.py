"""The training loop, which decides when to train, validate, save a checkpoint and stop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Self

from hvdarts.exchange.base import ControlFlags, Exchange, UpdateResult, WorkerPosition
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runfolder.records import epoch_line
from hvdarts.runfolder.rotation import LATEST
from hvdarts.runtime.exits import SharedError, is_out_of_memory, mark_files_changed
from hvdarts.runtime.profiling import trace_steps
from hvdarts.runtime.rank_errors import synchronised_errors
from hvdarts.runtime.restarts import may_restart, record_stop
from hvdarts.runtime.stopping import StopRequests, find_deadline
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training import summary
from hvdarts.training.meter import TrainingMeter
from hvdarts.training.start.task_setup import StartingPoint
from hvdarts.training.task import StepContext, Task
from hvdarts.utils.option_rules import Resume
from hvdarts.utils.options import options_with

MAX_NONFINITE_STEPS = 5  # The run fails after this many consecutive steps with a non-finite result.


class Trainer:
    """Runs the training loop on every rank, with logging, checkpoints and clean stops.

    Use it as a context manager. On entry it opens the run folder. On exit it records whether the
    run finished, stopped or failed.
    """

    def __init__(
        self, task: Task, start: StartingPoint, folder: RunFolder, world: World, watchdog: Watchdog
    ) -> None:
        self.task, self.start, self.folder = task, start, folder
        self.world, self.watchdog, self.log = world, watchdog, folder.log
        self.sampler = task.sampler
        options = self.options = start.experiment.options
        damage_file = folder.path / "damaged.tsv" if world.is_main else None
        self.ledger = DamagedImageTracker(task.sources, options.max_damaged, self.log, damage_file)
        deadline = find_deadline(options.time_limit, watchdog.started) if world.is_main else None
        self.stop = StopRequests(folder.stop_file if world.is_main else None, deadline)
        self.stopping = False  # All ranks have agreed to stop.
        self._pausing = False  # All ranks have agreed to stop stepping, to validate or to stop.
        self._trace_file = folder.path / "trace.json" if options.profile and world.is_main else None
        self._has_unsaved_best = (
            False  # The last validation set a new best score, which is not saved yet.
        )
        # A step that lacked images, because storage was down, has changed this rank's state.
        self._state_is_tainted = False
        self._final_work_interrupted = False  # A stop interrupted the work after the last epoch.

        saved = start.checkpoint
        task.load_state_dict(saved.state if saved else None)
        self.progress = deepcopy(saved.progress) if saved else RunProgress()
        drift = self.optimizer.drift  # A checkpoint records the slowest worker's step.
        # The fastest worker is at this step already, so the ranks cannot pause at an earlier one.
        self._earliest_pause_step = self.progress.step + drift.initial_gap
        self.progress = self._progress_at_step(self.progress.step + drift.lead)
        self._last_pause_step = self.progress.step
        self._was_finished = self.finished
        if not self.finished:
            self.progress.discard_provisional()
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for resource in (self.stop, closing(self.folder), closing(self.task)):
                stack.enter_context(resource)  # type: ignore[arg-type]
            self._refresh_last_row()
            with synchronised_errors(self.world):
                if self.world.is_main:
                    self._open_folder()
            mark_files_changed()
            self.watchdog.on_stall = lambda reason: self.folder.fail(reason, self.progress)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._exit_stack:
            try:
                if error is not None:
                    raise error
                self._record_ending()
            except BaseException as failure:  # No collectives here: other ranks may be dead.
                if is_out_of_memory(failure):
                    failure.add_note(summary.out_of_memory_advice(self.start, self.sampler))
                self.watchdog.expect("the last save", slow=True)
                self.folder.fail_with(failure, self.progress)
                raise

    def _refresh_last_row(self) -> None:
        """Derive a finished search's genotype again if the user has changed how it is derived.

        The new genotype replaces the old genotype in the last validation's metrics.
        """
        row = self.progress.last_row
        if row and self.finished and self._options_changed(*self._derive_options):
            fields = self.task.extra_row_fields(
                self.progress, False, self.ledger, self._after_round
            )
            if fields is None:
                raise SharedError(
                    "Stopped before the changed options were applied. Run the same command again."
                )
            row |= fields

    def _open_folder(self) -> None:
        """Open the run folder, then print the run's settings, notes and warnings. Rank 0 only."""
        # A run that resumes from another folder writes its metrics files only with its first
        # checkpoint here. Metrics without a checkpoint would look like a run that lost it.
        self.folder.open(
            self.options,
            self.progress,
            self.start.damaged,
            not self._resumes_from_elsewhere,
            self.task.result_files,
            self.start.experiment,
        )
        if not self.finished:
            task_lines = self.task.describe(self.start.experiment)
            for line in summary.describe_plan(
                self.start, self.sampler, task_lines, self.folder.path
            ):
                self.log.info(line, show=not isinstance(line, summary.LogOnly))
        self.log.notes(self.start.notes)
        for warning in self.start.warnings:
            self.log.warn(warning)

    @property
    def _resumes_from_elsewhere(self) -> bool:
        """Whether the run resumes from a checkpoint outside its own run folder."""
        return self.start.source is not None and self.start.source.parent != self.folder.path

    @property
    def optimizer(self) -> Exchange:
        return self.task.optimizer

    @property
    def _derive_options(self) -> frozenset[str]:
        return options_with(type(self.options), Resume.REDERIVES_CELL)

    def _options_changed(self, *names: str) -> bool:
        """Return whether any named option differs from its value in the resumed checkpoint."""
        stored = self.start.checkpoint.experiment.options if self.start.checkpoint else self.options
        return any(getattr(stored, name) != getattr(self.options, name) for name in names)

    @property
    def _epoch_over(self) -> bool:
        return not self.sampler.batch_size_at(self.progress.cursor)

    @property
    def _max_steps_reached(self) -> bool:
        """Whether the run has reached --max-steps, and can pause without changing its result."""
        step, limit = self.progress.step, self.options.max_steps
        ends_round = (step - self._last_pause_step) % self.optimizer.steps_per_round == 0
        return limit is not None and step >= max(limit, self._earliest_pause_step) and ends_round

    @property
    def _probe_due(self) -> bool:
        """Whether the run starts with a linear probe that has not been validated yet."""
        has_begun = self.progress.step > 0 or self.progress.last_row is not None
        return self.task.probe_images > 0 and not has_begun

    @property
    def _validation_scheduled(self) -> bool:
        """Whether an unbroken run validates now: after an epoch or a probe, or by --eval-steps."""
        step, every = self.progress.step, self.options.eval_steps
        periodic = every is not None and step % every == 0 and step >= self._earliest_pause_step
        is_unvalidated = step != self.progress.validated_step
        return self._epoch_over or self._probe_due or (periodic and is_unvalidated)

    @property
    def _validation_due(self) -> bool:
        """Whether to validate now: as scheduled, or provisionally at --max-steps."""
        is_unvalidated = self.progress.step != self.progress.validated_step
        return self._validation_scheduled or (self._max_steps_reached and is_unvalidated)

    @property
    def finished(self) -> bool:
        """Whether all epochs are done, or --max-steps is reached and its validation is done."""
        all_epochs = self.progress.epoch >= self.options.epochs
        return all_epochs or (self._max_steps_reached and not self._validation_due)

    def epochs(self) -> Iterator[int]:
        """Yield the epoch to train next, counted from 0, until the run finishes or is stopped.

        If training pauses mid-epoch to validate, the same epoch is yielded again. This may save an
        initial checkpoint before it yields the first epoch.
        """
        # A launcher may restart the job with another number of workers. That launch needs a
        # checkpoint from which to read the first launch's global batch and learning rate.
        if self._resumes_from_elsewhere or (
            not self.start.checkpoint and self.world.broadcast(may_restart())
        ):
            self.save()
        elif self.start.source and self.start.source.name != LATEST and self.finished:
            self.save()  # The last launch was killed before it wrote the latest checkpoint.
        elif self._options_changed("name", *self._derive_options):
            self.save()  # A finished run would otherwise never store the changed options.
        if self.start.best and self.world.is_main:
            self.folder.restore_best(self.start.best)
        while not (self.finished or self.stopping):
            yield self.progress.epoch

    def train(self, epoch: int) -> None:
        """Take training steps until a validation is due or the ranks agree to stop.

        In a run with a linear probe, the first call only fits the probe.
        """
        if self._probe_due:
            with self._timed():
                self.watchdog.expect("the linear probe", slow=True)
                after_round = partial(self._after_round, work="linear probe")
                self.stopping = not self.task.fit_probe(self.ledger, after_round)
            return
        if self._validation_due and not self.optimizer.drift.lead:
            return
        if not self.progress.cursor:
            with self._timed():
                self.watchdog.expect("the start of the epoch", slow=True)
                self.stopping = not self.task.begin_epoch(epoch, self.ledger, self._after_round)
            if self.stopping:
                return
        meter = TrainingMeter(self.task, self.progress, self.ledger, self.folder, self.options)
        self._pausing, trace, self._trace_file = False, self._trace_file, None
        self.watchdog.expect("the start of the epoch", slow=True)
        with trace_steps(trace, self.log.info) as trace_step:
            for result in self.task.train(epoch, self.progress.cursor, self._step_contexts(meter)):
                trace_step()
                self.progress.rate = result.lr
                if result.outcome.applied:
                    meter.add(result.metrics)
                self._handle_outcome(result.outcome, meter)
        self.log.close_bar()

    def _step_contexts(self, meter: TrainingMeter) -> Iterator[StepContext]:
        """Yield each step's sample indices and callbacks, until it is time to validate or stop.

        With asynchronous training, this blocks while the rank is too far ahead of the other ranks.
        """
        progress, first_step = self.progress, self.progress.step
        steps = self.sampler.steps(progress.epoch, progress.cursor)
        while not self._pausing:
            if self._validation_due or self.optimizer.drift.must_wait:
                self.watchdog.expect("the exchange", slow=True)
                # A waiting rank still joins the others in stopping, saving and reporting.
                self._handle_outcome(self.optimizer.wait(*self._count_step(meter)), meter)
                continue
            step = next(steps)
            # The first batches start the loader, and a new shape may be tuned or compiled.
            may_be_slow = (
                progress.step < first_step + 2 or step.global_size < self.sampler.global_batch
            )
            self.watchdog.expect(f"step {progress.step + 1}", slow=may_be_slow)
            yield StepContext(
                step,
                progress.step + 1,
                self.ledger.record,
                partial(self._count_step, meter, step.global_size),
            )

    def _count_step(
        self, meter: TrainingMeter, samples: int = 0
    ) -> tuple[ControlFlags, WorkerPosition]:
        """Count one training step of `samples` images, and return what to tell the other ranks.

        The result is (this rank's requests to stop, save or log; this rank's epoch and step). With
        `samples=0`, no step is counted.
        """
        progress, options = self.progress, self.options
        progress.cursor += samples
        if samples:
            progress.step += 1
        # Rank 0's clock decides. A slow disk postpones a timed save instead of blocking training.
        minutes, every = options.checkpoint_minutes, options.checkpoint_steps
        due_by_time = (
            not self.folder.is_saving and time.monotonic() - self._saved_at >= 60 * minutes > 0
        )
        due_by_steps = every is not None and progress.step // every > self._saved_step // every
        save = self.world.is_main and (due_by_time or due_by_steps)
        flags = ControlFlags(self._wants_to_stop(), save, meter.report_due())
        due, scheduled = self._validation_due, self._validation_scheduled
        return flags, WorkerPosition(progress.epoch, progress.step, due, due and not scheduled)

    def _wants_to_stop(self) -> bool:
        """Return whether this rank has a reason to stop training.

        The reasons are a stop request (a signal, a STOP file or the time limit), unreachable
        storage, and too many unreadable images. Raises a UsageError if the run folder was replaced
        meanwhile.
        """
        self.folder.require_lock()
        return bool(self.stop.reason() or self.ledger.outage or self.ledger.limit_error)

    def _show_warnings(self) -> None:
        while self.task.warnings:
            self.log.warn(self.task.warnings.pop(0))

    def _handle_outcome(self, outcome: UpdateResult, meter: TrainingMeter) -> None:
        """After an optimizer step, log progress, save or stop if any rank has asked for that.

        A step with NaN or infinite gradients is skipped, and causes a warning here. Too many
        skipped steps in a row raise a SharedError.
        """
        (applied, flags, done), failures = outcome, self.optimizer.failures
        self._show_warnings()
        if self.ledger.outage and (applied or self.optimizer.scaler.is_enabled()):
            self._state_is_tainted = True
        if flags.stop and not applied and any(self.world.gather(self.ledger.outage)):
            # The step lacked images: repeat it.
            previous = self._progress_at_step(self.progress.step - 1)
            self.progress.step, self.progress.cursor, failures = previous.step, previous.cursor, 0
        if failures >= MAX_NONFINITE_STEPS and not self._state_is_tainted:
            raise SharedError(
                f"The loss or gradient was not finite {failures} steps in a row, up to step "
                f"{self.progress.step:,}. Those steps were skipped, so no checkpoint is affected. "
                + summary.not_finite_advice(self.options, self.world.size)
            )
        if failures and not applied:
            self.log.warn(
                f"Step {self.progress.step:,} was not finite, and was skipped on all ranks."
            )
        self.stopping, self._pausing = flags.stop, done or flags.stop
        if done or any(flags):
            meter.all_reduce()
            meter.show()
        if flags.save and not self._pausing:
            self.save()

    def _after_round(self, done: int, total: int, work: str = "validation") -> bool:
        """Update the progress bar after a batch of `work`. Return True to ask for a stop."""
        self.watchdog.expect(work, slow=done == total)
        self.log.bar(work, done, total)
        return self._wants_to_stop()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Time a `with` block, such as a validation, and add that to the run's total device time.

        When the block ends, also close the progress bar and print any pending warnings.
        """
        started = time.perf_counter()
        yield
        self.log.close_bar()
        self._show_warnings()
        self.progress.device_seconds += (time.perf_counter() - started) * self.world.size

    def validate(self) -> None:
        """Score the network on the validation split, and record and print the result.

        This is a collective. It records nothing if the ranks agree to stop before the score is
        complete.
        """
        if self.stopping:
            return
        progress, callbacks = self.progress, (self.ledger, self._after_round)
        provisional, self._last_pause_step = not self._validation_scheduled, progress.step
        with self._timed():
            self.watchdog.expect("the first validation batch", slow=True)
            ends_epoch = self._epoch_over
            if ends_epoch:
                self.optimizer.finish_epoch()
            score = self.task.evaluate(*callbacks)
            extra_fields = (
                self.task.extra_row_fields(progress, ends_epoch, *callbacks) if score else None
            )
            self.stopping = any(self.world.gather(self._wants_to_stop()))
        if score is not None and extra_fields is not None:
            self._has_unsaved_best = progress.record_validation(
                score.as_row("val_") | extra_fields, ends_epoch, provisional
            )
            if ends_epoch:
                self.log.info(epoch_line(progress.history[-1], self.options.epochs))
            elif progress.step == 0:
                self.log.info(f"Linear probe done: val {score}")
            else:
                self.log.info(f"Validation at step {progress.step:,}: {score}")

    def save(self) -> None:
        """Save a checkpoint, and copy it to model_best.pth.tar if it has the best score so far.

        All ranks must call this. The file is written in the background.
        """
        self.watchdog.expect("a save", slow=True)
        # After a step that lacked images, keep the last checkpoint, which still resumes exactly.
        if any(self.world.gather(self._state_is_tainted)):
            self._state_is_tainted = True
            return
        state = self.task.state_dict()
        if self.world.is_main and state is not None:
            progress = deepcopy(
                self._progress_at_step(self.progress.step - self.optimizer.drift.lead)
            )
            sizes = self.sampler.micro_batch_counts_and_sizes()[1]
            self.folder.save(
                Checkpoint(self.start.experiment, state, progress, sizes), self._has_unsaved_best
            )
        self.world.barrier()
        self._has_unsaved_best = False
        self._saved_at = time.monotonic()
        self._saved_step = self.progress.step

    def finish(self, final_work: Callable[[AfterRound], bool]) -> None:
        """If all epochs are done, wait for pending checkpoints and call `final_work` on all ranks.

        For example, `final_work` may score the test split. It receives a callback to poll, which
        returns True if the run should stop. `final_work` must return whether it ran to completion.
        """
        if self.progress.epoch < self.options.epochs:
            return
        self.watchdog.expect("the last save", slow=True)
        with synchronised_errors(self.world):
            self.folder.wait_for_saves()
        self._final_work_interrupted = not final_work(lambda done, total: self._wants_to_stop())

    def _progress_at_step(self, step: int) -> RunProgress:
        """Return a copy of `self.progress` with its step and sample counters moved to `step`.

        `step` must lie in the current epoch, and may be earlier or later than the current step.
        """
        steps, cursor = step - self.progress.step, self.progress.cursor
        cursor = self.sampler.advance_cursor(cursor, steps) if steps else cursor
        return replace(self.progress, cursor=cursor, step=step)

    def _record_ending(self) -> None:
        """Wait for pending saves, then record and print whether the run finished or was stopped.

        Raises a SharedError if a storage outage or too many damaged images ended the run.
        """
        self.watchdog.expect("the last save", slow=True)
        reasons = self.world.gather(self.stop.reason())
        with synchronised_errors(self.world):
            self.folder.wait_for_saves()
        data_error = self.ledger.stop_reason(self.world)
        done = self.finished and not self._final_work_interrupted
        if not (done or self.ledger.limit_error):
            record_stop(reasons)
        if data_error:
            if self._state_is_tainted:
                self.progress = replace(self.progress, step=self._saved_step)
            step = self.progress.step
            saved_note = (
                f"The run is saved at step {step:,}." if step else "The run will start over."
            )
            if self.world.is_main and not self.ledger.limit_error:  # A scheduler may try again.
                self.folder.end("stopped", data_error, f"Stopped. {saved_note}", [], self.progress)
            raise SharedError(f"{data_error} {saved_note}")
        if self.world.is_main:
            stopped_by = None if done else next(filter(None, reasons), "a request")
            ending = summary.describe_ending(
                self.options, self.progress, stopped_by, self._was_finished
            )
            warning = summary.finished_run_warning(self.start.experiment, self.progress)
            if warning:
                self.log.warn(warning)
            final_lines = (
                self.task.final_lines(self.progress, self.folder.path) if self.finished else []
            )
            self.folder.end(
                *ending, [*summary.demo_notice(self.options), *final_lines], self.progress
            )
        self.world.barrier()
