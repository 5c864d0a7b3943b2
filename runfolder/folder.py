"""The run folder: its lock, its status and its settings."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from config.options import Options
from config.request import NOT_INHERITED
from runfolder.progress import Progress
from runtime.stopping import control_folder
from utils.errors import UsageError
from utils.files import remove_partial_files, try_lock, write_atomically
from utils.options import to_toml

STATUS_VERSION = 1


class RunFolder:
    """Rank 0's handle on it. Nothing in the folder changes before `open`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stop_file = path / "STOP"
        self.lockable = True
        self._lock: BinaryIO | None = None
        self._status_turn, self._ended = threading.Lock(), False

    def lock_if_used(self) -> None:
        """Take the lock before reading what an earlier job left."""
        if (self.path / ".lock").exists():
            self._take_lock()

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock = self._lock or (self.path / ".lock").open("ab")
        except OSError as error:
            raise unwritable(self.path, error) from None
        locked = try_lock(lock)
        if locked is False:
            raise UsageError(
                f"Another job is using {self.path}. Wait for it, stop it (touch {self.stop_file}), "
                "or choose another --save."
            )
        self.lockable = bool(locked)

    def open(self, options: Options) -> None:
        self._take_lock()
        values = {k: v for k, v in asdict(options).items() if k not in NOT_INHERITED}
        try:
            remove_partial_files(self.path)
            self.stop_file.unlink(missing_ok=True)
            (self.path / "failure.txt").unlink(missing_ok=True)
            write_atomically(self.path / "config.toml", to_toml(values))
        except OSError as error:
            raise unwritable(self.path, error) from None

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def set_status(self, state: str, reason: str, progress: Progress) -> None:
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
            "folder": str(self.path.absolute()),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        }
        text = json.dumps(status, indent=2) + "\n"
        for folder in filter(None, (self.path, control_folder())):
            try:
                write_atomically(folder / "status.json", text)
            except OSError:
                # A full disk has no room for a second file, but the old one's block will do.
                with suppress(OSError), (folder / "status.json").open("r+") as file:
                    file.write(text)
                    file.truncate()

    def leave_word(self, rank: int, reason: str) -> None:
        """Another rank's last act: tell rank 0 why, if it sees the same folder."""
        with suppress(OSError):
            (self.path / "failure.txt").write_text(f"On rank {rank}: {reason}", errors="replace")

    def last_word(self) -> str | None:
        with suppress(OSError):
            return (self.path / "failure.txt").read_text(errors="replace")
        return None


def unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to {error.filename or path}: {error.strerror}. Free some space, fix its "
        "permissions, or choose another place (--save, --log-dir, --checkpoint-format)."
    )
