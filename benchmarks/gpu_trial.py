"""Test this machine's GPUs before a long job. It needs no network, and takes at most 8 minutes.

    scripts/gpu_trial.sh out.json

Five stages run in turn: a self-test, a short training, the GPU tests and two benchmarks. Their
results go to OUT.json, and each has a log beside that file. A stage that exceeds its time limit is
aborted, with stack traces in its log. The exit code is 1 if any stage failed.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from hvdarts.benchmarks.launching import on_ranks, python
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

MAX_SECONDS = 470
MIN_TOP1 = 50  # After one epoch of the demo, where chance is 10%.
TEST_PACKAGES = ("pytest", "hypothesis", "psutil", "tensorboard")
StageReport = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class GpuTrialOptions:
    cpu: bool = option(False, "Run the stages on the CPU, at small sizes, to test this script.")
    overwrite: bool = option(False, OVERWRITE_HELP)


class StageFailed(Exception):
    """Raised when a GPU check, such as the short trial training, fails or runs out of time."""


def _process_tree(pid: int) -> list[int]:
    """Return the ids of the process `pid` and of all its descendants."""
    # A process group would miss some: a launcher's ranks leave the launcher's group.
    children: list[str] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += listing.read_text().split()
    return [pid, *(member for child in children for member in _process_tree(int(child)))]


def run_until(deadline: float, log: Path, command: list[str]) -> str:
    """Run a command with its output appended to the file `log`, and return that file's text.

    Raise `StageFailed` if the command fails or is still running at `deadline`. At the deadline, the
    command and its children get SIGABRT, so that Python writes their stack traces to the log.
    """
    env = os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, cwd=ROOT
        )
    try:
        code = process.wait(max(deadline - time.monotonic(), 0))
        if code:
            raise StageFailed(f"a command exited with code {code}")
    except subprocess.TimeoutExpired:
        raise StageFailed("the stage exceeded its time limit; the log has stack traces") from None
    finally:
        processes = _process_tree(process.pid) if process.poll() is None else []
        for signal_number in (signal.SIGABRT, signal.SIGKILL):  # SIGABRT dumps Python's stacks.
            for pid in reversed(processes):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal_number)
                    time.sleep(0.02)  # Gives the launcher time to forward each whole dump.
        process.wait()
    return log.read_text(errors="replace")


@dataclass(frozen=True)
class GpuTrialStages:
    """The checks that test a machine's GPUs. Each check is a method that returns its results.

    With `gpus` set to 0, the checks run on the CPU.
    """

    gpus: int
    scratch: Path

    def _on_all_gpus(self, *command: object) -> list[str]:
        """Return a command line that runs the Python script `command` on one rank per GPU.

        Without GPUs, the script runs on two CPU ranks.
        """
        if self.gpus:
            return on_ranks(self.gpus, *command)
        return on_ranks(2, *command, "--no-cuda")

    def self_test(self, run: Callable[[list[str]], str]) -> StageReport:
        """Run `hvdarts check` on all GPUs, with the fused kernels off; return its output."""
        output = run(
            self._on_all_gpus(
                ROOT / "cli.py", "check", "--save", self.scratch, "--kernels", "torch"
            )
        )
        return {"output": output.splitlines()}

    def tests(self, run: Callable[[list[str]], str]) -> StageReport:
        """Run the project's quick GPU tests, or skip them if the test packages are missing."""
        missing = [name for name in TEST_PACKAGES if not importlib.util.find_spec(name)]
        if missing:
            return {"ok": None, "skipped": f"skipped; to run it: pip install {' '.join(missing)}"}
        selection = ["-m", "gpu and not slow"] if self.gpus else ["-k", "graph or self_test"]
        files = [*sorted(ROOT.glob("tests/**/test_cuda*.py")), ROOT / "tests/kernels"]
        output = run(python("-m", "pytest", "-v", "-p", "no:cacheprovider", *selection, *files))
        return {"output": output.splitlines()[-1:]}

    def learn_and_resume(self, run: Callable[[list[str]], str]) -> StageReport:
        """Train a small network for one epoch, with a stop and a resume; return its top-1.

        Raise StageFailed if the training does not resume, scores too low, or cannot use CUDA
        graphs.
        """
        flags: list[object] = ["--recipe", "demo", "--epochs", 1, "--kernels", "torch"]
        flags += ["--save", self.scratch / "run"]
        run(self._on_all_gpus(ROOT / "train.py", *flags, "--max-steps", 20))
        output = run(self._on_all_gpus(ROOT / "train.py", *flags))
        top1 = json.loads((self.scratch / "run" / "status.json").read_text())["best_top1"]
        if "Resuming from" not in output or top1 < MIN_TOP1:
            raise StageFailed(f"the run did not resume, or reached only {top1:.1f}%")
        if "without CUDA graphs" in output:
            raise StageFailed("the run could not use CUDA graphs")
        return {"top1": top1}

    def benchmark(self, part: str, run: Callable[[list[str]], str]) -> StageReport:
        """Run a short version of one benchmark of benchmarks/run.py, and return its results.

        `part` is the benchmark's name, such as "step".
        """
        results = self.scratch / f"{part}.json"
        flags = ["--only", part, "--brief", "--json", results]
        small = [] if self.gpus else ["--no-cuda", "--batch-size", 2]
        run(python(ROOT / "benchmarks" / "run.py", *flags, *small))
        return {"results": json.loads(results.read_text())}


