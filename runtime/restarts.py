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
    """Return whether torchrun's agent started this process directly.

    The agent makes each rank a session leader. A rank's child processes only inherit its variables.
    """
    return is_under_torchrun() and os.getsid(0) == os.getpid()


def should_print_shared_error() -> bool:
    """Return whether this rank should print an error that all ranks share.

    That is rank 0. Under torchrun it is each node's first rank, since each agent has a separate
    terminal or log, unless srun merges them.
    """
    if is_under_torchrun() and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return os.environ.get("LOCAL_RANK") == "0"
    return not launched_rank()


def begin_attempt() -> None:
    """Reset the state that an earlier torchrun attempt left, and tie this rank's life to the
    agent's.

    Call this before the ranks connect.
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
    """Under torchrun, record that the run has stopped and saved, and whether signals caused that.

    Every rank calls this, since each node may have a separate scripts/launch.py. `reasons` holds
    each rank's reason to stop, or None.
    """
    if not is_under_torchrun():
        return
    control = control_folder()
    if control:
        with suppress(OSError):
            (control / "stopped").touch()
    if set(reasons) <= {None, *(number.name for number in SIGNALS)}:
        _signalled.set()


def clean_exit_code() -> int:
    """Return the exit code for a command that ended without error: 75 or 0.

    It is 75 if a signal stopped a run under torchrun. Such a signal means that a node is leaving or
    joining, and after exit code 0 the other agents would not restart their ranks.
    """
    return STOPPED if _signalled.is_set() else 0


def cancel_restarts() -> None:
    """Terminate torchrun's agent, so that it does not restart a job that was given bad input.

    No exit code stops the agent from retrying and then printing a traceback. It has no handler for
    SIGUSR1, so that signal ends it silently. A container's first process receives only the signals
    that it handles, so it gets SIGTERM instead.
    """
    if _parent_is_agent():
        time.sleep(_ERROR_OUTPUT_SECONDS)  # Other agents end when this one's store does.
        agent = os.getppid()
        os.kill(agent, signal.SIGTERM if agent == 1 else signal.SIGUSR1)
