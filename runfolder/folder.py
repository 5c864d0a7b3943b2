"""The run folder: its lock, its status, and the way to its log, records and checkpoints."""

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

from hvdarts.config.options import Resolved
from hvdarts.config.request import NOT_INHERITED
from hvdarts.exchange.world import World
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runfolder.final_score import FINAL_SCORE
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.measurements import rewind
from hvdarts.runfolder.ownership import LOCK
from hvdarts.runfolder.points import rewind_points
from hvdarts.runfolder.progress import Progress, Row, balanced_words
from hvdarts.runfolder.records import Records, Results, epoch_line
from hvdarts.runfolder.rotation import BEST, CheckpointWriter, epoch_file, set_aside
from hvdarts.runfolder.tracker import Tracker
from hvdarts.runtime.exits import SharedError, explain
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
from hvdarts.utils.options import to_toml

STATUS_VERSION = 1
LOOK_SECONDS = 0.2  # A network file system makes each look at the lock slow.


class RunFolder:
    """Rank 0 writes it, and nothing in it changes before `open`."""

    def __init__(self, path: Path, world: World) -> None:
        self.path, self._rank, self.log = path, world.rank, Log(world.leads, world.launched)
        self._writer: CheckpointWriter | None = None
        self._tracker: Tracker | None = None
        self._failed = False
        self.stop_file = path / "STOP"
        self._lockable, self._lost, self._next_look = True, False, 0.0
        self._lock: BinaryIO | None = None
        self._seemed_unused = False
        self._status_turn, self._ended = threading.Lock(), False

    def lock_if_used(self) -> None:
        """Take the lock before reading what an earlier job left."""
        self._seemed_unused = not (self.path / LOCK).exists()
        if not self._seemed_unused:
            self._take_lock()

    def require_idle(self) -> None:
        """For a dry run, which must not keep a real one from the lock."""
        try:
            if (self.path / LOCK).exists() and is_locked(self.path / LOCK):
                raise self._in_use()
        except OSError as error:
            raise unwritable(self.path, error) from None

    def require_usable(self, options: Resolved) -> None:
        """What `open` asks of the places that a run writes to. This leaves nothing behind."""
        if pattern := options.checkpoint_format:
            require_writable(epoch_file(pattern, self.path, 1), "--checkpoint-format")
        if options.log_dir:
            require_writable(Path(options.log_dir, "events"), "--log-dir")
        for name in ("config.toml", "log.txt"):
            require_writable(self.path / name, "--save")

    def _in_use(self) -> UsageError:
        return UsageError(
            f"Another job is using {self.path}. Wait for it, stop it (touch {self.stop_file}), "
            "or choose another --save."
        )

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            mode: Literal["xb", "ab"] = "xb" if self._seemed_unused else "ab"
            lock = self._lock = self._lock or (self.path / LOCK).open(mode)
        except OSError as error:
            if self._seemed_unused and os.path.exists(self.path / LOCK):  # What we read is stale.
                self.require_idle()
                raise UsageError(
                    f"Another job has used {self.path} while this one started. To resume its run, "
                    "give the same command again; for a new one, choose another --save."
                ) from None
            raise unwritable(self.path, error) from None
        locked, deadline = try_lock(lock), time.monotonic() + LOCK_SECONDS
        while locked is False and may_restart() and time.monotonic() < deadline:
            self.log.warn_once(
                f"{self.path} is locked, perhaps by the rank 0 from before a restart. Waiting up "
                f"to {LOCK_SECONDS} s."
            )
            time.sleep(0.5)
            locked = try_lock(lock)
        if locked is False:
            raise self._in_use()
        self._lockable = bool(locked)

    def open(
        self,
        options: Resolved,
        progress: Progress,
        damaged: list[Path],
        publish: bool,
        results: Results,
        experiment: Experiment | None = None,
    ) -> None:
        """Make the log agree with `progress`; with `publish`, the records too."""
        self.require_usable(options)
        self._take_lock()
        self._writer = CheckpointWriter(
            self.path, options, self._publish, partial(self.require_lock, True), self.log.warn_once
        )
        values = {k: v for k, v in asdict(options).items() if k not in NOT_INHERITED}
        try:
            remove_partial_files(self.path)
            self.stop_file.unlink(missing_ok=True)
            (self.path / "failure.txt").unlink(missing_ok=True)
            if progress.epoch < options.epochs:  # Another checkpoint may yet be the best.
                (self.path / FINAL_SCORE).unlink(missing_ok=True)
            write_atomically(self.path / "config.toml", to_toml(values))
            points = rewind_points(self.path, progress.step)
            self._records = Records(self.path, options, results, points)
            if publish:
                self._records.write(progress)
            progress.measured_bytes = rewind(self.path, progress.measured_bytes)
            lines = [epoch_line(row, options.epochs) for row in progress.history]
            self.log.attach(self.path / "log.txt", lines)
            for path in damaged:
                self.log.warn(f"{path} is damaged, and was set aside as {set_aside(path).name}.")
        except OSError as error:
            raise unwritable(self.path, error) from None
        self._set_status("running", "", progress)
        if options.wandb and experiment:
            self._tracker = Tracker(self.path, experiment, self.log.warn)
            self._tracker.send(points, progress)
        if not self._lockable:
            self.log.warn(
                f"The file system of {self.path} has no locks: start no second job there."
            )

    def restore_best(self, source: Path) -> None:
        self.wait_for_saves()  # Alone in the folder, it would pass for the latest.
        write_atomically(self.path / BEST, source.read_bytes())

    def require_lock(self, to_write: bool = False) -> None:
        """The path may have come to mean another folder. Storage that is away may come back."""
        if self._lock is None or not (to_write or time.monotonic() > self._next_look):
            return
        self._next_look = time.monotonic() + LOOK_SECONDS
        try:
            ours = os.path.samestat(os.stat(self.path / LOCK), os.fstat(self._lock.fileno()))
        except OSError:
            ours = not to_write
        if not ours:
            self._lost = True
            self.log.detach()
            raise UsageError(
                f"{self.path} was moved, removed or replaced while this job ran, so it writes "
                "nothing more there. To go on, pass the run's present folder as --save."
            )

    def _publish(self, saved: Progress) -> None:
        self._records.write(saved)
        self._set_status("running", "", saved)

    def add_point(self, point: Row) -> None:
        if self._writer:
            self._records.add_point(point)
        if self._tracker:
            self._tracker.send([point])

    def save(self, checkpoint: Checkpoint, best: bool) -> None:
        """In the background."""
        if self._writer:
            self._writer.submit(checkpoint, best)
        if self._tracker:
            self._tracker.send([], checkpoint.progress)

    @property
    def saving(self) -> bool:
        return self._writer is not None and self._writer.busy

    def wait_for_saves(self) -> None:
        if self._writer:
            self._writer.wait()

    def end(self, state: str, reason: str, words: str, more: list[str], progress: Progress) -> None:
        self.require_lock(to_write=True)
        top1, balanced = progress.best_top1, balanced_words(progress.best_row)
        best = "" if top1 is None else f" Best top-1: {top1:.2f}%{balanced}."
        self.log.notes([f"{words}{best} Run folder: {self.path}", *more])
        self._set_status(state, reason, progress)
        with suppress(OSError):
            self.stop_file.unlink(missing_ok=True)

    def fail_with(self, error: BaseException, progress: Progress) -> None:
        reason = explain(error) or f"{type(error).__name__}: {error}"
        self._failed = True
        self.log.close_bar()
        if isinstance(error, RankLost):
            with suppress(OSError):
                word = (self.path / "failure.txt").read_text("utf-8", "replace")
                reason = f"{word} Rank 0 then saw: {error}"
        if self._rank == 0 or not isinstance(error, RankLost | SharedError):
            self.fail(reason, progress)
        with suppress(Exception):
            self.wait_for_saves()  # What was already copied is good, and worth having.

    def fail(self, reason: str, progress: Progress) -> None:
        if self._rank == 0:
            self.log.say(f"error: {reason}", show=False)
            self._set_status("failed", reason, progress)
            return
        with suppress(OSError):  # Tell rank 0 why, if it sees the same folder.
            word = f"On rank {self._rank}: {reason}"
            (self.path / "failure.txt").write_text(word, "utf-8", "replace")

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        if self._tracker:
            self._tracker.close(self._failed)

    def _set_status(self, state: str, reason: str, progress: Progress) -> None:
        """Any thread may call this. The first state that is not "running" stays."""
        with self._status_turn:
            if not self._ended:
                self._ended = state != "running"
                self._write_status(state, reason, progress)

    def _write_status(self, state: str, reason: str, progress: Progress) -> None:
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
        text = json.dumps(status, indent=2) + "\n"
        for folder in filter(None, (None if self._lost else self.path, control_folder())):
            try:
                write_atomically(folder / "status.json", text)
            except OSError:
                # A full disk has no room for a second file, but the old one's block will do.
                with suppress(OSError), (folder / "status.json").open("r+") as file:
                    file.write(text)
                    file.truncate()


def unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to {error.filename or path}: {error.strerror}. Free some space, fix its "
        "permissions, or choose another place (--save, --log-dir, --checkpoint-format)."
    )
