import os
import subprocess
import sys

import pytest

OLDEST_TRITON = "3.5.1"  # It comes with torch 2.9.1.


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It sets Triton's language up again in each call of a helper, which takes most of its time."""
    pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")
    from triton.runtime.interpreter import InterpretedFunction

    slow = InterpretedFunction.__call__

    def call(function, *arguments, **named):
        if function.fn.__module__.startswith("triton"):
            return slow(function, *arguments, **named)
        return function.rewrite()(*arguments, **named)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def no_trace_of_earlier_trials(quick_interpreter, monkeypatch):
    from triton import knobs

    from hvdarts.models.kernels.tiles import TUNED_TILES

    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    yield
    del knobs.cache.dir
    TUNED_TILES.clear()


@pytest.fixture(scope="session")
def oldest_triton_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
    subprocess.run([*install, f"triton=={OLDEST_TRITON}"], check=True)
    return folder


@pytest.fixture
def oldest_triton(oldest_triton_folder, monkeypatch):
    """Subprocesses import the oldest Triton that we support. Returns its version."""
    monkeypatch.setenv("PYTHONPATH", str(oldest_triton_folder), prepend=os.pathsep)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return OLDEST_TRITON
