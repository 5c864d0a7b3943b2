"""Tests of scripts/setup.sh and the Horovod installer."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hvdarts.scripts import install_horovod
from tests.support import ROOT, error_message_of, run


def test_a_source_with_the_wrong_hash_is_refused():
    Path("h.tar.gz").write_bytes(b"something else")
    with pytest.raises(install_horovod.InstallError, match="SHA-256"):
        install_horovod.unpack(Path("h.tar.gz"), Path())


def test_horovods_cache_key_changes_with_every_build_setting():
    base = install_horovod.HorovodBuild("2.14.1", "13.0", "cpython-311", "x86_64", False, False, "")
    changes = {
        "torch": "2.9.1",
        "cuda": None,
        "python": "cpython-312",
        "nccl": True,
        "mpi": True,
        "gpu_archs": "90",
    }
    assert (
        len({base.key, *(replace(base, **{key: value}).key for key, value in changes.items())}) == 7
    )


def test_the_installer_refuses_a_gpu_architecture_that_is_not_a_number(capsys):
    assert "80,90" in error_message_of(capsys, install_horovod.main, "--gpu-archs", "hopper")


GPU_BUILD = install_horovod.HorovodBuild(
    "2.14.1", "13.0", "cpython-311", "x86_64", True, False, "80,90"
)


def test_only_a_gpu_build_is_edited_to_open_the_drivers_own_library():
    edit = ("horovod/torch/cuda_util.cc", "libcuda.so", "libcuda.so.1")
    assert edit in GPU_BUILD.edits and edit not in replace(GPU_BUILD, nccl=False).edits


def toolkit(release, codes="sm_80 sm_90"):
    """Create a CUDA folder whose fake nvcc reports this release and these GPU architectures."""
    nvcc = Path("cuda/bin/nvcc").absolute()
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo "tools, release {release}, V1" || echo {codes}\n'
    )
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("release", "outlook"), [("13.0", ""), ("13.1", "usually works"), ("12.8", "may fail")]
)
def test_nvcc_is_compared_with_torchs_cuda(capsys, release, outlook):
    install_horovod.check_toolkit(GPU_BUILD, toolkit(release))
    warning = capsys.readouterr().err
    assert outlook in warning
    assert (f"is CUDA {release}, but torch 2.14.1 was built with CUDA 13.0" in warning) == bool(
        outlook
    )


def test_an_architecture_that_nvcc_lacks_is_refused_before_the_source_is_read(monkeypatch):
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(toolkit("13.0").parents[1]))
    build = replace(GPU_BUILD, gpu_archs="70,90")
    with pytest.raises(install_horovod.InstallError, match=r"architecture 70\..*some of 80,90"):
        install_horovod.compile_wheel(build, Path("absent.tar.gz"), Path(), Path("log"))


@pytest.mark.parametrize(
    ("archs", "gpu", "runs"),
    [
        ("80,90", 90, True),
        ("80,90", 86, True),
        ("80,90", 120, True),
        ("80,90", 75, False),
        ("86,90", 80, False),
        ("80,100", 90, False),
    ],
)
def test_the_architectures_are_compared_with_the_gpus(capsys, archs, gpu, runs):
    install_horovod.check_gpus(replace(GPU_BUILD, gpu_archs=archs), {"card": gpu})
    assert (f"add {gpu} to --gpu-archs" not in capsys.readouterr().err) == runs


@pytest.mark.parametrize("script", ["demo.sh", "test.sh"])
def test_missing_system_packages_are_named(script):
    Path("bin").mkdir()
    for program in ("bash", "dirname"):
        Path("bin", program).symlink_to(shutil.which(program))
    output = run(
        [ROOT / "scripts" / script],
        expect=2,
        env={"PATH": str(Path("bin").absolute()), "HVDARTS_VENV": "v"},
    )
    assert "apt-get install python3 python3-venv python3-dev g++ make cmake" in output


@pytest.mark.skipif(not Path(sys.prefix, "checkout").exists(), reason="needs scripts/setup.sh")
def test_a_checkouts_environment_imports_hvdarts_in_any_folder():
    program = "import hvdarts.models.errors as errors; print(errors.__file__)"
    assert run([sys.executable, "-c", program]).strip() == str(ROOT / "models" / "errors.py")
