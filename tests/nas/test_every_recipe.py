"""End-to-end tests of every search recipe: in each space, across stops, and against noise."""

import json
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from hvdarts import search
from hvdarts.loaders.sets.detection import SAMPLE_DATA
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.learning.evaluator import HeldOutEvaluator
from hvdarts.nas.methods import TRAINING_FREE_METHODS
from hvdarts.nas.recipes import RECIPES
from hvdarts.runtime.stopping import StopRequests
from hvdarts.tools import report
from tests.nas.test_search import FEW_CANDIDATES, SMALL, assert_same_search, search_here
from tests.support import (
    ROOT,
    SHARED,
    checkpoint,
    error_message_of,
    launch_command,
    needs_shared,
    read_jsonl,
    run,
    running_process,
    status,
    train_in_process,
    wait_until,
)

TINY = [*SMALL, "--nodes", 2]
RECIPE_FLAGS = {
    "drnas": ["--partial-channels", 4, "--stage-partial-channels", 2, "--stage-candidates", 2],
    "pdarts": ["--epochs", 3, "--stage-candidates", 3, 2],
    "rsps": ["--samples", 4],
}


@pytest.fixture(scope="module")
def finished(photos, tmp_path_factory):
    """Return the folder of a finished DARTS search, from which DARTS-PT can start."""
    folder = tmp_path_factory.mktemp("searched")
    search_here(*TINY, *FEW_CANDIDATES, "--data", photos, "--save", folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(photos, finished, tmp_path_factory):
    """Return a function that gives the folder of a recipe's uninterrupted search, run only once."""

    @cache
    def folder_of(recipe):
        folder = tmp_path_factory.mktemp(recipe)
        search_here(*flags_for(recipe, photos, finished), "--save", folder)
        return folder

    return folder_of


def flags_for(recipe, photos, finished):
    source = ["--init-from", finished] if recipe == "darts-pt" else []
    return [
        *TINY,
        *FEW_CANDIDATES,
        "--data",
        photos,
        "--recipe",
        recipe,
        *RECIPE_FLAGS.get(recipe, ()),
        *source,
    ]


@pytest.mark.parametrize("recipe", ["drnas", "pdarts", "darts-pt", "gdas", "sdarts", "rsps"])
def test_recipe_resumes_exactly_inside_and_between_stages(recipe, photos, finished, unbroken):
    flags = flags_for(recipe, photos, finished)
    for step in (3, 4):  # The end of the first epoch, and a step into the second.
        search_here(*flags, "--save", "run", "--max-steps", step)
    search_here(*flags, "--save", "run")
    assert_same_search("run", unbroken(recipe))
    last, stages = read_jsonl("run")[-1], {"drnas": 2, "pdarts": 3}.get(recipe, 1)
    assert last["stage"] == stages and last["gap_top1"] == last["val_top1"] - last["cell_top1"]
    assert last["skips"] == str(last["cells"]["normal"]).count("skip_connect")
    assert recipe != "rsps" or last["gap_top1"] == 0
    if stages > 1:
        assert all(edge.count(None) == 2 for edge in last["weights"]["normal"])
        assert report.main(["run", "--output", "run.html"]) == 0
        page = Path("run.html").read_text()
        assert all(text in page for text in ("A new stage begins", "Gap:", "Skip connections"))


def test_darts_pt_stopped_during_a_decision_resumes_exactly(
    photos, finished, unbroken, monkeypatch
):
    flags, calls, real = flags_for("darts-pt", photos, finished), [], HeldOutEvaluator.top1
    with monkeypatch.context() as patch:
        patch.setattr(HeldOutEvaluator, "top1", lambda *a, **k: calls.append(1) or real(*a, **k))
        patch.setattr(StopRequests, "reason", lambda _: "a signal" if len(calls) > 4 else None)
        search_here(*flags, "--save", "run")
    assert (status("run")["state"], checkpoint("run")["task"]["architecture"]["decisions"]) == (
        "stopped",
        0,
    )
    search_here(*flags, "--save", "run")
    assert_same_search("run", unbroken("darts-pt"))


def test_top1_leaves_the_random_state_unchanged_so_that_ranks_agree(photos, finished, monkeypatch):
    unchanged, real = [], HeldOutEvaluator.top1

    def top1(*args, **kwargs):
        before, scores = torch.get_rng_state(), real(*args, **kwargs)
        unchanged.append(torch.equal(before, torch.get_rng_state()))
        return scores

    monkeypatch.setattr(HeldOutEvaluator, "top1", top1)
    search_here(*flags_for("darts-pt", photos, finished), "--max-steps", 1)
    assert unchanged and all(unchanged)


def test_init_from_continues_a_finished_search_and_adds_its_device_time(photos, finished, capsys):
    flags = ["--init-from", finished, "--global-batch-size", 12, "--num-workers", 0, "--no-cuda"]
    search_here(
        *flags, "--data", photos, "--epochs", 1, "--arch-learning-rate", 1e-9, "--save", "run"
    )
    source, continued = checkpoint(finished), checkpoint("run")
    assert (
        continued["options"]["recipe"] == "darts-pt"
        and continued["task"]["optimizer"]["state"][0]["step"] == 9
    )
    torch.testing.assert_close(
        *(saved["task"]["architecture"]["alpha"] for saved in (source, continued))
    )
    seconds = sum(saved["progress"]["device_seconds"] for saved in (source, continued))
    assert resolve_arch("run").provenance.cell_origin["device_seconds"] == seconds
    assert "CUDA graphs are off" in Path("run/log.txt").read_text()
    fair = ["--recipe", "fair-darts", "--epochs", 1, "--save", "fair"]
    search_here(*TINY, *FEW_CANDIDATES, "--data", photos, *fair)
    for extra_flags, expected in (
        (["--data", photos, "--init-from", "fair"], "mixed its candidate operations differently"),
        (["--data", photos, "--val-from-train", 0.3], "other data"),
        (["--data", photos, "--init-channels", 8], "a different supernet"),
    ):
        assert expected in error_message_of(
            capsys, search.main, *flags, *extra_flags, "--save", "other"
        )


def test_derivation_flags_rederive_a_finished_search_without_training(photos, capsys):
    flags = [*TINY, "--data", photos, "--recipe", "fair-darts", "--space", "s2", "--save", "run"]
    search_here(*flags)
    before, first = checkpoint("run"), Path("run/genotype.json").read_text()
    assert "the strongest edges stand in" in first and "skip_connect" in str(
        read_jsonl("run")[-1]["cells"]["normal"]
    )
    search_here("--resume", "run", "--data", photos, "--derive", "darts", "--max-skips", 0)
    after, arch = checkpoint("run"), resolve_arch("run")
    assert {name for name, _ in arch.cells.normal.edges} == {"sep_conv_3x3"}
    assert not arch.provenance.doubts and read_jsonl("run")[-1]["skips"] == 0
    torch.testing.assert_close(after["state_dict"], before["state_dict"], rtol=0, atol=0)
    assert after["progress"]["step"] == 6 and after["options"]["max_skips"] == 0
    search_here(*flags)
    assert Path("run/genotype.json").read_text() == first


def test_search_with_stages_refuses_more_epochs(photos, capsys):
    flags = [*flags_for("drnas", photos, None), "--save", "run"]
    search_here(*flags, "--max-steps", 1)
    assert "would move its stages" in error_message_of(capsys, search.main, *flags, "--epochs", 4)


def test_nb201_search_gives_an_architecture_string_that_trains(photos, capsys):
    search_here(*SMALL, "--data", photos, "--recipe", "gdas", "--space", "nb201", "--save", "run")
    text = read_jsonl("run")[-1]["genotype"]
    assert text.count("~") == 6 and checkpoint("run")["options"]["recipe"] == "gdas-nb201"
    assert (
        resolve_arch("run").cells == resolve_arch("run/log.txt").cells == resolve_arch(text).cells
    )
    train_in_process(
        *SMALL, "--data", photos, "--arch", "run", "--recipe", "nb201", "--max-steps", 1
    )
    assert report.main(["run", "--output", "run.html"]) == 0
    assert Path("run.html").read_text().count(" → ") == 6


SPACE = """nodes = 2
candidates = ["skip_connect", "dil_conv_3x3"]
[normal]
0-2 = ["sep_conv_3x3"]
"2 -> 3" = "none, max_pool_3x3, avg_pool_3x3"
"""


@pytest.mark.slow
@pytest.mark.parametrize("space", ["s1", "s3", "nb201", "own.toml"])
@pytest.mark.parametrize("recipe", [r for r in RECIPES if not r.endswith(("imagenet", "nb201"))])
def test_any_method_works_in_any_space_or_says_why_not(recipe, space, photos, capsys):
    Path("own.toml").write_text(SPACE)
    flags = [*SMALL, "--data", photos, "--space", space]
    if recipe == "msr-darts":
        assert "can rank only" in error_message_of(capsys, search.main, *flags, "--recipe", recipe)
        return
    if recipe == "darts-pt":
        search_here(*flags, "--save", "source")
        flags += ["--init-from", "source"]
    if recipe in TRAINING_FREE_METHODS[1:]:
        flags += ["--samples", 3]
    if recipe == "demo":
        flags += ["--train-portion", 0.5]
    search_here(*flags, "--recipe", recipe, *RECIPE_FLAGS.get(recipe, ()), "--save", "run")
    train_in_process(*SMALL, "--data", photos, "--arch", "run", "--max-steps", 1)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_killed_on_two_ranks_resumes_to_the_same_bits(recipe):
    data = ["--data", SHARED / "data/flowers", "--train-fraction", 0.06, "--val-from-train", 0.2]
    flags = [*SMALL, *data, "--epochs", 3, "--checkpoint-steps", 1, "--train-portion", 0.5]
    method = recipe.removesuffix("-imagenet").removesuffix("-nb201")
    if method == "darts-pt":
        space = FEW_CANDIDATES if recipe == method else ["--space", "nb201"]
        search_here(*flags, *space, "--save", "source")
        flags += ["--init-from", "source"]
    flags += ["--recipe", recipe, *RECIPE_FLAGS.get(method, ())]
    if recipe in TRAINING_FREE_METHODS[1:]:
        flags += ["--samples", 9]
    command = [*launch_command(2, ROOT / "search.py", *flags), "--save"]
    run([*command, "unbroken"])
    # These save no checkpoint, so compare with a run on one rank instead.
    if recipe in TRAINING_FREE_METHODS:
        run([sys.executable, ROOT / "search.py", *flags, "--save", "run"])
        assert resolve_arch("run").cells == resolve_arch("unbroken").cells
    else:
        with running_process([*command, "run"]) as job:
            wait_until(lambda: status("run").get("epoch", 0) >= 1, job)
        assert status("run")["state"] == "running"
        run([*command, "run"])
        assert_same_search("run", "unbroken")
    train_in_process(*SMALL, *data, "--arch", "run", "--max-steps", 1)


LEARNING_RECIPES = [
    "darts",
    "darts-v2",
    "beta-darts",
    "pc-darts",
    "drnas",
    "pdarts",
    "darts-pt",
    "gdas",
]
LEARNING_RECIPES += ["fair-darts", "sdarts", "darts-minus"]


S4, S4_REVERSED = ["--space", "s4"], ["--candidates", "sep_conv_3x3", "noise"]
# Both orders are searched, so that no method can pass by the way in which it breaks ties.
S4_SEARCHES = [(S4, 0), (S4, 1), (S4, 2), (S4_REVERSED, 0)]


def convolutions_kept_in_s4(recipe, *extra_flags):
    """Run each of `S4_SEARCHES`, and return how many of its 16 edges chose the convolution."""
    counts = []
    for number, (space, seed) in enumerate(S4_SEARCHES):
        flags = [*SMALL, "--data", SAMPLE_DATA, *space, "--seed", seed, "--network", "imagenet"]
        flags += ["--init-channels", 8, "--global-batch-size", 32, "--arch-learning-rate", 0.01]
        flags += ["--image-size", 32, "--epochs", 9, "--train-fraction", 0.2]
        flags += ["--no-flip", "--crop-scale", 0.8, *extra_flags]
        if recipe == "darts-pt":
            search_here(*flags, "--save", f"source{number}")
            flags += ["--init-from", f"source{number}", "--peak-lr", 0.0025, "--epochs", 2]
        elif recipe == "fair-darts":
            flags += ["--derive", "darts"]
        elif recipe == "drnas":
            flags += RECIPE_FLAGS["drnas"]
        search_here(*flags, "--recipe", recipe, "--save", f"run{number}")
        cell = json.loads(Path(f"run{number}/genotype.json").read_text())
        counts.append([name for name, _ in cell["normal"] + cell["reduce"]].count("sep_conv_3x3"))
    return counts


def beats_chance(counts):
    """Return whether every search kept mostly convolutions, and all kept at least 42 of 64.

    Tossing a coin for each edge reaches 42 of 64 less than once in a hundred.
    """
    return min(counts) > 8 and sum(counts) >= 42


@pytest.mark.slow
@pytest.mark.parametrize("recipe", LEARNING_RECIPES)
def test_in_s4_the_convolution_beats_noise_in_either_order(recipe):
    counts = convolutions_kept_in_s4(recipe)
    assert beats_chance(counts), counts
    # Chance gives 13 of 16 once in a hundred. DARTS-PT falls short of that, as the manual says.
    assert recipe == "darts-pt" or min(counts) >= 13, counts


@pytest.mark.slow
def test_s4_check_fails_for_an_alpha_that_is_not_trained():
    counts = convolutions_kept_in_s4("darts", "--arch-learning-rate", 1e-12, "--epochs", 1)
    assert not beats_chance(counts), counts


TIED = """from hvdarts.nas import Method
from hvdarts.nas.spaces.rules import darts_rule

class Tied(Method):
    def derive(self, scores):
        return darts_rule(self.space, scores.clamp(max=0), last={last})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("last", "expected"), [(False, [0, 0, 0, 16]), (True, [16, 16, 16, 0])])
def test_s4_check_fails_for_a_method_that_only_breaks_ties(last, expected):
    Path("tied.py").write_text(TIED.format(last=last))
    counts = convolutions_kept_in_s4("darts", "--method", "tied.py", "--max-steps", 1)
    assert counts == expected and not beats_chance(counts)


@pytest.mark.slow
def test_s4_check_fails_for_darts_pt_with_random_accuracies(monkeypatch):
    monkeypatch.setattr(HeldOutEvaluator, "top1", lambda _, mixings, **__: torch.rand(len(mixings)))
    counts = convolutions_kept_in_s4("darts-pt", "--epochs", 1, "--train-fraction", 0.05)
    assert not beats_chance(counts), counts
