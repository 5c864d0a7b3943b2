"""Runs a trial's steps in a child process, so that a crash or a hang cannot end the job.

After a CUDA fault a process can never use its GPU again, and a stuck kernel cannot be cancelled.
Killing the child clears both. The two processes exchange JSON over a pipe.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import torch

from hvdarts.models.kernels.compiling import cause_of, subprocess_environment
from hvdarts.training.fusing.trial import Trial, Work
from hvdarts.utils.machine import die_with_parent

POLL_SECONDS = 1.0  # How often the ranks ask each other whether a child has failed.
IMPORT_SECONDS = 300.0  # The least limit for the child's start: torch may load from a slow disk.
_KILL_SECONDS = 60


class Reply(NamedTuple):
    result: Any = None
    failure: str | None = None


def run_step(trial: Trial, step: str, arguments: list[Any]) -> Reply:
    try:
        return Reply(getattr(trial, step)(*arguments))
    except Exception as error:
        return Reply(failure=cause_of(error))


class InProcess:
    """Runs the steps in this process. It is for a GPU that admits no second one."""

    def __init__(self, work: Work, device: torch.device, progress: Callable[[], None]) -> None:
        self._trial, self._device = Trial(work, device, progress), device

    def start(self, step: str, *arguments: Any) -> None:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            self._reply = run_step(self._trial, step, list(arguments))

    def poll(self) -> Reply | None:
        return self._reply

    def close(self) -> None:
        del self._trial


class ChildProcess:
    """Runs the steps in a child process, which fails after `limit` seconds without progress."""

    def __init__(self, work: Work, device: torch.device, limit: float) -> None:
        self._greeting = [work.to_dict(), str(device), torch.get_num_threads()]
        self._limit, self._cleanup = limit, ExitStack()
        self._reply: Reply | None = None

    def launch(self) -> None:
        self._output = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pipe, other_end = Pipe()
        self._cleanup.callback(self._pipe.close)
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(other_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=subprocess_environment(),
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # So that one signal kills it and its compilers.
            )
        self._cleanup.callback(self._kill)
        self._allow(max(self._limit, IMPORT_SECONDS))
        self._send(self._greeting)

    def start(self, step: str, *arguments: Any) -> None:
        if self._reply is not None:
            self._allow(self._limit)
        self._reply = None
        self._send([step, arguments])

    def poll(self) -> Reply | None:
        """Wait briefly for the current step. Return None if it is still running."""
        until = time.monotonic() + POLL_SECONDS
        while self._reply is None and time.monotonic() < until:
            self._reply = self._receive()
        return self._reply

    def close(self) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)  # Its GPU memory is free once it has gone.

    def _allow(self, seconds: float) -> None:
        self._allowed, self._deadline = seconds, time.monotonic() + seconds

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # The child has ended, and `poll` will say how.
            self._pipe.send_bytes(json.dumps(message).encode())

    def _receive(self) -> Reply | None:
        """Read one message, if any comes. A message that is not a reply reports progress."""
        if self._pipe.poll(POLL_SECONDS / 4):
            try:
                message = json.loads(self._pipe.recv_bytes())
            except (EOFError, OSError):
                return Reply(failure=self._how_it_ended())
            self._allow(self._limit)
            return message and Reply(*message)
        if time.monotonic() > self._deadline:
            return Reply(
                failure=f"their trial made no progress for {self._allowed:g} s. If it was only "
                "slow, raise --timeout"
            )
        return None

    def _how_it_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)
        code = self._process.returncode
        how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
        if code == -signal.SIGKILL:
            how = f"{how}, perhaps for lack of host memory"
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        last_words = f'; its last output was "{textwrap.shorten(lines[-1], 200)}"' if lines else ""
        return f"their trial crashed ({how}){last_words}"


def _serve(pipe: Connection) -> None:
    """In the child: run each step that the parent asks for, and report progress meanwhile."""
    lock, last_report = threading.Lock(), 0.0

    def send(message: Reply | None) -> None:
        with lock:  # Compiler threads and autograd's thread report progress too.
            pipe.send_bytes(json.dumps(message).encode())

    def progress() -> None:
        nonlocal last_report
        if time.monotonic() > last_report + POLL_SECONDS / 4:
            last_report = time.monotonic()
            send(None)

    work, device, threads = json.loads(pipe.recv_bytes())
    torch.set_num_threads(threads)
    trial = Trial(Work.from_dict(work), torch.device(device), progress)
    while True:
        send(run_step(trial, *json.loads(pipe.recv_bytes())))


if __name__ == "__main__":
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is handled, so it leaves no dump.
    _serve(Connection(int(sys.argv[1])))
