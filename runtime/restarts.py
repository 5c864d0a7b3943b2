"""Living with torchrun's agent, which starts its ranks again after any exit code but 0."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from hvdarts.exchange.launcher import launched_rank, under_torchrun
from hvdarts.runtime.stopping import SIGNALS, control_folder
from hvdarts.utils.machine import die_with_parent

STOPPED = 75
LOCK_SECONDS = 120  # An NFS server keeps the lock of a lost machine for 90 s.
_LAST_WORD_SECONDS = 1

_signalled = threading.Event()


def may_restart() -> bool:
    return under_torchrun() and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _parent_is_agent() -> bool:
    """The agent gives each rank a session. What a rank starts only inherits the variables."""
    return under_torchrun() and os.getsid(0) == os.getpid()


def speaks_for_job() -> bool:
    """Each agent has a terminal or a log of its own, unless srun joins them."""
    if under_torchrun() and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return os.environ.get("LOCAL_RANK") == "0"
    return not launched_rank()


def begin_attempt() -> None:
    """Before the ranks meet."""
    _signalled.clear()
    if not _parent_is_agent():
        return
    die_with_parent()  # The ranks of a killed agent would train on, and keep the folder's lock.
    if control := control_folder():
        for name in ("status.json", "stopped"):  # The wrapper must not go by an earlier attempt.
            with suppress(OSError):
                (control / name).unlink()


def note_stop(reasons: Iterable[str | None]) -> None:
    """On every rank, once a run that stops is saved. Each node may have a wrapper of its own."""
    if not under_torchrun():
        return
    if control := control_folder():
        with suppress(OSError):
            (control / "stopped").touch()
    if set(reasons) <= {None, *(number.name for number in SIGNALS)}:
        _signalled.set()


def clean_exit_code() -> int:
    """A signal takes a node away or adds one. After 0, the other agents would not go on."""
    return STOPPED if _signalled.is_set() else 0


def call_off_restarts() -> None:
    """End the agent: no exit code keeps it from retrying bad input, and then adding a traceback.

    It has no handler for SIGUSR1, and so ends in silence. A container's first process gets only
    the signals that it handles.
    """
    if _parent_is_agent():
        time.sleep(_LAST_WORD_SECONDS)  # Other agents end when this one's store does.
        agent = os.getppid()
        os.kill(agent, signal.SIGTERM if agent == 1 else signal.SIGUSR1)
