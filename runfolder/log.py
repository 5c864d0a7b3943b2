"""What the user reads: whole lines on the terminal and in log.txt, and a bar where one fits."""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hvdarts.models.errors import Caution
from hvdarts.runtime import job_report
from hvdarts.utils.errors import printable
from hvdarts.utils.files import write_atomically

LINE_SECONDS = 30
_EPOCH_LINE = re.compile(r"^\S+ \S+ Epoch (\d+)/\d+ done:")


def _stamped(text: str) -> str:
    return "".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in text.split("\n"))


class Log:
    """Silent on all ranks but the first. If it is kept, lost output on the terminal is no error."""

    def __init__(self, speaks: bool = True, launched: bool = False, kept: bool = True) -> None:
        """`kept`: hold the lines until there is a file to `attach`."""
        self.speaks, self.kept = speaks, kept
        self.has_bar = speaks and not launched and sys.stderr.isatty()
        self._path: Path | None = None
        self._unwritten = ""
        self._warned: set[str] = set()
        self._bar: Any = None
        self._line_at = time.monotonic()

    def attach(self, path: Path, epoch_lines: list[str]) -> None:
        """Start writing to `path`, and make its epoch summaries those of the checkpoint."""
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
        numbers = [int(found[1]) if (found := _EPOCH_LINE.match(line)) else 0 for line in lines]
        kept = [line for line, n in zip(lines, numbers, strict=True) if n <= len(epoch_lines)]
        missing = [_stamped(line) for n, line in enumerate(epoch_lines, 1) if n not in set(numbers)]
        if len(kept) < len(lines):  # Otherwise it stays the very file, which may be the user's.
            write_atomically(path, "".join(line + "\n" for line in kept))
        with path.open("a", encoding="utf-8") as file:
            file.write("".join([*missing, self._unwritten]))
        self._path, self._unwritten = path, ""

    def detach(self) -> None:
        self._path = None

    def say(self, text: str, *, show: bool = True, stream: Any = None) -> None:
        if not self.speaks:
            return
        if isinstance(text, Caution):
            job_report.record_warning(text.words)
        text = printable(text)
        if show:
            harmless = (OSError, UnicodeError) if self.kept else (UnicodeError,)
            with suppress(*harmless), tqdm.external_write_mode(nolock=True):
                print(text, file=stream or sys.stdout, flush=True)
        if self._path is None:
            self._unwritten += _stamped(text) * self.kept
        else:
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.write(_stamped(text))

    def warn(self, text: str) -> None:
        self.say(Caution(text), stream=sys.stderr)

    def notes(self, lines: Iterable[str]) -> None:
        """What readers of users' files have to say; those that are cautions go to stderr."""
        for line in lines:
            self.say(line, stream=sys.stderr if isinstance(line, Caution) else None)

    def warn_once(self, text: str) -> None:
        """Warnings count as the same if they agree up to the first colon."""
        if (topic := text.partition(":")[0]) not in self._warned:
            self._warned.add(topic)
            self.warn(text)

    def bar(self, title: str, done: int, total: int, figures: str = "") -> None:
        """A narrow terminal cuts off the last figures."""
        if not self.has_bar:
            return
        if self._bar is None:
            self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
        meter = tqdm.format_meter(done, total, 0, bar_format="{percentage:3.0f}%|{bar:10}|")
        self._bar.set_description_str(f"{title} {meter} {figures}")

    def progress(self, title: str, done: int, total: int, figures: str) -> None:
        """A bar on a terminal; elsewhere, a line now and then."""
        self.bar(title, done, total, figures)
        if not self.has_bar and time.monotonic() - self._line_at > LINE_SECONDS:
            self.say(f"{title}: {figures}")
            self._line_at = time.monotonic()

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
