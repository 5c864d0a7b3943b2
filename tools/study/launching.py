"""Starts one search or training of a study as a child process, and waits for its outcome."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hvdarts.runtime.expected_inputs import INPUTS_VARIABLE
from hvdarts.runtime.job_report import REPORT_VARIABLE, JobReport, read_job_report
from hvdarts.runtime.stopping import StopRequests
from hvdarts.scripts import launch
from hvdarts.tools.study.jobs import StudyRun
from hvdarts.utils.errors import UsageError

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class LaunchOutcome:
    """How a search.py or train.py subprocess ended: its exit code, status, warnings and error."""

    exit_code: int  # As scripts/launch.py gives it.
    report: JobReport

    @property
    def failure(self) -> str:
        """The failed subprocess's error message, or else a sentence that gives its exit code."""
        return self.report.error or (
            f"it ended with exit code {self.exit_code} and reported no error. It may have been "
            "killed, or its launcher may have failed."
        )


def parse_launcher(text: str | None) -> list[str]:
    """Split the value of --launcher, such as "horovodrun -np 8", into a list of arguments.

    Return [] for None. Raise a UsageError if the first word is not a program on the PATH.
    """
    try:
        arguments = shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"--launcher cannot be parsed: {error}. Check its quotes.") from None
    if text is not None and not (arguments and shutil.which(arguments[0])):
        raise UsageError(
            f"--launcher {text!r} does not start with a program on the PATH. Give one such as "
            '"horovodrun -np 8"; it is not run through a shell.'
        )
    return arguments


def build_command(run: StudyRun, launcher: list[str]) -> list[str]:
    """Return the command line that starts `run`, prefixed by `launcher` (such as horovodrun)."""
    script = [str(ROOT / f"{run.command}.py"), *run.arguments]
    if not launcher:
        return [sys.executable, *script]
    # A launcher reads no flags after "--". Otherwise it may take one of ours for a short form of
    # its own, as horovodrun does with --network. Python itself skips the "--".
    if launch.is_torchrun(launcher) and not {"--no-python", "--no_python"} & set(launcher):
        return [*launcher, "--", *script]  # torchrun starts Python itself.
    return [*launcher, sys.executable, "--", *script]


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free TCP port, which the system gives to no other process until the block ends."""
    # The socket never listens, so a server that sets SO_REUSEADDR, as torch's does, can use it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _run_process(
    command: list[str],
    variables: dict[str, str],
    output: IO[bytes],
    stop: StopRequests,
    on_poll: Callable[[], None],
) -> int:
    """Run `command` with `variables` added to its environment, and return its exit code.

    The command is sent SIGTERM once `stop` reports a signal or a time limit.
    """
    signalled = False
    # A requeued job's new runs have no checkpoint, and should not warn of a lost one.
    env = {name: value for name, value in os.environ.items() if name != "SLURM_RESTART_COUNT"}
    # scripts/launch.py makes the command save a checkpoint and exit if this process is killed.
    with (
        reserved_port() as port,
        subprocess.Popen(
            [sys.executable, launch.__file__, *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # The default of torchrun's --master-port. Older versions give every job port 29500.
            env={"PET_MASTER_PORT": str(port)} | env | variables,
            start_new_session=True,
            preexec_fn=launch.terminate_with_wrapper,
        ) as process,
    ):
        while process.returncode is None:
            if stop.reason() and not signalled:
                process.send_signal(signal.SIGTERM)
                signalled = True
            on_poll()
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
    return process.returncode


def launch_and_wait(
    command: list[str],
    expected_inputs: dict[str, str],
    output: IO[bytes],
    report_folder: Path,
    stop: StopRequests,
    on_poll: Callable[[], None],
) -> LaunchOutcome:
    """Run a search.py or train.py `command`; return its exit code, status, warnings and error.

    A new run refuses to start unless its inputs have the hashes in `expected_inputs`. Its stdout
    and stderr go to `output`. Its ranks pass their status back as files in `report_folder`, a new
    temporary folder that every rank can write to. That folder is deleted afterwards. While waiting,
    `on_poll` is called about twice a second.
    """
    try:
        variables = {
            REPORT_VARIABLE: str(report_folder.absolute()),
            INPUTS_VARIABLE: json.dumps(expected_inputs),
        }
        code = _run_process(command, variables, output, stop, on_poll)
        return LaunchOutcome(code, read_job_report(report_folder))
    finally:
        shutil.rmtree(report_folder, ignore_errors=True)
