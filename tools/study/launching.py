"""Starting one run, and following it to its end."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hvdarts.runtime.stopping import StopRequests
from hvdarts.scripts import launch
from hvdarts.tools.study.jobs import Run
from hvdarts.utils.errors import UsageError

ROOT = Path(__file__).resolve().parents[2]
LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class Ending:
    code: int  # As scripts/launch.py gives it.
    output: str

    def said(self, kind: str) -> list[str]:
        """Its errors or warnings. horovodrun puts a rank in front of each line."""
        return re.findall(rf"(?:^|<stderr>:){kind}: (.*)", self.output, re.MULTILINE)


def launcher_words(text: str | None) -> list[str]:
    try:
        words = shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"--launcher cannot be split into words: {error}. Fix that.") from None
    if text is not None and not (words and shutil.which(words[0])):
        raise UsageError(
            f"--launcher {text!r} does not start with a program on the PATH. Give one such as "
            '"horovodrun -np 8"; no shell reads it.'
        )
    return words


def command_of(run: Run, launcher: list[str]) -> list[str]:
    """torchrun starts Python itself."""
    own_python = launcher and launch.is_torchrun(launcher) and "--no-python" not in launcher
    python = [] if own_python else [sys.executable]
    return [*launcher, *python, str(ROOT / f"{run.command}.py"), *run.words]


def follow(
    command: list[str], output: BinaryIO, stop: StopRequests, look: Callable[[], None]
) -> Ending:
    """`look` is called now and then. If this process is killed, the run saves and stops."""
    start, told = output.tell(), False
    # A requeued job's new runs have no checkpoint, and should not warn of a lost one.
    env = {name: value for name, value in os.environ.items() if name != "SLURM_RESTART_COUNT"}
    with subprocess.Popen(
        [sys.executable, launch.__file__, *command],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=env,
        start_new_session=True,
        preexec_fn=launch.end_with_wrapper,
    ) as process:
        while process.returncode is None:
            if stop.reason() and not told:
                process.send_signal(signal.SIGTERM)
                told = True
            look()
            with suppress(subprocess.TimeoutExpired):
                process.wait(LOOK_SECONDS)
    output.seek(start)
    return Ending(process.returncode, output.read().decode(errors="replace"))
