"""Tests that a user's search method depends on nothing but --seed, on any rank and after a stop."""

import random
from pathlib import Path
from textwrap import indent

import numpy as np
import pytest
import torch

from hvdarts import search
from hvdarts.models import ModelError
from hvdarts.nas import Progress, load_supernet
from hvdarts.nas.learning.evaluator import HeldOutEvaluator
from hvdarts.nas.learning.stages import SearchStages
from hvdarts.nas.method_loading import forget_imported_methods, import_method_file
from hvdarts.nas.methods import METHODS
from hvdarts.nas.recipes import RECIPES
from hvdarts.runtime.exits import SharedError
from hvdarts.utils.errors import UsageError
from tests.nas.rig import START, stages_of
from tests.nas.test_search import SMALL, assert_same_search, search_here
from tests.support import ROOT, checkpoint, error_message_of

IMPORTS = """import collections, functools, itertools, logging, os, random, time, types
import numpy as np, torch
from hvdarts.nas import Method, Stage
"""
SIZES = {"nodes": 1, "init_channels": 2, "layers": 3, "image_size": 4}
CANDIDATES = ("skip_connect", "max_pool_3x3", "avg_pool_3x3")
FLAGS = [*SMALL, "--nodes", 1, "--candidates", *CANDIDATES, "--arch-learning-rate", 0.05]


def write_method(body, top="", name="mine.py"):
    """Write a file with the code `top`, followed by a method whose class body is `body`."""
    Path(name).write_text(f"{IMPORTS}{top}\nclass Mine(Method):\n{indent(body, '    ')}\n")
    return name


def method_with(top="", init="pass", mixing="pass", scale="1"):
    """Return the stages of a method that runs `init` and `mixing`, and multiplies α by `scale`."""
    body = (
        f"counts = [0]\ndef __init__(self, *args):\n    super().__init__(*args); {init}\n"
        f"def mixing(self, alpha, draws, progress, memory=[]):\n    {mixing}\n"
        f"    return (alpha * {scale}).softmax(-1)"
    )
    return stages_of(method=write_method(body, top), candidates=CANDIDATES, **SIZES)


DRAWS = """
def draw():
    return [
        random.random(), random.Random().random(), np.random.rand(),
        np.random.default_rng().random(), np.random.RandomState().rand(), torch.rand(()).item(),
    ]
AT_IMPORT = draw()
"""
DRAWING = """def __init__(self, *args):
    super().__init__(*args)
    self.drawn = AT_IMPORT + draw()
def adapt(self, edges):
    self.drawn += draw()
def state(self):
    return {"numbers": torch.tensor(self.drawn + draw(), dtype=torch.float64)}
def mixing(self, alpha, draws, progress):
    self.numbers[-6:] += torch.tensor(draw())
    return (alpha + np.random.default_rng().random(3).sum() * alpha).softmax(-1)
"""


def test_every_generator_follows_the_seed_wherever_a_method_draws_from_it():
    file, outside = write_method(DRAWING, DRAWS), (random.getstate(), np.random.get_state()[1])

    def numbers(seed):
        architecture = stages_of(method=file, seed=seed, candidates=CANDIDATES, **SIZES).build(0)[1]
        architecture.mixing(Progress(0, 1, step=1, purpose="weights"))
        torch.testing.assert_close(architecture.weights(START), architecture.alpha.softmax(-1))
        return architecture.numbers

    first, other, again = numbers(1), numbers(2), numbers(1)
    assert torch.equal(first, again) and (first != other).all()
    assert len(first.unique()) == len(first)
    assert random.getstate() == outside[0] and (np.random.get_state()[1] == outside[1]).all()


COUNTER = """def _counter():
    calls = 0
    def count():
        nonlocal calls
        calls += 1
    return count
count = _counter()"""


