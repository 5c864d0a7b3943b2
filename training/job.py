"""One launch of a run: its log, its status, its saves and its reasons to stop."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from runfolder.damage import DamageLedger
from runfolder.folder import RunFolder, unwritable
from runfolder.log import Log
from runfolder.measurements import rewind
from runfolder.progress import Progress
from runfolder.records import Records, epoch_line
from runfolder.rotation import CheckpointWriter, epoch_file, set_aside
from runtime.exits import SharedError, explain, is_out_of_memory
from runtime.stopping import StopRequests, find_deadline
from runtime.together import from_rank_0, on_every_rank
from runtime.watchdog import Watchdog
from training.run import Run
from training.summary import (
    SAMPLE_NOTICE,
    out_of_memory_advice,
    plan_lines,
    plan_warnings,
    resume_lines,
)
from utils.errors import RankLost
from utils.files import require_writable


class Job:
    def __init__(self, run: Run, folder: RunFolder, watchdog: Watchdog, started: float) -> None:
        self.run, self.folder, self.watchdog = run, folder, watchdog
        options, leads = run.options, run.world.leads
        self.log = Log(leads, run.world.launched)
        self.records = Records(folder.path, Path(options.log_dir or folder.path))
        self.writer = CheckpointWriter(folder.path, options, self._publish)
        damaged = folder.path / "damaged.tsv" if leads else None
        self.ledger = DamageLedger(run.dataset.splits, options.max_damaged, self.log, damaged)
        self.stop = StopRequests(
            folder.stop_file if leads else None,
            find_deadline(options.time_limit, started) if leads else None,
        )
        self.stopping = False  # All ranks have agreed to stop.
        self._trace_path = folder.path / "trace.json" if options.profile and leads else None
        source = run.experiment.saved_path
        self._moved_in = source is not None and source.parent != folder.path
        self._was_finished = run.finished
        self._saved_at, self._saved_step = time.monotonic(), run.progress.step
        self._uses_sample = not (options.data or options.train_dir)

    @contextmanager
    def running(self, findings: list[str]) -> Iterator[None]:
        """Open the run folder, and record in it how the block ends."""
        with self.stop, closing(self.folder), closing(self.run.loader), closing(self.run.exchange):
            from_rank_0(self.run.world, lambda: self._open(findings))
            self.watchdog.on_stall = self._record_failure
            try:
                if self._moved_in:
                    self.save()
                yield
                self._conclude()
            except BaseException as error:
                if is_out_of_memory(error):
                    error.add_note(out_of_memory_advice(self.run))
                self._fail(error)
                raise

    def _open(self, findings: list[str]) -> None:
        run, log, folder = self.run, self.log, self.folder
        folder.open(run.options)
        lines = [epoch_line(row, run.options.epochs) for row in run.progress.history]
        try:
            if pattern := run.options.checkpoint_format:
                require_writable(epoch_file(pattern, folder.path, 1), "--checkpoint-format")
            if not self._moved_in:  # A history with no checkpoint would look like a lost run.
                self.records.write(run.progress)
            rewind(folder.path, run.progress)
            log.attach(folder.path / "log.txt", lines)
            for path in run.experiment.damaged:
                log.warn(f"{path} is damaged, and was set aside as {set_aside(path).name}.")
        except OSError as error:
            raise unwritable(folder.path, error) from None
        folder.set_status("running", "", run.progress)
        if not run.finished:
            notice = [SAMPLE_NOTICE] * self._uses_sample
            where = f"Run folder: {folder.path}"
            log.say("\n".join([*notice, *plan_lines(run), *findings, where, *resume_lines(run)]))
        for warning in plan_warnings(run):
            log.warn(warning)
        if not folder.lockable:
            log.warn(f"The file system of {folder.path} has no locks: start no second job there.")
        if run.experiment.saved is None and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
            log.warn(
                f"THIS JOB WAS REQUEUED, BUT {folder.path.absolute()} HOLDS NO CHECKPOINT: "
                "TRAINING STARTS OVER. If it had trained before, put --save on lasting storage."
            )

    def _publish(self, saved: Progress) -> None:
        self.records.write(saved)
        self.folder.set_status("running", "", saved)

    def take_trace_path(self) -> Path | None:
        """Where --profile's trace goes, the first time that rank 0 asks."""
        path, self._trace_path = self._trace_path, None
        return path

    def save_due(self) -> bool:
        """By rank 0's clock. A slow disk postpones a timed save instead of holding up training."""
        minutes, every = self.run.options.checkpoint_minutes, self.run.options.checkpoint_steps
        timed = not self.writer.busy and time.monotonic() - self._saved_at >= 60 * minutes > 0
        counted = every is not None and self.run.progress.step // every > self._saved_step // every
        return self.run.world.leads and (timed or counted)

    def save(self, *, best: bool = False) -> None:
        """A collective. It waits for the copy to host memory, not for the write."""
        self.watchdog.expect("a save", slow=True)
        content, progress = self.run.snapshot(), self.run.progress
        if content is not None:
            self.writer.submit(content, best=best, ends_epoch=progress.cursor == 0 < progress.epoch)
        self.run.world.barrier()
        self._saved_at, self._saved_step = time.monotonic(), progress.step

    def _conclude(self) -> None:
        run, progress = self.run, self.run.progress
        self.watchdog.expect("the last save", slow=True)
        reasons = run.world.gather(self.stop.reason())
        on_every_rank(run.world, self.writer.wait)
        if run.world.leads:
            state, reason, words = self._ending(next(filter(None, reasons), "a request"))
            best = "" if progress.best_top1 is None else f" Best top-1: {progress.best_top1:.2f}%."
            self.log.say(f"{words}{best} Run folder: {self.folder.path}")
            if self._uses_sample:
                self.log.say(SAMPLE_NOTICE)
            self.folder.set_status(state, reason, progress)
            with suppress(OSError):
                self.folder.stop_file.unlink(missing_ok=True)
        run.world.barrier()

    def _ending(self, stopped_by: str) -> tuple[str, str, str]:
        """The state, its reason, and both as a sentence."""
        epoch, step = self.run.progress.epoch, self.run.progress.step
        if not self.run.finished:
            words = (
                f"Stopped by {stopped_by} at step {step:,}, and saved. The same command resumes."
            )
            return "stopped", stopped_by, words
        whole = epoch >= self.run.options.epochs
        reason = f"{epoch} epochs done" if whole else f"--max-steps reached at step {step:,}"
        if not self._was_finished:
            return "finished", reason, f"Finished: {reason}."
        flag = "--epochs" if whole else "--max-steps"
        return "finished", reason, f"Already finished: {reason}. To train on, raise {flag}."

    def _fail(self, error: BaseException) -> None:
        """No collectives here: the other ranks may be gone."""
        reason = explain(error) or f"{type(error).__name__}: {error}"
        self.log.close_bar()
        if self.run.world.leads:
            word = isinstance(error, RankLost) and self.folder.last_word()
            self._record_failure(f"{word} Rank 0 then saw: {error}" if word else reason)
            self.watchdog.expect("the last save", slow=True)
            with suppress(Exception):
                self.writer.wait()  # What was already copied is good, and worth having.
        elif not isinstance(error, RankLost | SharedError):
            self._record_failure(reason)

    def _record_failure(self, reason: str) -> None:
        if self.run.world.leads:
            self.log.say(f"error: {reason}", show=False)
            self.folder.set_status("failed", reason, self.run.progress)
        else:
            self.folder.leave_word(self.run.world.rank, reason)
