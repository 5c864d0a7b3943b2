"""Manages a run folder: its lock, status.json, log, metrics files and checkpoints."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from hvdarts.config.options import ResolvedOptions
from hvdarts.exchange.world import World
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runfolder.final_score import FINAL_SCORE_FILE
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.measurements import truncate_measurements
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.runfolder.progress import MetricsRow, RunProgress, balanced_top1_suffix
from hvdarts.runfolder.records import MetricsWriter, ResultFiles, epoch_line
from hvdarts.runfolder.rotation import BEST, CheckpointWriter, epoch_file, set_aside
from hvdarts.runfolder.step_metrics import truncate_step_rows
from hvdarts.runfolder.tracker import WandbTracker
from hvdarts.runtime import job_report
from hvdarts.runtime.exits import SharedError, explain_error
from hvdarts.runtime.restarts import LOCK_SECONDS, may_restart
from hvdarts.runtime.stopping import control_folder
from hvdarts.utils.errors import RankLost, UsageError
from hvdarts.utils.files import (
    is_locked,
    remove_partial_files,
    require_writable,
    try_lock,
    write_atomically,
)
from hvdarts.utils.option_rules import Resume
from hvdarts.utils.options import options_with, to_toml

STATUS_VERSION = 1
LOCK_CHECK_SECONDS = 0.2  # Time between checks of the lock file, which are slow on network storage.


class RunFolder:
    """The folder that a run writes to, with its lock, log, status file and checkpoint writer.

    Rank 0 does the writing. It changes nothing in the folder until `open` is called.
    """

    def __init__(self, path: Path, world: World) -> None:
        self.path, self._rank, self.log = path, world.rank, Log(world.is_main, world.launched)
        self._writer: CheckpointWriter | None = None
        self._tracker: WandbTracker | None = None
        self._failed = False
        self.stop_file = path / "STOP"
        self._lockable, self._lost, self._next_lock_check = True, False, 0.0
        self._lock: BinaryIO | None = None
        self._seemed_unused = False
        self._status_lock, self._ended = threading.Lock(), False

    def lock_if_used(self) -> None:
        """Lock the run folder against other jobs, but only if a run has used the folder before.

        A used folder is recognised by its lock file. Any other folder is left untouched.
        """
        self._seemed_unused = not (self.path / LOCK_FILE).exists()
        if not self._seemed_unused:
            self._take_lock()

    def require_idle(self) -> None:
        """Raise a UsageError if another job has locked the run folder.

        This does not keep the lock, so a dry run can call it without blocking a real run.
        """
        try:
            if (self.path / LOCK_FILE).exists() and is_locked(self.path / LOCK_FILE):
                raise self._in_use_error()
        except OSError as error:
            raise write_error(self.path, error) from None

    def require_usable(self, options: ResolvedOptions) -> None:
        """Raise a UsageError if the run folder, --log-dir or --checkpoint-format is unwritable.

        The check leaves no files behind.
        """
        if options.checkpoint_format:
            first_file = epoch_file(options.checkpoint_format, self.path, 1)
            require_writable(first_file, "--checkpoint-format")
        if options.log_dir:
            require_writable(Path(options.log_dir, "events"), "--log-dir")
        for name in ("config.toml", "log.txt"):
            require_writable(self.path / name, "--save")

    def _in_use_error(self) -> UsageError:
        return UsageError(
            f"Another job is using {self.path}. Wait for it, stop it (touch {self.stop_file}), "
            "or choose another --save."
        )

    def _take_lock(self) -> None:
        """Create and lock the run folder, or raise a UsageError if another job holds the lock."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            mode: Literal["xb", "ab"] = "xb" if self._seemed_unused else "ab"
            lock = self._lock = self._lock or (self.path / LOCK_FILE).open(mode)
        except OSError as error:
            # What we read is stale.
            if self._seemed_unused and os.path.exists(self.path / LOCK_FILE):
                self.require_idle()
                raise UsageError(
                    f"Another job has used {self.path} while this one started. To resume its run, "
                    "give the same command again; for a new one, choose another --save."
                ) from None
            raise write_error(self.path, error) from None
        locked, deadline = try_lock(lock), time.monotonic() + LOCK_SECONDS
        # After a restart by the launcher, the previous rank 0 may hold the lock for a while.
        while locked is False and may_restart() and time.monotonic() < deadline:
            self.log.warn_once(
                f"{self.path} is locked, perhaps by the rank 0 from before a restart. Waiting up "
                f"to {LOCK_SECONDS} s."
            )
            time.sleep(0.5)
            locked = try_lock(lock)
        if locked is False:
            raise self._in_use_error()
        self._lockable = bool(locked)

    def open(
        self,
        options: ResolvedOptions,
        progress: RunProgress,
        damaged: list[Path],
        publish: bool,
        results: ResultFiles,
        experiment: Experiment | None = None,
    ) -> None:
        """Lock the run folder and prepare its files for a new or resumed run.

        `progress` is the position from which training starts. Metrics logged after that position
        are discarded. The corrupt checkpoints in `damaged` are renamed to *.damaged. With
        `publish`, the files of per-epoch metrics are written now instead of at the next checkpoint.
        """
        self.require_usable(options)
        self._take_lock()
        self._writer = CheckpointWriter(
            self.path, options, self._publish, partial(self.require_lock, True), self.log.warn_once
        )
        omitted = options_with(type(options), Resume.COMMAND_LINE_ONLY)
        values = {name: value for name, value in asdict(options).items() if name not in omitted}
        try:
            remove_partial_files(self.path)
            if not (self.path / "status.json").exists():  # It shows whose the other files are.
                status = self._status_text("running", "", progress)
                write_atomically(self.path / "status.json", status)
            self.stop_file.unlink(missing_ok=True)
            (self.path / "failure.txt").unlink(missing_ok=True)
            if progress.epoch < options.epochs:  # Another checkpoint may yet be the best.
                (self.path / FINAL_SCORE_FILE).unlink(missing_ok=True)
            write_atomically(self.path / "config.toml", to_toml(values))
            points = truncate_step_rows(self.path, progress.step)
            self._records = MetricsWriter(self.path, options, results, points)
            if publish:
                self._records.write(progress)
            progress.measured_bytes = truncate_measurements(self.path, progress.measured_bytes)
            lines = [epoch_line(row, options.epochs) for row in progress.history]
            self.log.attach(self.path / "log.txt", lines)
            for path in damaged:
                self.log.warn(f"{path} is damaged, and was set aside as {set_aside(path).name}.")
        except OSError as error:
            raise write_error(self.path, error) from None
        self._set_status("running", "", progress)
        if options.wandb and experiment:
            self._tracker = WandbTracker(self.path, experiment, self.log.warn)
            self._tracker.send(points, progress)
        if not self._lockable:
            self.log.warn(
                f"The file system of {self.path} has no locks: start no second job there."
            )

    def restore_best(self, source: Path) -> None:
        """Copy the checkpoint at `source` to model_best.pth.tar."""
        # If the best checkpoint were the only one in the folder, a resume would start from it.
        self.wait_for_saves()
        write_atomically(self.path / BEST, source.read_bytes())

    def require_lock(self, to_write: bool = False) -> None:
        """Raise a UsageError if the run folder was moved, removed or replaced since it was locked.

        By default the check is best-effort and may be skipped. Pass `to_write=True` before writing
        to the folder, to force the check.
        """
        if self._lock is None or not (to_write or time.monotonic() > self._next_lock_check):
            return
        self._next_lock_check = time.monotonic() + LOCK_CHECK_SECONDS
        try:
            is_same_file = os.path.samestat(
                os.stat(self.path / LOCK_FILE), os.fstat(self._lock.fileno())
            )
        except OSError:
            is_same_file = not to_write  # An unreachable lock file matters only before a write.
        if not is_same_file:
            self._lost = True
            self.log.detach()
            raise UsageError(
                f"{self.path} was moved, removed or replaced while this job ran, so it writes "
                "nothing more there. To go on, pass the run's present folder as --save."
            )

    def _publish(self, saved: RunProgress) -> None:
        """Update the metrics files and status.json to match a checkpoint that was just written."""
        self._records.write(saved)
        self._set_status("running", "", saved)

    def log_step_metrics(self, row: MetricsRow) -> None:
        """Log one step's metrics to steps.jsonl and TensorBoard, and to W&B with --wandb."""
        if self._writer:
            self._records.log_step_metrics(row)
        if self._tracker:
            self._tracker.send([row])

    def save(self, checkpoint: Checkpoint, best: bool) -> None:
        """Write `checkpoint` in the background. If `best`, also write it as model_best.pth.tar."""
        if self._writer:
            self._writer.submit(checkpoint, best)
        if self._tracker:
            self._tracker.send([], checkpoint.progress)

    @property
    def is_saving(self) -> bool:
        """Whether a checkpoint is still being written."""
        return self._writer is not None and self._writer.is_busy

    def wait_for_saves(self) -> None:
        if self._writer:
            self._writer.wait()

    def end(
        self, state: str, reason: str, message: str, notes: list[str], progress: RunProgress
    ) -> None:
        """Log the run's closing `message` and `notes`, and write its final state to status.json."""
        self.require_lock(to_write=True)
        top1, balanced = progress.best_top1, balanced_top1_suffix(progress.best_row)
        best = "" if top1 is None else f" Best top-1: {top1:.2f}%{balanced}."
        self.log.notes([f"{message}{best} Run folder: {self.path}", *notes])
        self._set_status(state, reason, progress)
        with suppress(OSError):
            self.stop_file.unlink(missing_ok=True)

    def fail_with(self, error: BaseException, progress: RunProgress) -> None:
        """Record that `error` made the run fail, then wait for pending checkpoint writes."""
        reason = explain_error(error) or f"{type(error).__name__}: {error}"
        self._failed = True
        self.log.close_bar()
        if isinstance(error, RankLost):  # The dead rank may have left the cause in failure.txt.
            with suppress(OSError):
                other_ranks_error = (self.path / "failure.txt").read_text("utf-8", "replace")
                reason = f"{other_ranks_error} Rank 0 then saw: {error}"
        if self._rank == 0 or not isinstance(error, RankLost | SharedError):
            self.fail(reason, progress)
        with suppress(Exception):
            self.wait_for_saves()  # Queued checkpoints were copied before the error, so are valid.

    def fail(self, reason: str, progress: RunProgress) -> None:
        """Record why the run failed.

        Rank 0 writes `reason` to the log and status.json. Any other rank writes it to failure.txt,
        for rank 0 to read.
        """
        if self._rank == 0:
            self.log.info(f"error: {reason}", show=False)
            self._set_status("failed", reason, progress)
            return
        with suppress(OSError):  # Tell rank 0 why, if it sees the same folder.
            message = f"On rank {self._rank}: {reason}"
            (self.path / "failure.txt").write_text(message, "utf-8", "replace")

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        if self._tracker:
            self._tracker.close(self._failed)

    def _set_status(self, state: str, reason: str, progress: RunProgress) -> None:
        """Write status.json, unless a final state (anything but "running") was already written.

        Any thread may call this.
        """
        with self._status_lock:
            if not self._ended:
                self._ended = state != "running"
                self._write_status(state, reason, progress)
                job_report.record_state(state, reason)

    def _status_text(self, state: str, reason: str, progress: RunProgress) -> str:
        """Return the content of status.json."""
        status = {
            "version": STATUS_VERSION,
            "state": state,
            "reason": reason,
            "epoch": progress.epoch,
            "step": progress.step,
            "best_top1": progress.best_top1,
            "best_balanced_top1": progress.best_row.get("val_balanced_top1"),
            "folder": str(self.path.absolute()),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        }
        return json.dumps(status, indent=2) + "\n"

    def _write_status(self, state: str, reason: str, progress: RunProgress) -> None:
        """Write the run's state and progress to status.json in the run folder.

        If scripts/launch.py started this job, also write a copy to a folder that launch.py watches.
        """
        text = self._status_text(state, reason, progress)
        for folder in filter(None, (None if self._lost else self.path, control_folder())):
            try:
                write_atomically(folder / "status.json", text)
            except OSError:
                # A full disk has no room for a second file, but the old one can be overwritten.
                with suppress(OSError), (folder / "status.json").open("r+") as file:
                    file.write(text)
                    file.truncate()


def write_error(path: Path, error: OSError) -> UsageError:
    """Return the UsageError that explains why a file of the run could not be written."""
    return UsageError(
        f"Cannot write to {error.filename or path}: {error.strerror}. Free some space, fix its "
        "permissions, or choose another place (--save, --log-dir, --checkpoint-format)."
    )
