"""Tests of user-defined search methods, and of the public API in `hvdarts.nas`."""

import importlib
import pickle
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from hvdarts import cli, search
from hvdarts.models import ModelError
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas import Draws, Progress, Stage, load_supernet
from hvdarts.nas.methods import METHODS
from hvdarts.nas.recipes import RECIPES
from tests.nas.rig import SMALL as SMALL_SUPERNET
from tests.nas.rig import START, stages_of
from tests.nas.test_search import FEW_CANDIDATES, SMALL, search_here
from tests.support import FIXTURES, ROOT, as_args, checkpoint, error_message_of, read_jsonl, run

HEAD = "import torch\nfrom hvdarts.nas import Method, Stage\nclass Mine(Method):\n"
STATEFUL = f"""from helper import HEAT
{HEAD}
    def stages(self):
        return [Stage(1), Stage(self.options.epochs - 1, keep=2)]

    def state(self):
        counts = {{"steps": torch.tensor(0), "calls": torch.ones(())}}
        return counts | {{"mean": torch.zeros(self.space.shape)}}

    def before_step(self, judge, draws, progress):
        self.mean = 0.9 * self.mean + 0.1 * judge.alpha
        self.steps += 1

    def mixing(self, alpha, draws, progress):
        self.calls += 1
        noise = HEAT * draws.normal(alpha) * torch.rand(())
        return (alpha * self.calls + self.mean + noise).softmax(-1)
"""


LOOK = """import pickle, utils, models
{analysis}
import config, nas, sys
assert all(sys.modules[name].mine for name in ("utils", "models", "config", "nas"))
assert type(searched).__module__ == "hvdarts.nas.analysis"
with open("supernet.pkl", "rb") as file:
    assert torch.equal(pickle.load(file)(torch.zeros(1, 3, 64, 64)), logits)
"""


def test_manuals_example_method_is_searched_trained_and_loaded_in_another_program(photos, capsys):
    page = (ROOT / "docs/search.md").read_text("utf-8").partition("## A method of your own")[2]
    method, commands, analysis = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    assert len(method.splitlines()) < 15
    Path("fair.py").write_text(method, "utf-8")
    Path("flowers").symlink_to(photos)
    for line in commands.replace("\\\n", "").splitlines():
        _, script, *flags = shlex.split(line)
        quick = as_args("--image-size", 28, "--epochs", 1, "--num-workers", 0, "--no-cuda")
        assert cli.main([script.removesuffix(".py"), *flags, *quick]) == 0
    alpha = checkpoint("runs/fair")["task"]["architecture"]["alpha"]
    weights = torch.tensor(list(read_jsonl("runs/fair")[-1]["weights"].values()))
    torch.testing.assert_close(weights, alpha.sigmoid(), atol=1e-6, rtol=0)
    assert checkpoint("runs/fair-cell")["cell_origin"]["recipe"] == "fair.py"

    # Run the manual's analysis in a program whose own modules are named like folders of hvdarts.
    # The program also opens a pickled supernet, which must not need the method's file.
    for name in ("utils", "models", "config", "nas"):
        Path(f"{name}.py").write_text("mine = True")
    Path("supernet.pkl").write_bytes(pickle.dumps(load_supernet("runs/fair", method="fair.py")))
    Path("look.py").write_text(LOOK.format(analysis=analysis), "utf-8")
    Path("site").mkdir()
    Path("site/hvdarts.py").symlink_to(ROOT / "hvdarts.py")
    output = run([sys.executable, "look.py"], env={"PYTHONPATH": "site"})
    assert resolve_arch("runs/fair").cells.text() in output


