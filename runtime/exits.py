"""Runs a command, and turns its result or exception into an exit code and an error message.

An error that the user can fix is printed without a traceback.
"""

import io
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hvdarts.exchange.launcher import is_under_launcher, launched_rank, strip_local_rank_flag
from hvdarts.models.errors import ModelError
from hvdarts.runtime import job_report, restarts
from hvdarts.runtime.stopping import control_folder
from hvdarts.utils.errors import RankLost, UsageError, first_line, printable
from hvdarts.utils.options import OptionParser

FAILED, REFUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
USER_ERRORS = (UsageError, ModelError)
SHARED_MEMORY_ADVICE = (
    "Give Docker --ipc=host or a larger --shm-size, give a Kubernetes pod an emptyDir with "
    "medium: Memory at /dev/shm, or lower --num-workers."
)
# A launcher kills all ranks when one exits, so the others give rank 0 this long to print an error.
HEAD_START_SECONDS = 2


_files_changed = threading.Event()


class SharedError(UsageError):
    """A user-fixable error that all ranks raise together. Only rank 0 needs to print it."""


# Errors of libraries that can be recognised only by their text: a pattern, the cause and the fix.
_OUT_OF_MEMORY = "out of memory|allocate memory|^MemoryError"
_LIBRARY_ERRORS = (
    ("shared memory|bus error", "Out of shared memory", SHARED_MEMORY_ADVICE),
    (_OUT_OF_MEMORY, "Out of memory", "Use a smaller network, image size or batch."),
    (
        "dataloader worker.*(killed|exited unexpectedly)",
        "A loader worker was killed, most often for lack of memory",
        "Lower --num-workers.",
    ),
)


def mark_files_changed() -> None:
    """Record that the running command has begun to change files, which affects its exit code.

    Before this call, bad input exits with code 2, which promises the user that no file was changed.
    After it, bad input exits with code 1.
    """
    _files_changed.set()


def parse_flags(parser: OptionParser, argv: list[str] | None) -> dict[str, Any]:
    """Parse the command line, and return {option name: value} for the flags that it sets.

    A bad flag raises a SharedError, a kind of error that only rank 0 prints.
    """
    try:
        return parser.parse_options(strip_local_rank_flag(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        raise SharedError(str(error)) from None


def _matches(error: BaseException, pattern: str) -> bool:
    """Return whether the error's type name or text matches the regular expression `pattern`."""
    return bool(re.search(pattern, f"{type(error).__name__} {error}", re.IGNORECASE))


def is_out_of_memory(error: BaseException) -> bool:
    return _matches(error, _OUT_OF_MEMORY)


def explain_error(error: BaseException) -> str | None:
    """Return the message to show for `error`, or None if it is a bug that needs a traceback."""
    if isinstance(error, USER_ERRORS):
        return str(error)
    if isinstance(error, RankLost):
        return (
            f"A collective failed: {' '.join(str(error).split())} Another rank has failed or died "
            "(its own message, or the system log, says why), or the network has."
        )
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    for pattern, cause, fix in _LIBRARY_ERRORS:
        if _matches(error, pattern):
            # Training attaches more specific advice to out-of-memory errors, with `add_note`.
            return f"{cause} ({first_line(error)}). {getattr(error, '__notes__', [fix])[-1]}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'Reading or writing failed'}: {error.strerror}. Fix that first."
    return None


def run_command(body: Callable[[], int | None]) -> int:
    """Call `body`, a command's main function, print any error, and return the exit code.

    If an error occurs under a launcher such as horovodrun, this calls `os._exit` instead of
    returning. A normal exit could hang while it waits for a rank that has died.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A batch job's locale may be ASCII.
    _files_changed.clear()
    restarts.begin_attempt()
    try:
        try:
            return body() or restarts.clean_exit_code()
        finally:
            # Lost output is an error only for a command that has no log file or other result.
            if sys.stdout and not _files_changed.is_set():
                sys.stdout.flush()
            _drop_unwritable_output()
    except BrokenPipeError:  # As after `| head`.
        code = PIPE_CLOSED
    except (Exception, KeyboardInterrupt) as error:
        code = _report_error(error)
    _drop_unwritable_output()
    if code == REFUSED:
        control = control_folder()
        if control:
            with suppress(OSError):  # horovodrun turns every exit code into 1.
                (control / "refused").touch()
        restarts.cancel_restarts()
    if is_under_launcher():
        # A normal exit waits for Horovod's shutdown, which a lost rank would never join.
        os._exit(code)
    return code


def _drop_unwritable_output() -> None:
    """Flush stdout and stderr. If a flush fails, redirect that stream to /dev/null.

    Without the redirection, Python's own flush at exit would fail too and print a traceback.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report_error(error: BaseException) -> int:
    """Print an error's message or traceback, and return the exit code for that error.

    If `hvdarts study` started this process, the error is also written to a file for that command.
    """
    message, shared = explain_error(error), isinstance(error, SharedError)
    text = "".join(traceback.format_exception(error)) if message is None else f"error: {message}\n"
    if shared and not restarts.should_print_shared_error():
        time.sleep(HEAD_START_SECONDS)
    else:
        job_report.record_error(
            message or f"{type(error).__name__}: {first_line(error)}",
            rank=0 if shared else launched_rank(),
            is_rank_lost=isinstance(error, RankLost),
        )
        with suppress(OSError):
            print(printable(text), end="", file=sys.stderr)
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    refused = shared or (not is_under_launcher() and isinstance(error, USER_ERRORS))
    return REFUSED if refused and not _files_changed.is_set() else FAILED
