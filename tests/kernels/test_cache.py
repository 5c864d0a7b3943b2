"""Tests of the node-local Triton cache, and of the persistent cache of kernel trials."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from hvdarts.models.kernels.compiling import compile_all, subprocess_environment
from hvdarts.models.kernels.tiles import TileConfig
from hvdarts.training.fusing.cache import KernelCache, TrialRecord
from hvdarts.training.fusing.local_triton import LocalTriton
from tests.kernels.support import colour_job

RECORD = TrialRecord(
    {"kind": TileConfig(64, 32)}, {"ENTRY/kernel.cubin": b"code" * 50}, (0.01, 0.02)
)
FOLDER_NAME = f".hvdarts-kernels-{os.getuid()}"


def test_cached_kernel_is_not_compiled_again_on_another_node(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "shared")
    first = LocalTriton()
    assert compile_all([colour_job()], 90, 1) == [None] and not Path("shared").exists()
    KernelCache(Path("run")).save("key", TrialRecord({}, first.files()))
    first.remove()
    second = LocalTriton()
    second.add(KernelCache(Path("run")).load("key").files)
    assert compile_all([colour_job()], 90, 1) == [None]
    assert list(second.folder.glob("*/*.cubin")) and not list(second.folder.glob("*/*.ptx"))
    assert os.listdir("shared") == ["trial-key.zip"]


def test_cache_is_beside_the_run_and_ignored_if_others_can_write_to_it(monkeypatch):
    monkeypatch.setenv("HOME", "/proc/no-home")
    assert KernelCache(Path("runs/a")).load("key") is None and not Path("runs").exists()
    KernelCache(Path("runs/a")).save("key", RECORD)
    assert KernelCache(Path("runs/b")).load("key") == RECORD
    Path("runs", FOLDER_NAME).chmod(0o777)
    assert KernelCache(Path("runs/a")).load("key") is None
    KernelCache(Path("runs/a")).save("key", RECORD)
    assert (
        Path("runs/a", FOLDER_NAME).is_dir() and KernelCache(Path("runs/a")).load("key") == RECORD
    )


def test_damaged_cache_file_never_yields_altered_code():
    cache, path = KernelCache(Path("run")), Path(FOLDER_NAME, "trial-key.zip")
    cache.save("key", RECORD)
    intact = path.read_bytes()
    for position in range(len(intact)):
        flipped = intact[:position] + bytes([intact[position] ^ 0xFF]) + intact[position + 1 :]
        for damaged in (intact[:position], flipped):
            path.write_bytes(damaged)
            loaded = cache.load("key")
            # A file that is missing is compiled again.
            assert loaded in (None, RECORD, TrialRecord(RECORD.tiles, {}, RECORD.seconds))


def test_unwritable_cache_raises_no_error(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", "file/cache")
    KernelCache(None).save("key", RECORD)
    assert KernelCache(None).load("key") is None


def link_to_a_stub_driver(**variables):
    """Run `link_to_driver` in a subprocess against a stub libcuda.so.1, and return its output.

    As in many containers, there is no libcuda.so. `variables` are added to the environment.
    """
    Path("driver").mkdir(exist_ok=True)
    names = ["GetErrorString", "GetProcAddress_v2", "Init"]
    Path("stub.c").write_text("".join(f"int cu{name}() {{ return 0; }}\n" for name in names))
    build = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "driver/libcuda.so.1", "stub.c"]
    subprocess.run(build, check=True)
    code = """import os, sys
from hvdarts.training.fusing.local_triton import LocalTriton, UsageError
triton = LocalTriton()
from triton.backends.nvidia import driver
sys.setdlopenflags(os.RTLD_LAZY)  # The stub lacks most functions.
try:
    triton.link_to_driver()
    print("linked", *{name.rpartition(".")[2] for name in triton.files()})
except UsageError as error:
    print(error)
"""
    folder = str(Path("driver").resolve())
    env = subprocess_environment() | {"TRITON_LIBCUDA_PATH": folder, "LD_LIBRARY_PATH": folder}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env | variables, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_failed_launcher_build_reports_the_compiler_error_and_the_fix():
    Path("cc").write_text("#!/bin/sh\necho 'fatal error: Python.h: No such file' >&2; exit 1")
    Path("cc").chmod(0o755)
    (line,) = link_to_a_stub_driver(CC=str(Path("cc").resolve())).splitlines()
    assert "(fatal error: Python.h: No such file)" in line and "python3-dev" in line


@pytest.mark.slow
def test_the_oldest_triton_links_with_either_name_of_libcuda(oldest_triton):
    assert link_to_a_stub_driver() == "linked so\n"
    Path("stubs").mkdir()
    shutil.copy("driver/libcuda.so.1", "stubs/libcuda.so")
    assert link_to_a_stub_driver(TRITON_LIBCUDA_PATH=str(Path("stubs").resolve())) == "linked so\n"
