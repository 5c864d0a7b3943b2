"""Detects when a run should save and stop: on a signal, a stop file or a time limit."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from hvdarts.utils.durations import parse_duration

# Stored as the reason in status.json, where scripts/slurm.sbatch looks for this text.
STOP_FILE_REASON = "the STOP file"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
MAX_MARGIN_SECONDS = 120
_FILE_POLL_SECONDS = 0.2  # A network file system makes each check slow.


def control_folder() -> Path | None:
    """Return the temporary folder through which scripts/launch.py communicates with the ranks.

    Returns None if that script did not start the run.
    """
    folder = os.environ.get("HVDARTS_CONTROL")
    return Path(folder) if folder else None


def slurm_seconds_left() -> float | None:
    """Return the seconds until this Slurm job's time limit, or None if no limit is known."""
    job, task = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_ARRAY_TASK_ID")
    if job.isdigit():
        if task:  # One task's job id is also the whole array's, so use the ARRAY_TASK form.
            job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}"
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["squeue", "-h", "-j", job, "-o", "%L"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
            return parse_duration(answer.split("\n")[0])
    end = os.environ.get("SLURM_JOB_END_TIME", "")  # For containers, which have no squeue.
    return int(end) - time.time() if end.isdigit() else None


def find_deadline(time_limit: str | None, started: float) -> float | None:
    """Return the `time.monotonic` time at which the run must stop, or None if it has no limit.

    That is the earlier of --time-limit and Slurm's limit, less a margin to finish a step and save.
    """
    ends = [] if time_limit is None else [started + parse_duration(time_limit)]
    left = slurm_seconds_left()
    if left is not None:
        ends.append(time.monotonic() + left)
    if not ends:
        return None
    return min(ends) - min(MAX_MARGIN_SECONDS, (min(ends) - started) / 5)


class StopRequests:
    """A context manager that catches requests to stop, so that the training loop can save first.

    There are three kinds of request: a signal (SIGTERM, SIGINT or SIGUSR1), the creation of
    `stop_file`, and the passing of `deadline`. The training loop polls for them with `reason()`.
    """

    def __init__(self, stop_file: Path | None, deadline: float | None) -> None:
        control = control_folder()
        self._files = {stop_file: STOP_FILE_REASON} if stop_file else {}
        if stop_file and control:
            self._files[control / "STOP"] = "a signal to the launcher"
        self._deadline, self._last_poll = deadline, 0.0
        self._reason: str | None = None
        self._interrupted = False

    def __enter__(self) -> "StopRequests":
        self._previous_handlers: list[Any] = [
            signal.signal(number, self._handle_signal) for number in SIGNALS
        ]
        return self

    def __exit__(self, *_: object) -> None:
        if self._reason is None:  # Otherwise a repeated signal could spoil a clean exit.
            for number, handler in zip(SIGNALS, self._previous_handlers, strict=True):
                signal.signal(number, handler)

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted and os.isatty(0):
                raise KeyboardInterrupt  # A second Ctrl-C will not wait.
            self._interrupted = True
        self._reason = self._reason or signal.Signals(number).name

    def reason(self) -> str | None:
        """Return why the run should stop, such as "the time limit", or None to continue."""
        now = time.monotonic()
        if self._reason is None and now - self._last_poll > _FILE_POLL_SECONDS:
            self._last_poll = now
            for file, description in self._files.items():
                if os.path.exists(file):
                    self._reason = description
        if self._deadline is not None and now >= self._deadline:
            self._reason = self._reason or "the time limit"
        return self._reason
