"""Try this machine's GPUs before a long job: offline, and within 8 minutes.

    scripts/gpu_trial.sh out.json

The stages run one after another. One that passes its limit has its stacks dumped into its log,
beside OUT.json, and the next one begins. The exit code is 1 if any stage failed.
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
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from hvdarts.benchmarks.launching import on_ranks, python
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import require_writable, write_result
from hvdarts.utils.options import Parser, option

MOST_SECONDS = 470
LEAST_TOP1 = 50  # After one epoch of the demo, where chance is 10%.
TEST_PACKAGES = ("pytest", "hypothesis", "psutil", "tensorboard")
Found = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    cpu: bool = option(False, "Rehearse on the CPU, at small sizes.")


class StageFailed(Exception):
    pass


def _family(pid: int) -> list[int]:
    """A process and all below it. A launcher's ranks leave its process group."""
    children: list[str] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += listing.read_text().split()
    return [pid, *(member for child in children for member in _family(int(child)))]


def run_until(deadline: float, log: Path, command: list[str]) -> str:
    """Returns the log so far."""
    env = os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, cwd=ROOT
        )
    try:
        if code := process.wait(max(deadline - time.monotonic(), 0)):
            raise StageFailed(f"a command ended with {code}")
    except subprocess.TimeoutExpired:
        raise StageFailed("it passed its limit; the log has the stacks") from None
    finally:
        members = _family(process.pid) if process.poll() is None else []
        for number in (signal.SIGABRT, signal.SIGKILL):  # Python dumps its stacks on the first.
            for pid in reversed(members):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                    time.sleep(0.02)  # So that the launcher passes each dump on, whole.
        process.wait()
    return log.read_text(errors="replace")


@dataclass(frozen=True)
class Trial:
    gpus: int
    work: Path

    def _on_all(self, *command: object) -> list[str]:
        return on_ranks(self.gpus or 2, *command, *["--no-cuda"] * (not self.gpus))

    def self_test(self, run: Callable[[list[str]], str]) -> Found:
        output = run(
            self._on_all(ROOT / "cli.py", "check", "--save", self.work, "--kernels", "torch")
        )
        return {"output": output.splitlines()}

    def tests(self, run: Callable[[list[str]], str]) -> Found:
        if missing := [name for name in TEST_PACKAGES if not importlib.util.find_spec(name)]:
            return {"ok": None, "skipped": f"it needs: pip install {' '.join(missing)}"}
        chosen = ["-m", "gpu and not slow"] if self.gpus else ["-k", "graph or self_test"]
        files = [*sorted(ROOT.glob("tests/**/test_cuda*.py")), ROOT / "tests/kernels"]
        output = run(python("-m", "pytest", "-v", "-p", "no:cacheprovider", *chosen, *files))
        return {"output": output.splitlines()[-1:]}

    def learn_and_resume(self, run: Callable[[list[str]], str]) -> Found:
        flags = (
            "--recipe",
            "demo",
            "--epochs",
            1,
            "--kernels",
            "torch",
            "--save",
            self.work / "run",
        )
        run(self._on_all(ROOT / "train.py", *flags, "--max-steps", 20))
        output = run(self._on_all(ROOT / "train.py", *flags))
        top1 = json.loads((self.work / "run" / "status.json").read_text())["best_top1"]
        if "Resuming from" not in output or top1 < LEAST_TOP1:
            raise StageFailed(f"the run did not resume, or reached only {top1:.1f}%")
        if "without CUDA graphs" in output:
            raise StageFailed("the run fell back from CUDA graphs")
        return {"top1": top1}

    def benchmark(self, part: str, run: Callable[[list[str]], str]) -> Found:
        results = self.work / f"{part}.json"
        flags = ["--only", part, "--brief", "--json", results]
        small = ["--no-cuda", "--batch-size", 2] * (not self.gpus)
        run(python(ROOT / "benchmarks" / "run.py", *flags, *small))
        return {"results": json.loads(results.read_text())}


def count_gpus() -> int:
    """In a process of its own, so that this one holds no GPU and cannot hang on one."""
    ask = python("-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())")
    with suppress(subprocess.SubprocessError, ValueError):
        if gpus := int(subprocess.run(ask, capture_output=True, timeout=60).stdout):
            return gpus
    raise UsageError("torch can use no GPU here; hvdarts check says more. To rehearse, pass --cpu.")


def main() -> int:
    deadline = time.monotonic()
    flags = parse_flags(Parser(Settings, "gpu_trial.sh", __doc__, words="OUT.json"), None)
    if len(words := flags.pop("words")) != 1:
        raise UsageError("Name the file for the results: scripts/gpu_trial.sh OUT.json")
    out = Path(words[0]).absolute()
    require_writable(out, "OUT.json")
    gpus = 0 if Settings(**flags).cpu else count_gpus()
    stages: list[Found] = []
    write_result(out, json.dumps({"gpus": gpus, "stages": stages}))
    with tempfile.TemporaryDirectory() as work:
        trial = Trial(gpus, Path(work))
        os.environ.setdefault("TRITON_CACHE_DIR", f"{work}/kernels")  # The stages share it.
        # Each stage has its share of the time, and what the stages before it have left.
        for name, share, stage in (
            ("self-test", 0.09, trial.self_test),
            ("step", 0.33, partial(trial.benchmark, "step")),  # It checks the fused kernels too.
            ("learn-and-resume", 0.12, trial.learn_and_resume),
            ("tests", 0.24, trial.tests),
            ("jpegs-to-weights", 0.22, partial(trial.benchmark, "end_to_end")),
        ):
            log, started = out.with_name(f"{out.stem}.{name}.log"), time.monotonic()
            log.write_text("")
            deadline += share * MOST_SECONDS
            try:
                found = {"ok": True} | stage(partial(run_until, deadline, log))
            except StageFailed as error:
                found = {"ok": False, "error": str(error)}
            seconds = round(time.monotonic() - started, 1)
            stages.append({"name": name, **found, "seconds": seconds, "log": log.name})
            write_result(out, json.dumps({"gpus": gpus, "stages": stages}, indent=2) + "\n")
            verdict = found.get("error") or found.get("skipped") or "ok"
            print(f"{name}: {verdict} ({seconds:g} s; see {log})", flush=True)
    return int(any(stage["ok"] is False for stage in stages))


if __name__ == "__main__":
    sys.exit(run_command(main))
