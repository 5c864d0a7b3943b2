"""Helpers for the benchmarks: start hvdarts in subprocesses, read results and print tables."""

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.utils.errors import UsageError
from hvdarts.utils.machine import usable_cores

ROOT = Path(__file__).resolve().parents[1]
HAS_HOROVOD = importlib.util.find_spec("horovod") is not None
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def results_file(name: str | None, overwrite: bool) -> OutputFile | None:
    """Return the file that --json names, if any. Raise a UsageError if it must not be written."""
    if not name:
        return None
    output = OutputFile(Path(name), "benchmark", "--json", overwrite)
    output.check()
    return output


def python(*arguments: object) -> list[str]:
    """Return a command line that runs this Python interpreter with the given arguments."""
    return [sys.executable, *map(str, arguments)]


def output_of(command: list[str], env: dict[str, str] | None = None) -> str:
    """Run a command and return its standard output, or raise a UsageError if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        raise UsageError(f"A benchmark's command failed:\n{done.stderr[-3000:]}")
    return done.stdout


def on_ranks(ranks: int, *command: object) -> list[str]:
    """Return a command line that runs the Python script `command` on `ranks` Horovod ranks.

    If Horovod is not installed, the command line runs the script as a single process.
    """
    launcher = python("-m", "horovod.runner.launch", "--gloo", "--start-timeout", 300, "-np", ranks)
    return launcher + python(*command) if HAS_HOROVOD else python(*command)


def horovodrun(ranks: int, *command: object) -> str:
    """Run a Python script on `ranks` local ranks under horovodrun, and return its output."""
    if ranks > 1 and not HAS_HOROVOD:
        raise UsageError("This benchmark needs Horovod: python scripts/install_horovod.py")
    return output_of(on_ranks(ranks, *command))


def torchrun(ranks: int, *command: object) -> str:
    """Run a Python script on `ranks` local ranks under torchrun, and return its output."""
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    return output_of(python(*launcher, "--nproc-per-node", ranks, *command))


def json_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def describe_cpu() -> str:
    """Return the number of usable cores and the CPU's model, such as "2 cores of AMD EPYC"."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{usable_cores()} cores of {names[0] if names else platform.machine()}"


def print_table(title: str, rows: dict[str, dict[str, Any]]) -> None:
    """Print named rows of results as a Markdown table, with `title` above the first column."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            if abs(value) >= 1000:
                return f"{value:,.0f}"
            return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
        return "–" if value is None else str(value)

    cells = [[name, *map(cell, row.values())] for name, row in rows.items()]
    titles = [title, *next(iter(rows.values()))]
    print("\n" + tabulate(cells, titles, "pipe", disable_numparse=True), flush=True)
