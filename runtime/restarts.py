"""Handles torchrun's automatic restarts, which happen when a rank exits with a non-zero code."""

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
    """Return whether torchrun itself is the direct parent of this process."""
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
    """Prepare a rank that torchrun has just started or restarted.

    This makes the rank die when torchrun dies, and deletes status files left from before a restart.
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
    """Under torchrun, record that training stopped early. The record later decides the exit code.

    `reasons` holds each rank's reason for stopping, such as "SIGTERM", or None if it had no reason.
    All ranks must call this.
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
    """Return the exit code for a command that ended without error.

    The code is 0, or 75 if a signal stopped training under torchrun. The non-zero code lets
    torchrun restart the ranks after a node has joined or left.
    """
    return STOPPED if _signalled.is_set() else 0


def cancel_restarts() -> None:
    """Terminate the parent torchrun process, so that it does not retry a job with bad input.

    Exiting with an error code would not be enough, since torchrun retries after any such code.
    """
    if _parent_is_agent():
        time.sleep(_ERROR_OUTPUT_SECONDS)  # Other agents end when this one's store does.
        agent = os.getppid()
        # The agent has no handler for SIGUSR1, so that signal ends it without a traceback. A
        # container's first process receives only the signals that it handles, so it gets SIGTERM.
        os.kill(agent, signal.SIGTERM if agent == 1 else signal.SIGUSR1)