@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ({"init": "self.x = np.ones(2)", "mixing": "self.x[1] /= 2"}, "self.x"),
        ({"init": "self.x = collections.deque()", "mixing": "self.x.append(1)"}, "self.x"),
        ({"init": "self.x = np.random.default_rng(0)", "mixing": "self.x.random()"}, "self.x"),
        ({"init": "self.x = random.Random(0)", "mixing": "self.x.random()"}, "self.x"),
        ({"init": "self.x = torch.Generator()", "mixing": "self.x.manual_seed(1)"}, "self.x"),
        ({"init": "self.x = itertools.count()", "mixing": "next(self.x)"}, "self.x"),
        ({"init": "self.x = (0 for _ in 'abc')", "mixing": "next(self.x)"}, "self.x"),
        ({"init": "self.x = ([torch.ones(1)],)", "mixing": "self.x[0][0].data += 1"}, "self.x"),
        ({"init": "self.x = types.SimpleNamespace(n=0)", "mixing": "self.x.n += 1"}, "self.x.n"),
        ({"init": "self.x = torch.nn.PReLU()", "mixing": "self.x.weight.data += 1"}, "self.x"),
        ({"mixing": "self.counts[0] += 1"}, "Mine.counts"),
        ({"mixing": "type(self).last = progress.step"}, "Mine.last"),
        ({"mixing": "memory.append(1)"}, "a default argument of mixing"),
        ({"top": "STEPS = 0", "mixing": "global STEPS; STEPS += 1"}, "STEPS"),
        ({"top": "from helper import tick", "mixing": "tick()"}, "TICKS"),
        ({"top": COUNTER, "mixing": "count()"}, "calls"),
    ],
)
def test_state_that_a_resume_would_lose_is_refused_by_name(code, variable):
    Path("helper.py").write_text("TICKS = []\ndef tick(): TICKS.append(1)")
    expected = rf"--method mine.py: mixing \(line \d+\) changes {variable}.* a resume would lose"
    with pytest.raises(SharedError, match=expected):
        method_with(**code).preflight()


@pytest.mark.parametrize(
    "code",
    [
        {"scale": "time.perf_counter()"},
        {"top": "SCALE = random.SystemRandom().uniform(1, 99)", "scale": "SCALE"},
        {"top": "scale = functools.cache(lambda: 1 + 99 * random.random())", "scale": "scale()"},
    ],
)
def test_numbers_that_the_seed_does_not_decide_are_refused(code):
    with pytest.raises(SharedError, match=r"mixing .* gives other results .* the same --seed"):
        method_with(**code).preflight()


HARMLESS = """
TABLE = {"a": np.array([np.nan, 1]), "b": [float("nan"), torch.eye(2)], "c": {1, 2}}
LOG, FILE, BUILT = logging.getLogger("mine"), open("log.txt", "w"), []
square = functools.cache(lambda x: x * x)
class Costs:
    @functools.cached_property
    def table(self):
        return types.SimpleNamespace(ones=torch.ones(3))
"""


def test_constants_caches_and_logs_are_accepted():
    stages = method_with(
        HARMLESS,
        init="self.costs = Costs(); BUILT.append(self); assert len(BUILT) == 1",
        mixing="LOG.debug('mixing'); FILE.write('mixing'); self.space.names",
        scale="square(progress.step) * self.costs.table.ones",
    )
    stages.preflight()


@pytest.mark.parametrize("name", METHODS)
def test_a_copy_of_each_built_in_method_is_accepted_as_a_users_file(name):
    source = ROOT / "nas/methods" / f"{METHODS[name].partition('.')[0]}.py"
    Path("copied.py").write_text(source.read_text("utf-8"), "utf-8")
    recipe = name if name in RECIPES else {"gradient": "darts", "stable-rank": "msr-darts"}[name]
    flags = SIZES | {"candidates": ("dil_conv_3x3",), "partial_channels": 1}
    stages = stages_of(recipe, method="copied.py", **flags)
    supernet, architecture = stages.build(0)
    judge = HeldOutEvaluator.__new__(HeldOutEvaluator)
    judge.supernet = supernet
    architecture.run_callback("before_step", judge, START)
    supernet(torch.randn(2, 3, 4, 4), architecture.mixing(START).detach())
    architecture.hooks.refuse_lost_state()


LAYER = """
class Shake(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.strength, self.calls, self.shift = 0.5, 0, np.random.rand()
        self.register_buffer("scale", torch.ones(()), persistent=False)
    def forward(self, x):
        self.calls += 1
        return x * (self.scale + self.strength * sum(draw()) / self.calls) + self.shift
"""
SHAKING = """def __init__(self, *args):
    super().__init__(*args)
    self.layers = []
def adapt(self, edges):
    self.layers.append(Shake())
    edges.follow("skip_connect", self.layers[-1])
def before_epoch(self, judge, draws, progress):
    for layer in self.layers:
        layer.strength *= np.float64(random.random())
        layer.scale *= 0.9
def mixing(self, alpha, draws, progress):
    return (alpha * sum(draw() + AT_IMPORT)).softmax(-1)
"""


