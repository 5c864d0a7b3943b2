"""Fixtures for the kernel tests, which run in Triton's interpreter unless there is a GPU."""

import os
import subprocess
import sys

import pytest

OLDEST_TRITON = "3.5.1"  # It comes with torch 2.9.1.


@pytest.fixture(autouse=True)
def fast_interpreter(monkeypatch):
    """Stop Triton's interpreter from patching its language again at each call of a helper function.

    That patching would take most of the tests' time.
    """
    pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")
    from triton.runtime.interpreter import InterpretedFunction

    slow = InterpretedFunction.__call__

    def call(function, *arguments, **keywords):
        if function.fn.__module__.startswith("triton"):
            return slow(function, *arguments, **keywords)
        return function.rewrite()(*arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def reset_kernel_state(fast_interpreter, monkeypatch):
    """Keep Triton's cache folder and the tuned tiles from leaking between tests."""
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
    """Make subprocesses import the oldest supported Triton, and return its version."""
    monkeypatch.setenv("PYTHONPATH", str(oldest_triton_folder), prepend=os.pathsep)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return OLDEST_TRITON
