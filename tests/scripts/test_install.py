"""Set-up and packaging."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from scripts import install_horovod
from tests.support import FIXTURES, HOROVODRUN, ROOT, refusal, run, status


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
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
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