def test_method_with_random_and_changing_layers_resumes_exactly(photos):
    flags = [*FLAGS, "--data", photos, "--method", write_method(SHAKING, DRAWS + LAYER), "--save"]
    search_here(*flags, "unbroken")
    search_here(*flags, "run", "--max-steps", 4)
    search_here(*flags, "run")
    assert_same_search("run", "unbroken")
    assert "CUDA graphs are off" in Path("run/log.txt").read_text("utf-8")
    layers = load_supernet("run", method="mine.py").modules()
    scales = [layer.scale.item() for layer in layers if hasattr(layer, "strength")]
    assert scales == pytest.approx([0.81] * 6)


REVERSAL = """
class Reversal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", None, persistent=False)
    def forward(self, x):
        if self.order is None:
            self.order = torch.arange(x.size(1)).flip(0)
        return x[:, self.order]
"""
NORMALISING = """def adapt(self, edges):
    conv = torch.nn.Conv2d(edges.channels, edges.channels, 1)
    edges.follow("skip_connect", torch.nn.utils.spectral_norm(conv))
    edges.follow("max_pool_3x3", Reversal())
"""


@pytest.mark.slow
def test_a_method_may_add_spectral_norm_and_a_layer_that_fills_a_buffer():
    stages_of(
        method=write_method(NORMALISING, REVERSAL), candidates=CANDIDATES, **SIZES
    ).preflight()


@pytest.mark.slow
def test_method_with_spectral_norm_resumes_exactly(photos):
    flags = [*FLAGS, "--data", photos, "--method", write_method(NORMALISING, REVERSAL), "--save"]
    search_here(*flags, "unbroken")
    search_here(*flags, "run", "--max-steps", 4)
    search_here(*flags, "run")
    assert_same_search("run", "unbroken")


def test_state_that_changes_late_is_refused_before_a_checkpoint_would_lose_it(photos, capsys):
    body = "def before_step(self, judge, draws, progress):\n    SEEN[progress.step == 3] = 1"
    flags = [*FLAGS, "--data", photos, "--method", write_method(body, "SEEN = {False: 1}")]
    message = error_message_of(capsys, search.main, *flags, "--save", "run", code=1)
    assert "--method mine.py: a hook or layer changes SEEN" in message
    assert not Path("run/checkpoint.pth.tar").exists()


@pytest.mark.parametrize("edited", ["mine.py", "helper.py"])
def test_a_later_stage_never_runs_other_code_than_the_search_recorded(edited):
    Path("helper.py").write_text("")
    stages = method_with("import helper")
    stages = SearchStages(stages.options, stages.network, import_method_file("mine.py")[1])
    Path(edited).write_text(Path(edited).read_text() + "# An edit.")
    forget_imported_methods()
    with pytest.raises((ModelError, UsageError), match=r"--method mine\.py.* differs from the"):
        stages.build(0)


RANK = "RANK = int(os.environ['HOROVOD_RANK'])"
PRUNING = "def stages(self):\n    return [Stage(1), Stage(1, keep=2)]\n"
DISAGREEMENTS = {
    "def penalty(self, alpha, progress):\n    return RANK * alpha.sum()": "disagree on α",
    "def stages(self):\n    return [Stage(1), Stage(1, keep=1 + RANK)]": "disagree on the stages",
    f"{PRUNING}def scores(self, alpha, progress):\n    return alpha * (RANK - 0.5)": "candidates",
    "def after_epoch(self, judge, *_):\n    RANK and judge.top1([judge.alpha])": "judge.top1",
    "def before_step(self, *_):\n    1 / (1 - RANK)": "On rank 1: --method",
}


@pytest.mark.slow
def test_ranks_draw_alike_and_those_that_disagree_all_stop_with_one_error(photos, two_ranks):
    files = [write_method(body, RANK, f"bad{i}.py") for i, body in enumerate(DISAGREEMENTS)]
    flags = ["search", *FLAGS, "--data", photos, "--method"]
    good = [*flags, write_method(PRUNING + SHAKING, DRAWS + LAYER), "--save"]
    resumed = [[*good, "unbroken"], [*good, "run", "--max-steps", 4], [*good, "run"]]
    errors, _ = two_ranks([*resumed, *([*flags, file] for file in files)])
    assert errors[:3] == [None] * 3 and checkpoint("run")["task"]["stage"] == 1
    assert_same_search("run", "unbroken")
    for error, file, expected in zip(errors[3:], files, DISAGREEMENTS.values(), strict=True):
        assert f"--method {file}" in error and expected in error
