"""Compiles kernels into Triton's cache, in subprocesses that need neither torch nor a GPU."""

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
    """A JSON-serialisable description of one kernel to compile, with its arguments."""

    module: str
    kernel: str
    arguments: list[Any]  # In the form that `launching.describe_argument` returns.
    keywords: dict[str, int]
    deadline: float | None = None  # The job is skipped once `time.time()` has passed this.


def _mock_argument(value: Any) -> Any:
    """Replace each {"dtype", "address"} dict in a Triton kernel argument with a mock tensor.

    Triton's compiler needs only those two properties of a tensor.
    """
    if isinstance(value, dict):
        return SimpleNamespace(dtype=value["dtype"], data_ptr=lambda: value["address"])
    return tuple(map(_mock_argument, value)) if isinstance(value, list) else value


def set_compile_target(capability: int) -> None:
    """Make Triton compile for a compute capability, such as 90, without opening a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def compile_job(job: CompileJob) -> Any:
    """Compile the Triton kernel that `job` describes, and return it without running it."""
    kernel = getattr(importlib.import_module(job.module), job.kernel)
    return kernel.warmup(*_mock_argument(job.arguments), grid=(1,), **job.keywords)


def root_cause(error: BaseException) -> str:
    """Return the first line of the innermost error in a chain of exceptions.

    This is for Triton's compile errors, whose outer exceptions only quote the calling functions.
    """
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error).strip() or repr(error)
    return text.splitlines()[0]


def _try_compile(job: CompileJob) -> str | None:
    """Compile the Triton kernel that `job` describes.

    Return None on success, and an error message on failure.
    """
    if job.deadline is not None and time.time() > job.deadline:
        return "skipped because its deadline had passed"
    try:
        compile_job(job)
    except Exception as error:
        return f"{job.kernel}: {root_cause(error)}"
    return None


def subprocess_environment() -> dict[str, str]:
    """Return the environment variables for a subprocess that compiles Triton kernels.

    They let the subprocess import hvdarts and write to this process's Triton cache.
    """
    from triton import knobs

    env = {**os.environ, "TRITON_CACHE_DIR": knobs.cache.dir}
    package_file = Path(hvdarts.__file__ or "")  # A namespace package has no file.
    # A checkout may not be installed, so its root goes on PYTHONPATH. An installed package's folder
    # must not, because its `utils/` and `models/` would shadow the user's.
    if package_file.name == "hvdarts.py":  # In a wheel it is __init__.py.
        folders = [str(package_file.parent), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return env


def _compile_in_subprocess(
    capability: int, progress: Callable[[], None], jobs: Sequence[CompileJob]
) -> list[str | None]:
    """Compile the Triton kernels that `jobs` describe, in one subprocess.

    Return a list with an entry for each kernel: None if it compiled, or else an error message.
    """
    env, outcomes = subprocess_environment(), []
    env.pop("TRITON_INTERPRET", None)
    command, pipe = [sys.executable, "-P", "-m", __name__, str(capability)], subprocess.PIPE
    process: Any = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env
    )
    with process:
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(jobs).encode())
        last_line = b"no output"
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
    """Compile the Triton kernels that `jobs` describe, in parallel subprocesses.

    Return a list with an entry for each kernel: None if it compiled, or else an error message.
    Kernels are started in the order of `jobs`, and `progress` is called after each kernel.
    """
    shares = [jobs[i::processes] for i in range(min(processes, len(jobs)))]
    with ThreadPoolExecutor(processes) as pool:
        outcomes = list(pool.map(partial(_compile_in_subprocess, capability, progress), shares))
    return [outcomes[i % processes][i // processes] for i in range(len(jobs))]


if __name__ == "__main__":
    job_fields = json.load(sys.stdin)
    set_compile_target(int(sys.argv[1]))
    for fields in job_fields:
        print(f"\n{_RESULT_PREFIX}{json.dumps(_try_compile(CompileJob(*fields)))}", flush=True)