def test_user_method_resumes_exactly_and_only_from_a_named_file_with_the_same_code(photos, capsys):
    Path("mine.py").write_text(STATEFUL)
    Path("helper.py").write_text("HEAT = 0.1")
    flags = [
        *SMALL,
        *FEW_CANDIDATES,
        "--nodes",
        2,
        "--data",
        photos,
        "--method",
        "mine.py",
        "--save",
    ]
    search_here(*flags, "unbroken")
    search_here(*flags, "run", "--max-steps", 4)
    Path("helper.py").write_text("open('imported', 'w').close()\nHEAT = 0.1")
    assert "Add --method mine.py" in error_message_of(
        capsys, search.main, "--resume", "run", "--data", photos
    )
    without_method = [flag for flag in flags if flag not in ("--method", "mine.py")]
    message = error_message_of(capsys, search.main, *without_method, "run")
    assert "--method (mine.py there, darts here)" in message
    assert load_supernet("run").state["steps"] == 4 and not Path("imported").exists()
    assert "helper.py (was #" in error_message_of(capsys, search.main, *flags, "run")
    Path("helper.py").write_text("HEAT = 0.1")
    Path("mine.py").rename("moved.py")
    search_here(*flags, "run", "--method", "moved.py")
    states = (checkpoint(name)["task"]["architecture"] for name in ("run", "unbroken"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert list(resolve_arch("run").provenance.method) == ["moved.py", "helper.py"]


def test_load_supernet_accepts_helpers_that_the_caller_has_already_imported(photos, monkeypatch):
    Path("mine.py").write_text("import layers.scale\n" + STATEFUL)
    Path("helper.py").write_text("HEAT = 0.1")
    Path("layers").mkdir()
    Path("layers/scale.py").write_text("SCALE = 2")
    flags = [*SMALL, *FEW_CANDIDATES, "--nodes", 1, "--data", photos, "--save", "run"]
    search_here(*flags, "--method", "mine.py", "--max-steps", 1)
    Path("mine.py").rename("moved.py")  # Otherwise the search's import of the file is reused.
    monkeypatch.syspath_prepend(Path.cwd())
    with mock.patch.dict(sys.modules):
        helper, _ = map(importlib.import_module, ("helper", "layers.scale"))
        assert load_supernet("run", method="moved.py").state["steps"] == 1
        assert sys.modules["helper"] is helper
        Path("helper.py").write_text("HEAT = 0.2")
        with pytest.raises(ModelError, match=r"helper\.py \(was #.*accept_changed_code=True"):
            load_supernet("run", method="moved.py")
        assert load_supernet("run", method="moved.py", accept_changed_code=True).state["steps"] == 1


LISTING = "    def __init__(self, *_):\n        self.seen = []\n"


def hook(name, result):
    """Return the source of a hook called `name` that returns the expression `result`."""
    return f"    def {name}(self, alpha, *_):\n        return {result}\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (hook("mixing", "alpha[0]"), "mixing (line 4) returns the shape (5, 4), not"),
        (hook("mixing", "alpha.log()"), "mixing (line 4) returns a value that is not finite"),
        (hook("mixing", "1 / 0"), "ZeroDivisionError: division by zero (line 5)"),
        (hook("mixing", "alpha.detach()"), "no gradient to alpha"),
        (hook("penalty", "alpha"), "penalty (line 4) returns the shape (2, 5, 4)"),
        (hook("derive", "None"), "derive (line 4) returns NoneType"),
        (hook("mixing", "setattr(self, 'n', 1)"), "a resume would lose self.n"),
        (f"{LISTING}{hook('mixing', 'self.seen.append(1) or alpha')}", "changes self.seen"),
        (hook("mixng", "alpha"), "Did you mean mixing"),
        ("    def stages(self):\n        return [Stage(7)]", "returns stages of [7] epochs"),
        ("    pass\nclass Other(Method): pass", "has Mine and Other"),
        ("    def (", "cannot be imported: SyntaxError"),
    ],
)
def test_faulty_hook_is_refused_with_its_file_and_line(body, expected, photos, capsys):
    Path("bad.py").write_text(HEAD + body)
    flags = [
        *SMALL,
        *FEW_CANDIDATES,
        "--nodes",
        2,
        "--data",
        photos,
        "--method",
        "bad.py",
        "--save",
        "run",
    ]
    message = error_message_of(capsys, search.main, *flags)
    assert "--method bad.py" in message and expected in message and not Path("run").exists()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            hook("mixing", "alpha.softmax(-1) / (_[1].step < 3)"),
            "returns a value that is not finite",
        ),
        (hook("penalty", "(alpha - alpha).sqrt().sum()"), "has a gradient that is not finite"),
        (hook("mixing", "(alpha - alpha).sqrt() + 1"), "has a gradient that is not finite"),
    ],
)
def test_hook_that_fails_during_the_search_gives_one_error(body, expected, photos, capsys):
    Path("bad.py").write_text(HEAD + body)
    flags = [*SMALL, *FEW_CANDIDATES, "--nodes", 2, "--data", photos, "--method", "bad.py"]
    assert expected in error_message_of(capsys, search.main, *flags, code=1)


def test_loaded_supernet_mixes_as_its_search_did_and_can_be_pickled(photos):
    search_here(*SMALL, *FEW_CANDIDATES, "--data", photos, "--recipe", "pc-darts", "--save", "run")
    searched, images = load_supernet("run"), torch.randn(2, 3, 28, 28)
    shares = searched.state["beta"].split([2, 3, 4, 5], 1)
    weights = searched.alpha.softmax(2) * torch.cat([x.softmax(1) for x in shares], 1)[..., None]
    torch.testing.assert_close(searched(images), searched(images, weights))
    assert searched.candidates[0][0] == FEW_CANDIDATES[1:] and searched.classes == [
        "ant",
        "bee",
        "cow",
    ]
    old = load_supernet(FIXTURES / "search-1")
    torch.testing.assert_close(old.mixing.sum((1, 2)), torch.full((3,), 4.0))  # 1 for each node.
    assert torch.equal(pickled(searched)(images, weights), searched(images, weights))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def test_the_arguments_of_hooks_can_be_pickled():
    for value in (Stage(3, keep=2, extras=("skip_connect",)), Progress(1, 2, step=7), Draws(5)):
        assert pickled(value) == value


@pytest.mark.parametrize("name", METHODS)
@torch.no_grad()
def test_each_built_in_method_and_its_supernet_can_be_pickled(name):
    recipe = name if name in RECIPES else {"gradient": "darts", "stable-rank": "msr-darts"}[name]
    stages = stages_of(recipe, **SMALL_SUPERNET | {"nodes": 1, "init_channels": 12})
    supernet, architecture = stages.build(0)
    method, alpha = architecture.method, architecture.current_alpha()
    assert type(pickled(method)) is type(method)
    assert torch.equal(pickled(method).scores(alpha, START), method.scores(alpha, START))
    images = torch.randn(2, 3, 9, 9)
    assert torch.equal(pickled(supernet).eval()(images), supernet.eval()(images))


def test_load_supernet_raises_a_model_error_for_bad_input():
    Path("damaged.pth.tar").write_text("not a checkpoint")
    with pytest.raises(ModelError, match=r"damaged\.pth\.tar"):
        load_supernet("damaged.pth.tar")
    with pytest.raises(ModelError, match="nowhere holds no supernet"):
        load_supernet("nowhere")
