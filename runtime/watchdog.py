"""A watchdog that ends a rank if it stops making progress, as in a deadlocked collective.

Gloo would not end such a deadlock by itself.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from hvdarts.config.options import MachineOptions
from hvdarts.exchange.launcher import is_under_launcher, launched_rank
from hvdarts.runtime import exits, job_report
from hvdarts.utils.options import OptionParser

_BACKSTOP_SECONDS = 10
_NETWORK_ADVICE = (
    " If the ranks cannot reach each other, name their network with NCCL_SOCKET_IFNAME and "
    "horovodrun --network-interfaces (under torchrun, GLOO_SOCKET_IFNAME); as tests, try "
    "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1."
)


class Watchdog:
    """A background thread that ends the process if it hangs.

    The program calls `expect` before each activity, such as a training step. If the next call does
    not come in time, the thread prints the stack traces, calls `on_stall` and exits the process.
    """

    def __init__(self, timeout: float, start_timeout: float) -> None:
        self.on_stall: Callable[[str], None] = lambda reason: None
        self.started = time.monotonic()
        self.set_limits(timeout, start_timeout)
        self._closed = threading.Event()

    def set_limits(self, timeout: float, start_timeout: float) -> None:
        self.limits = (timeout, max(timeout, start_timeout))
        self.expect("start-up", slow=True)

    def expect(self, activity: str, slow: bool = False) -> None:
        """Restart the watchdog's timer, and name the `activity` about to begin, such as "step 9".

        The process is ended unless this is called again within --timeout seconds, or within
        --start-timeout seconds if `slow` is true.
        """
        self._waiting = (time.monotonic() + self.limits[slow], activity, slow)

    def __enter__(self) -> "Watchdog":
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self._closed.wait(0.25):
            deadline, activity, slow = self._waiting
            remaining = deadline - time.monotonic()
            # This timer needs no interpreter lock, so it fires even if this thread cannot run.
            faulthandler.dump_traceback_later(
                max(remaining, 0) + _BACKSTOP_SECONDS, exit=True, file=2
            )
            if remaining < 0:
                self._fail(activity, slow)

    def _fail(self, activity: str, slow: bool) -> None:
        flag = "--start-timeout" if slow else "--timeout"
        reason = (
            f"No progress for {self.limits[slow]:g} s during {activity}: a rank is stuck or gone. "
            f"If it was only slow, raise {flag}."
        )
        if slow and is_under_launcher():
            reason += _NETWORK_ADVICE
        try:
            print(f"error: {reason} This rank was at:", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(file=2)
            # A stall often follows from another rank's failure, which a study should show instead.
            job_report.record_error(reason, launched_rank(), is_rank_lost=True)
            self.on_stall(reason)
        finally:
            os._exit(exits.FAILED)


def run_watched(
    command: Callable[[dict[str, Any], Watchdog], None],
    parser: OptionParser,
    argv: list[str] | None,
) -> int:
    """Parse the command line, run `command`, and return the exit code.

    `command` receives the parsed flags, and a watchdog that ends the process if it hangs.
    """

    def body() -> None:
        flags = exits.parse_flags(parser, argv)
        limits = MachineOptions(**{k: v for k, v in flags.items() if k.endswith("timeout")})
        with Watchdog(limits.timeout, limits.start_timeout) as watchdog:
            command(flags, watchdog)

    return exits.run_command(body)
