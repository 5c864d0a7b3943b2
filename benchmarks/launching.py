"""Starting the product from a benchmark, and reading what it recorded."""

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

from hvdarts.utils.errors import UsageError
from hvdarts.utils.machine import usable_cores

ROOT = Path(__file__).resolve().parents[1]
HAS_HOROVOD = importlib.util.find_spec("horovod") is not None
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def output_of(command: list[str], env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        raise UsageError(f"A benchmark's command failed:\n{done.stderr[-3000:]}")
    return done.stdout


def on_ranks(ranks: int, *command: object) -> list[str]:
    """The command under horovodrun; without Horovod, as one process."""
    launcher = python("-m", "horovod.runner.launch", "--gloo", "--start-timeout", 300, "-np", ranks)
    return launcher * HAS_HOROVOD + python(*command)


def horovodrun(ranks: int, *command: object) -> str:
    if ranks > 1 and not HAS_HOROVOD:
        raise UsageError("This benchmark needs Horovod: python scripts/install_horovod.py")
    return output_of(on_ranks(ranks, *command))


def torchrun(ranks: int, *command: object) -> str:
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    return output_of(python(*launcher, "--nproc-per-node", ranks, *command))


def json_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{usable_cores()} cores of {names[0] if names else platform.machine()}"


def print_table(title: str, rows: dict[str, dict[str, Any]]) -> None:
    """As Markdown."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"
        return "–" if value is None else str(value)

    cells = [[name, *map(cell, row.values())] for name, row in rows.items()]
    titles = [title, *next(iter(rows.values()))]
    print("\n" + tabulate(cells, titles, "pipe", disable_numparse=True), flush=True)
