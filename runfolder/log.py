"""Writes a command's messages to the terminal and to log.txt, and draws its progress bar."""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hvdarts.models.errors import WarningText
from hvdarts.runtime import job_report
from hvdarts.utils.errors import printable
from hvdarts.utils.files import write_atomically

LINE_SECONDS = 30  # Between progress lines, where there is no bar.
_EPOCH_LINE = re.compile(r"^\S+ \S+ Epoch (\d+)/\d+ done:")


def _with_timestamps(text: str) -> str:
    return "".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in text.split("\n"))


def has_epoch_lines(path: Path) -> bool:
    """Return whether `path` is a file with epoch summaries, which `Log.attach` may remove."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return any(map(_EPOCH_LINE.match, file))


class Log:
    """Prints messages and a progress bar on rank 0, and copies the messages to a log file.

    On other ranks it does nothing.
    """

    def __init__(self, is_main: bool = True, launched: bool = False, has_file: bool = True) -> None:
        """Create a log that prints only if `is_main`.

        `launched` means that a launcher such as horovodrun started this process, and turns off the
        progress bar. With `has_file`, lines are buffered until `attach` names the log file.
        """
        self.is_main, self.has_file = is_main, has_file
        self.has_bar = is_main and not launched and sys.stderr.isatty()
        self._path: Path | None = None
        self._buffer = ""
        self._warned: set[str] = set()
        self._bar: Any = None
        self._last_progress_time = time.monotonic()

    def attach(self, path: Path, epoch_lines: list[str]) -> None:
        """Start appending to the log file at `path`, beginning with the messages logged so far.

        `epoch_lines` holds a summary line for each finished epoch. The file's epoch summaries are
        first made to match that list.
        """
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
        numbers = [int(match[1]) if match else 0 for match in map(_EPOCH_LINE.match, lines)]
        # Drop the summaries of epochs after the checkpoint, which will be trained again.
        kept = [line for line, n in zip(lines, numbers, strict=True) if n <= len(epoch_lines)]
        missing = [
            _with_timestamps(line) for n, line in enumerate(epoch_lines, 1) if n not in set(numbers)
        ]
        if len(kept) < len(lines):  # Replace the file only if needed: it may be the user's.
            write_atomically(path, "".join(line + "\n" for line in kept))
        with path.open("a", encoding="utf-8") as file:
            file.write("".join([*missing, self._buffer]))
        self._path, self._buffer = path, ""

    def detach(self) -> None:
        """Stop writing to the log file."""
        self._path = None

    def info(self, text: str, *, show: bool = True, stream: Any = None) -> None:
        """Append `text` to the log file with a time stamp, and print it if `show` is true."""
        if not self.is_main:
            return
        if isinstance(text, WarningText):
            job_report.record_warning(text.text)  # For the study that started this run, if any.
        text = printable(text)
        if show:
            # A failure to print loses nothing if the log file gets every line too.
            harmless = (OSError, UnicodeError) if self.has_file else (UnicodeError,)
            with suppress(*harmless), tqdm.external_write_mode(nolock=True):
                print(text, file=stream or sys.stdout, flush=True)
        if self._path is None:
            if self.has_file:
                self._buffer += _with_timestamps(text)
        else:
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.write(_with_timestamps(text))

    def warn(self, text: str) -> None:
        self.info(WarningText(text), stream=sys.stderr)

    def notes(self, lines: Iterable[str]) -> None:
        """Print and log each line, sending warnings to stderr and the other lines to stdout."""
        for line in lines:
            self.info(line, stream=sys.stderr if isinstance(line, WarningText) else None)

    def warn_once(self, text: str) -> None:
        """Print the warning `text`, unless a warning on the same topic was already printed.

        The topic is the part of the text before the first colon.
        """
        topic = text.partition(":")[0]
        if topic not in self._warned:
            self._warned.add(topic)
            self.warn(text)

    def bar(self, title: str, done: int, total: int, details: str = "") -> None:
        """Draw or update the progress bar, if the output is a terminal.

        A narrow terminal cuts off the end of `details`, so put the most important values first.
        """
        if not self.has_bar:
            return
        if self._bar is None:
            self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
        meter = tqdm.format_meter(done, total, 0, bar_format="{percentage:3.0f}%|{bar:10}|")
        self._bar.set_description_str(f"{title} {meter} {details}")

    def progress(self, title: str, done: int, total: int, details: str) -> None:
        """Update the progress bar. If there is no bar, print a progress line at most every 30 s."""
        self.bar(title, done, total, details)
        if not self.has_bar and time.monotonic() - self._last_progress_time > LINE_SECONDS:
            self.info(f"{title}: {details}")
            self._last_progress_time = time.monotonic()

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
