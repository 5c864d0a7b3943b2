"""Installs hvdarts with pip, and uses it outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from hvdarts.version import VERSION
from tests.support import FIXTURES, HOROVODRUN, ROOT, TINY, launch_command, run, status

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
PYTHON = "env/bin/python"

# Imports every module, pickles the public classes, and searches with a user's method.
USER_PROGRAM = """
import importlib, pickle, pkgutil, sys
from pathlib import Path

import torch

import hvdarts, utils
from hvdarts import cli
from hvdarts.models import load_network
from hvdarts.nas import Stage

names = [module.name for module in pkgutil.walk_packages(hvdarts.__path__, "hvdarts.")]
for name in names:
    if ".kernels." not in name or importlib.util.find_spec("triton"):
        assert "/env/" in importlib.import_module(name).__file__, name
Path("modules.txt").write_text(" ".join(names))
assert utils.SCALE == 2 and not {"models", "nas", "train"} & set(sys.modules)

stage = Stage(epochs=2, layers=3)
assert pickle.loads(pickle.dumps(stage)) == stage
network, images = load_network(sys.argv[1]), torch.randn(2, 3, 32, 32)
assert torch.equal(pickle.loads(pickle.dumps(network))(images)[0], network(images)[0])

flags = "--method method.py --nodes 1 --init-channels 4 --layers 3 --max-steps 1 --save search"
flags += " --image-size 28 --global-batch-size 12 --num-workers 0 --no-cuda"
sys.exit(cli.main(["search", "--data", sys.argv[2], *flags.split()]))
"""
USER_METHOD = """
from hvdarts.nas import Method, Progress
from models.scaling import scaled
from torch import Tensor

class Mine(Method):
    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor:
        return scaled(alpha).square().mean()
"""
WRONG_METHOD = """
from hvdarts.nas import Method

class Wrong(Method):
    def penalty(self, alpha: str) -> str:
        return alpha
"""


def copy_source():
    """Copy the working tree into source/, and return the names of its files."""
    listing = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.check_output(listing, text=True).split("\0")
    names = [name for name in listed if (ROOT / name).is_file()]
    for name in names:
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    return names


def build_wheel():
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source"])
    (wheel,) = Path().glob("*.whl")
    return wheel


def git_url():
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], check=True)
    return f"git+file://{Path('source').absolute()}"


def install(*target, without="hvdarts"):
    """Install `target` into a new env/ that links to our packages but those matching `without`."""
    run([sys.executable, "-m", "venv", "--without-pip", "env"])
    packages = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not re.search(rf"{without}|\.pth$", path.name):
            (packages / path.name).symlink_to(path)
    run([PYTHON, "-m", "pip", "install", "--no-deps", *target])
    if "--editable" not in target:
        shutil.rmtree("source")


def module_name(file):
    return "hvdarts." + file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def write_user_files():
    """Write a user's method, with a utils.py and a models/ folder that are not hvdarts's."""
    Path("models").mkdir()
    Path("utils.py").write_text("SCALE = 2\n")
    Path("models/scaling.py").write_text("import utils\ndef scaled(x): return x * utils.SCALE\n")
    Path("method.py").write_text(USER_METHOD)
    Path("wrong.py").write_text(WRONG_METHOD)
    Path("program.py").write_text(USER_PROGRAM)


def assert_usable_as_a_library(files, photos):
    write_user_files()
    assert run(["env/bin/hvdarts", "--version"]).strip() == f"hvdarts {VERSION}"
    run([PYTHON, "program.py", FIXTURES / "format-1/run/model_best.pth.tar", photos])
    assert status("search")["step"] == 1
    not_shipped = ("tests/", "benchmarks/", "examples/", "hvdarts.py", "setup.py")
    shipped = [file for file in files if file.endswith(".py") and not file.startswith(not_shipped)]
    assert set(Path("modules.txt").read_text().split()) == set(map(module_name, shipped))


def test_an_installed_wheel_imports_pickles_and_searches_with_a_users_files(photos):
    files, wheel = copy_source(), build_wheel()
    contents = zipfile.ZipFile(wheel).namelist()
    folders = {"hvdarts", f"hvdarts-{VERSION}.dist-info"}
    assert {name.split("/")[0] for name in contents} == folders
    assert {"hvdarts/py.typed", "hvdarts/loaders/sample/NOTICE"} <= set(contents)
    install(wheel)
    assert_usable_as_a_library(files, photos)


@pytest.mark.slow
@pytest.mark.parametrize("route", [build_wheel, git_url])
def test_an_installed_package_trains_on_two_ranks_and_has_types(route, photos):
    files = copy_source()
    install(route())
    assert_usable_as_a_library(files, photos)

    env = os.environ | {"PATH": f"{Path('env/bin').absolute()}:{os.environ['PATH']}"}
    command = ["hvdarts", "train", *TINY, "--data", photos, "--epochs", 1, "--save", "run"]
    run([HOROVODRUN, "--gloo", "-np", 2, *command], env=env)
    assert status("run")["state"] == "finished"

    mypy = [sys.executable, "-m", "mypy", "--python-executable", PYTHON]
    errors = run([*mypy, "method.py", "wrong.py"], expect=1).splitlines()
    (error,) = [line for line in errors if ": error:" in line]
    assert error.startswith("wrong.py") and error.endswith("[override]")


@pytest.mark.slow
def test_an_editable_install_runs_the_command():
    copy_source()
    install("--editable", "source")
    assert run(["env/bin/hvdarts", "--version"]).strip() == f"hvdarts {VERSION}"
    assert "DARTS_V2" in run(["env/bin/hvdarts", "describe", "DARTS_V2"])


@pytest.mark.slow
def test_two_ranks_train_the_demo_from_the_wheel_without_horovod():
    copy_source()
    install(build_wheel(), without="hvdarts|horovod|psutil")
    assert "No module named 'horovod'" in run([PYTHON, "-c", "import horovod"], expect=1)
    command = ["--no-python", "env/bin/hvdarts", "train", "--recipe", "demo", "--save", "run"]
    flags = launch_command(2, *command, "--no-cuda", launcher="torchrun")[1:]
    output = run([PYTHON, "-m", "torch.distributed.run", *flags])
    assert "on 2 workers" in output
    assert status("run")["state"] == "finished" and status("run")["best_top1"] > 70
