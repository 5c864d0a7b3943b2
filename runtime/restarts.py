"""Cooperates with torchrun's agent, which restarts its ranks after any exit code other than 0."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from hvdarts.exchange.launcher import is_under_torchrun, launched_rank
from hvdarts.runtime.stopping import SIGNALS, control_folder
from hvdarts.utils.machine import die_with_parent

STOPPED = 75
LOCK_SECONDS = 120  # An NFS server keeps the lock of a lost machine for 90 s.
_ERROR_OUTPUT_SECONDS = 1

_signalled = threading.Event()


def may_restart() -> bool:
    """Return whether torchrun started this process and will restart it after a failure."""
    return is_under_torchrun() and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _parent_is_agent() -> bool:
    """Return whether this process's parent is torchrun's agent, the process that starts ranks."""
    # A rank's children inherit torchrun's variables too, but only the rank is a session leader.
    return is_under_torchrun() and os.getsid(0) == os.getpid()


def should_print_shared_error() -> bool:
    """Return whether this rank should print an error that all ranks have raised.

    Normally only rank 0 prints it. Under torchrun without srun, each node has its own log, so the
    first rank of each node prints it.
    """
    if is_under_torchrun() and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return os.environ.get("LOCAL_RANK") == "0"
    return not launched_rank()


def begin_attempt() -> None:
    """Prepare a rank that torchrun has just started or restarted. Call this before ranks connect.

    It deletes the stop and status files left from before a restart, and arranges for this process
    to die if torchrun does.
    """
    _signalled.clear()
    if not _parent_is_agent():
        return
    die_with_parent()  # The ranks of a killed agent would train on, and keep the folder's lock.
    control = control_folder()
    if control:
        for name in ("status.json", "stopped"):  # launch.py must not read an earlier attempt's.
            with suppress(OSError):
                (control / name).unlink()


def record_stop(reasons: Iterable[str | None]) -> None:
    """Under torchrun, record that the run has saved and stopped early, to set the exit code later.

    `reasons` holds each rank's reason to stop, such as "SIGTERM", or None. All ranks must call
    this.
    """
    if not is_under_torchrun():
        return
    control = control_folder()
    if control:
        # Every rank writes this file, since each node may have its own scripts/launch.py.
        with suppress(OSError):
            (control / "stopped").touch()
    if set(reasons) <= {None, *(number.name for number in SIGNALS)}:
        _signalled.set()


def clean_exit_code() -> int:
    """Return the exit code for a command that ended without error: normally 0.

    It is 75 if a signal stopped a run under torchrun. torchrun signals its ranks when a node leaves
    or joins. Training should then continue, and torchrun restarts ranks only after a non-zero code.
    """
    return STOPPED if _signalled.is_set() else 0


def cancel_restarts() -> None:
    """Terminate the parent torchrun process, so that it does not retry a job with bad input.

    torchrun retries after every non-zero exit code, so an exit code cannot prevent this.
    """
    if _parent_is_agent():
        time.sleep(_ERROR_OUTPUT_SECONDS)  # Other agents end when this one's store does.
        agent = os.getppid()
        # The agent has no handler for SIGUSR1, so that signal ends it without a traceback. A
        # container's first process receives only the signals that it handles, so it gets SIGTERM.
        os.kill(agent, signal.SIGTERM if agent == 1 else signal.SIGUSR1)
