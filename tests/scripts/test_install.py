"""Set-up and packaging."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from hvdarts.scripts import install_horovod
from tests.support import FIXTURES, HOROVODRUN, ROOT, on_ranks, refusal, run, status


def test_a_source_with_the_wrong_hash_is_refused():
    Path("h.tar.gz").write_bytes(b"something else")
    with pytest.raises(install_horovod.InstallError, match="SHA-256"):
        install_horovod.unpack(Path("h.tar.gz"), Path())


def test_the_wheel_is_cached_by_all_that_it_depends_on():
    base = install_horovod.Build("2.14.1", "13.0", "cpython-311", "x86_64", False, False, "")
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


def test_the_installer_checks_its_flags(capsys):
    assert "80,90" in refusal(capsys, install_horovod.main, "--gpu-archs", "hopper")


GPU_BUILD = install_horovod.Build("2.14.1", "13.0", "cpython-311", "x86_64", True, False, "80,90")


def test_only_a_gpu_build_is_edited_to_open_the_drivers_own_library():
    edit = ("horovod/torch/cuda_util.cc", "libcuda.so", "libcuda.so.1")
    assert edit in GPU_BUILD.edits and edit not in replace(GPU_BUILD, nccl=False).edits


def toolkit(release, codes="sm_80 sm_90"):
    """A CUDA folder whose nvcc answers the installer's two questions."""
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
    said = capsys.readouterr().err
    assert outlook in said
    assert (f"is CUDA {release}, but torch 2.14.1 was built with CUDA 13.0" in said) == bool(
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


def snapshot():
    """The working tree as a repository of its own."""
    listing = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = [
        name
        for name in subprocess.check_output(listing, text=True).split("\0")
        if (ROOT / name).is_file()
    ]
    for name in names:
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], check=True)
    return names


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_command_trains_outside_the_checkout(route):
    names, target = snapshot(), f"git+file://{Path('source').absolute()}"
    if route == "wheel":
        run([sys.executable, "-m", "build", "--wheel", "--outdir", ".", "source"])
        (target,) = Path().glob("*.whl")
        inside = zipfile.ZipFile(target).namelist()
        assert {name.split("/")[0] for name in inside} == {"hvdarts", "hvdarts-0.1.0.dist-info"}
        code = [
            n for n in names if n.endswith(".py") and not n.startswith(("tests/", "benchmarks/"))
        ]
        assert {f"hvdarts/{name}" for name in [*code, "loaders/sample/NOTICE"]} <= set(inside)
    # A new environment that borrows torch and Horovod from this one.
    run([sys.executable, "-m", "venv", "--without-pip", "env"])
    packages = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    (packages / "borrowed.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    run(["env/bin/python", "-m", "pip", "install", "--no-deps", target])
    shutil.rmtree("source")
    Path("utils.py").write_text("raise SystemExit('a stranger was imported')")

    env = os.environ | {"PATH": f"{Path('env/bin').absolute()}:{os.environ['PATH']}"}
    run(
        [
            HOROVODRUN,
            "--gloo",
            "-np",
            2,
            "hvdarts",
            "train",
            "--max-steps",
            2,
            "--no-cuda",
            "--save",
            "run",
        ],
        env=env,
    )
    assert status("run")["state"] == "finished"
    stored = FIXTURES / "format-1/run/model_best.pth.tar"
    program = (
        f"from hvdarts.models import load_network; print(load_network({str(stored)!r}).spec.name)"
    )
    assert run(["env/bin/python", "-c", program]).strip() == "DARTS_V2"


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_two_ranks_train_the_demo_from_the_wheel_without_horovod():
    snapshot()
    run([sys.executable, "-m", "build", "--wheel", "--outdir", ".", "source"])
    shutil.rmtree("source")
    run([sys.executable, "-m", "venv", "--without-pip", "env"])
    packages = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not re.search(r"horovod|hvdarts|psutil|\.pth$", path.name):
            (packages / path.name).symlink_to(path)
    run(["env/bin/python", "-m", "pip", "install", "--no-deps", *Path().glob("*.whl")])
    assert "No module named 'horovod'" in run(["env/bin/python", "-c", "import horovod"], expect=1)
    command = ["--no-python", "env/bin/hvdarts", "train", "--recipe", "demo", "--save", "run"]
    flags = on_ranks(2, *command, "--no-cuda", launcher="torchrun")[1:]
    assert "2 worker(s)" in run(["env/bin/python", "-m", "torch.distributed.run", *flags])
    assert status("run")["state"] == "finished" and status("run")["best_top1"] > 70


@pytest.mark.skipif(not Path(sys.prefix, "checkout").exists(), reason="needs scripts/setup.sh")
def test_the_environment_of_a_checkout_has_the_python_api_in_any_folder():
    stored = FIXTURES / "format-1/run/model_best.pth.tar"
    program = "import sys, hvdarts.models as m; print(m.load_network(sys.argv[1]).spec.name)"
    assert run([sys.executable, "-c", program, stored]).strip() == "DARTS_V2"
