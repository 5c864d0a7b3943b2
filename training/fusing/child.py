"""Tunes and tests the fused kernels in a child process, so that a crash cannot end the job.

After a CUDA fault a process can never use its GPU again, and a stuck kernel cannot be cancelled.
Killing the child solves both problems. Parent and child send each other JSON over a pipe.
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

from hvdarts.models.kernels.compiling import root_cause, subprocess_environment
from hvdarts.training.fusing.trial import KernelTrial, KernelWorkload
from hvdarts.utils.machine import die_with_parent

POLL_SECONDS = 1.0  # How often the ranks ask each other whether a child has failed.
MIN_START_SECONDS = 300.0  # The child gets at least this to start: torch may load from a slow disk.
_KILL_SECONDS = 60


class TrialReply(NamedTuple):
    """A reply from the process that tests the fused kernels: a result or an error message."""

    result: Any = None
    failure: str | None = None


def run_step(trial: KernelTrial, step: str, arguments: list[Any]) -> TrialReply:
    """Call the method named `step` on `trial`, the object that tunes and tests the fused kernels.

    Returns a TrialReply with the method's result, or with the error message if it raised.
    """
    try:
        return TrialReply(getattr(trial, step)(*arguments))
    except Exception as error:
        return TrialReply(failure=root_cause(error))


class InProcessRunner:
    """Tunes, checks and times the fused kernels in this process instead of a child process.

    This is for a GPU that only one process can use at a time.
    """

    def __init__(
        self, workload: KernelWorkload, device: torch.device, progress: Callable[[], None]
    ) -> None:
        self._trial, self._device = KernelTrial(workload, device, progress), device

    def start(self, step: str, *arguments: Any) -> None:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            self._reply = run_step(self._trial, step, list(arguments))

    def poll(self) -> TrialReply | None:
        return self._reply

    def close(self) -> None:
        del self._trial


class ChildProcessRunner:
    """Tunes, checks and times the fused kernels in a child process, one request at a time.

    A request fails if the child crashes, or reports no progress for `timeout` seconds.
    """

    def __init__(self, workload: KernelWorkload, device: torch.device, timeout: float) -> None:
        self._setup_message = [workload.to_dict(), str(device), torch.get_num_threads()]
        self._timeout, self._cleanup = timeout, ExitStack()
        self._reply: TrialReply | None = None

    def launch(self) -> None:
        """Start the child process that will test the fused kernels.

        The child is sent the network's specification, the training settings and the device to use.
        """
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
        self._set_deadline(max(self._timeout, MIN_START_SECONDS))
        self._send(self._setup_message)

    def start(self, step: str, *arguments: Any) -> None:
        """Ask the child process to tune, check or time the fused kernels, without waiting for it.

        `step` names the `KernelTrial` method to call with `arguments`. Use `poll` to get the reply.
        """
        if self._reply is not None:  # The first step keeps the longer deadline of the launch.
            self._set_deadline(self._timeout)
        self._reply = None
        self._send([step, arguments])

    def poll(self) -> TrialReply | None:
        """Wait briefly for the child process's reply. Return it, or None if the child is busy."""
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
            self._process.wait(_KILL_SECONDS)  # The child's GPU memory is free once it has exited.

    def _set_deadline(self, seconds: float) -> None:
        self._allowed_seconds, self._deadline = seconds, time.monotonic() + seconds

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # The child has ended, and `poll` will say how.
            self._pipe.send_bytes(json.dumps(message).encode())

    def _receive(self) -> TrialReply | None:
        """Wait briefly for one message from the child process, and return the result that it holds.

        Returns None if nothing came, or only a heartbeat. Returns a TrialReply with an error
        message if the child has exited, or has sent nothing within the timeout.
        """
        if self._pipe.poll(POLL_SECONDS / 4):
            try:
                message = json.loads(self._pipe.recv_bytes())
            except (EOFError, OSError):
                return TrialReply(failure=self._describe_exit())
            self._set_deadline(self._timeout)
            return message and TrialReply(*message)
        if time.monotonic() > self._deadline:
            return TrialReply(
                failure=f"the trial made no progress for {self._allowed_seconds:g} s. If it was "
                "only slow, raise --timeout"
            )
        return None

    def _describe_exit(self) -> str:
        """Return why the child process died: its signal or exit code, and its last output."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)
        code = self._process.returncode
        cause = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
        if code == -signal.SIGKILL:
            cause = f"{cause}, perhaps for lack of host memory"
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        last_output = f'; its last output was "{textwrap.shorten(lines[-1], 200)}"' if lines else ""
        return f"the trial crashed ({cause}){last_output}"


def _serve(pipe: Connection) -> None:
    """Run the child process: tune, check or time the fused kernels whenever the parent asks.

    Each request on `pipe` names a `KernelTrial` method. The child sends heartbeats while the method
    runs, and then sends its result.
    """
    lock, last_report = threading.Lock(), 0.0

    def send(message: TrialReply | None) -> None:
        with lock:  # Compiler threads and autograd's thread report progress too.
            pipe.send_bytes(json.dumps(message).encode())

    def progress() -> None:
        nonlocal last_report
        if time.monotonic() > last_report + POLL_SECONDS / 4:
            last_report = time.monotonic()
            send(None)

    workload, device, threads = json.loads(pipe.recv_bytes())
    torch.set_num_threads(threads)
    trial = KernelTrial(KernelWorkload.from_dict(workload), torch.device(device), progress)
    while True:
        send(run_step(trial, *json.loads(pipe.recv_bytes())))


if __name__ == "__main__":
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is handled, so it leaves no dump.
    _serve(Connection(int(sys.argv[1])))