def count_gpus() -> int:
    """Return the number of usable GPUs, or raise a UsageError if there is none.

    The GPUs are counted in a subprocess, so that this process holds no GPU memory and cannot hang
    on a broken GPU.
    """
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    with suppress(subprocess.SubprocessError, ValueError):
        gpus = int(subprocess.run(python("-c", code), capture_output=True, timeout=60).stdout)
        if gpus:
            return gpus
    raise UsageError("torch finds no usable GPU. Run hvdarts check for details, or pass --cpu.")


def start_log(out: Path, stage: str) -> Path:
    """Create an empty log for a stage beside `out`, numbering its name if that name is taken."""
    names = (f"{out.stem}.{stage}{f'.{number}' if number else ''}.log" for number in count())
    log = next(path for path in map(out.with_name, names) if not os.path.lexists(path))
    log.touch(exist_ok=False)
    return log


def main() -> int:
    deadline = time.monotonic()
    flags = parse_flags(
        OptionParser(GpuTrialOptions, "gpu_trial.sh", __doc__, positional="OUT.json"), None
    )
    paths = flags.pop("words")
    if len(paths) != 1:
        raise UsageError("Name the file for the results: scripts/gpu_trial.sh OUT.json")
    out, options = Path(paths[0]).absolute(), GpuTrialOptions(**flags)
    results = OutputFile(out, "benchmark", "OUT.json", options.overwrite)
    results.check()
    gpus = 0 if options.cpu else count_gpus()
    stages: list[StageReport] = []
    results.write(json.dumps({"gpus": gpus, "stages": stages}))
    with tempfile.TemporaryDirectory() as scratch:
        trial = GpuTrialStages(gpus, Path(scratch))
        os.environ.setdefault("TRITON_CACHE_DIR", f"{scratch}/kernels")  # The stages share it.
        # Each stage gets its share of the time, plus whatever the earlier stages did not use.
        for name, share, stage in (
            ("self-test", 0.09, trial.self_test),
            ("step", 0.33, partial(trial.benchmark, "step")),  # It checks the fused kernels too.
            ("learn-and-resume", 0.12, trial.learn_and_resume),
            ("tests", 0.24, trial.tests),
            ("jpegs-to-weights", 0.22, partial(trial.benchmark, "end_to_end")),
        ):
            log, started = start_log(out, name), time.monotonic()
            deadline += share * MAX_SECONDS
            try:
                report = {"ok": True} | stage(partial(run_until, deadline, log))
            except StageFailed as error:
                report = {"ok": False, "error": str(error)}
            seconds = round(time.monotonic() - started, 1)
            stages.append({"name": name, **report, "seconds": seconds, "log": log.name})
            results.write(json.dumps({"gpus": gpus, "stages": stages}, indent=2) + "\n")
            verdict = report.get("error") or report.get("skipped") or "ok"
            print(f"{name}: {verdict} ({seconds:g} s; see {log})", flush=True)
    return int(any(stage["ok"] is False for stage in stages))


if __name__ == "__main__":
    sys.exit(run_command(main))
