"""How a command ends: one message and an exit code, with no traceback for the user's errors."""

import io
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from exchange.launcher import launched_rank, under_launcher
from runtime.stopping import control_folder
from utils.errors import UsageError, first_line, printable
from utils.options import Parser

FAILED, REFUSED, INTERRUPTED = 1, 2, 130
MORE_SHARED_MEMORY = (
    "Give Docker --ipc=host or a larger --shm-size, give a Kubernetes pod an emptyDir with "
    "medium: Memory at /dev/shm, or lower --num-workers."
)
HEAD_START_SECONDS = 2  # The first rank to exit has the launcher end the others.


class SharedError(UsageError):
    """Every rank has this error, so only rank 0 prints it."""


def user_errors() -> tuple[type[Exception], ...]:
    """Looked up late: importing `models` imports torch, and --help must not."""
    models = sys.modules.get("models.errors")
    return (UsageError, models.ModelError) if models else (UsageError,)


def parse_flags(parser: Parser, argv: list[str] | None) -> dict[str, Any]:
    try:
        return parser.given(sys.argv[1:] if argv is None else argv)
    except UsageError as error:
        raise SharedError(str(error)) from None


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


def explain(error: BaseException) -> str | None:
    """The message for an error that is no bug of ours."""
    world = sys.modules.get("exchange.world")
    if isinstance(error, user_errors()):
        return str(error)
    if world and isinstance(error, world.RankLost):
        return (
            f"A collective failed: {' '.join(str(error).split())} Another rank has failed or died "
            "(its own message, or the system log, says why), or the network has."
        )
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    text = str(error).lower()
    if "shared memory" in text or "bus error" in text:
        return f"Out of shared memory ({first_line(error)}). {MORE_SHARED_MEMORY}"
    if is_out_of_memory(error):
        advice = getattr(error, "__notes__", ["Use a smaller network, image size or batch."])
        return f"Out of memory ({first_line(error)}). {advice[-1]}"
    if "dataloader worker" in text and ("killed" in text or "exited unexpectedly" in text):
        return "A loader worker was killed, most often for lack of memory. Lower --num-workers."
    return None


def run_command(body: Callable[[], int | None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A batch job's locale may be ASCII.
    try:
        return body() or 0
    except (Exception, KeyboardInterrupt) as error:
        code = _report(error)
    if code == REFUSED and (control := control_folder()):
        with suppress(OSError):  # horovodrun turns every exit code into 1.
            (control / "refused").touch()
    if under_launcher():
        # A normal exit waits for Horovod's shutdown, which a lost rank would never join.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return code


def _report(error: BaseException) -> int:
    message, shared = explain(error), isinstance(error, SharedError)
    if message is None:
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    elif shared and launched_rank():
        time.sleep(HEAD_START_SECONDS)
    else:
        print(f"error: {printable(message)}", file=sys.stderr)
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return (
        REFUSED if shared or (not under_launcher() and isinstance(error, user_errors())) else FAILED
    )
