"""Compiling kernels into Triton's cache, in processes that need neither torch nor a GPU."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import hvdarts

_RESULT_PREFIX = "hvdarts compiled: "


class CompileJob(NamedTuple):
    module: str
    kernel: str
    arguments: list[Any]  # As `launching.described` gives them.
    keywords: dict[str, int]
    deadline: float | None = None  # After this time, by the wall clock, it is left out.


def _mock_argument(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(dtype=value["dtype"], data_ptr=lambda: value["address"])
    return tuple(map(_mock_argument, value)) if isinstance(value, list) else value


def set_compile_target(capability: int) -> None:
    """Have this process compile for a GPU, such as 90, that it never opens."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def compile_job(job: CompileJob) -> Any:
    kernel = getattr(importlib.import_module(job.module), job.kernel)
    return kernel.warmup(*_mock_argument(job.arguments), grid=(1,), **job.keywords)


def root_cause(error: BaseException) -> str:
    """In one line. Triton wraps it in an error for each function, each with its source."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error).strip() or repr(error)
    return text.splitlines()[0]


def _try_compile(job: CompileJob) -> str | None:
    if job.deadline is not None and time.time() > job.deadline:
        return "there was no time for it"
    try:
        compile_job(job)
    except Exception as error:
        return f"{job.kernel}: {root_cause(error)}"
    return None


def subprocess_environment() -> dict[str, str]:
    """Return the environment for a child `python -P -m` to find hvdarts and our Triton cache.

    A checkout may not be installed, so its root goes on PYTHONPATH. An installed package's folder
    must not, because its `utils/` and `models/` would shadow the user's.
    """
    from triton import knobs

    env = {**os.environ, "TRITON_CACHE_DIR": knobs.cache.dir}
    package_file = Path(hvdarts.__file__ or "")  # A namespace package has no file.
    if package_file.name == "hvdarts.py":  # In a wheel it is __init__.py.
        folders = [str(package_file.parent), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return env


def _compile_in_subprocess(
    capability: int, progress: Callable[[], None], jobs: Sequence[CompileJob]
) -> list[str | None]:
    env, outcomes = subprocess_environment(), []
    env.pop("TRITON_INTERPRET", None)
    command, pipe = [sys.executable, "-P", "-m", __name__, str(capability)], subprocess.PIPE
    process: Any = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env
    )
    with process:
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(jobs).encode())
        last_line = b"no word"
        for last_line in process.stdout:
            if last_line.startswith(_RESULT_PREFIX.encode()):
                outcomes.append(json.loads(last_line[len(_RESULT_PREFIX) :]))
                progress()
    last_output = last_line.decode(errors="replace").strip()
    exit_message = f"the compiler exited with code {process.returncode}: {last_output}"
    return outcomes + [exit_message] * (len(jobs) - len(outcomes))


def compile_all(
    jobs: Sequence[CompileJob],
    capability: int,
    processes: int,
    progress: Callable[[], None] = lambda: None,
) -> list[str | None]:
    """For each job, why it is not in the cache now, or None. Earlier jobs come first."""
    shares = [jobs[i::processes] for i in range(min(processes, len(jobs)))]
    with ThreadPoolExecutor(processes) as pool:
        outcomes = list(pool.map(partial(_compile_in_subprocess, capability, progress), shares))
    return [outcomes[i % processes][i // processes] for i in range(len(jobs))]


if __name__ == "__main__":
    job_fields = json.load(sys.stdin)
    set_compile_target(int(sys.argv[1]))
    for fields in job_fields:
        print(f"\n{_RESULT_PREFIX}{json.dumps(_try_compile(CompileJob(*fields)))}", flush=True)
