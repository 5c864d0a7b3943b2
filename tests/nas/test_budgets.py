"""Tests of search budgets, against parameter and mult-add counts made by independent code."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdarts import search
from hvdarts.config.resolve import DataTraits
from hvdarts.models.budget import budget_excesses, budget_record
from hvdarts.models.build import build_network
from hvdarts.models.cost import NetworkCost
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.deriving import CellDeriver
from hvdarts.nas.final_network import build_budget
from hvdarts.nas.learning.stages import prune_space_within_budget
from hvdarts.nas.spaces import budget as budgets
from hvdarts.nas.spaces.rules import count_skips, darts_rule, random_scores
from hvdarts.tools import describe
from tests.nas.test_search import SMALL, options_for, search_here
from tests.support import checkpoint, error_message_of, read_jsonl, train_in_process

FINAL = {"final_init_channels": 6, "final_layers": 4, "final_image_size": 32}
FLAGS = [*SMALL, "--final-init-channels", 6, "--final-layers", 4, "--final-image-size", 32]


def count_costs(cells, network="cifar"):
    """Build the final network for `cells`, and count its parameters and mult-adds with hooks."""
    sizes = {"init_channels": 6, "layers": 4, "image_size": 32, "classes": 3, "network": network}
    built, mult_adds = build_network(NetworkSpec(name="", cells=cells, **sizes)).eval(), []
    for layer in built.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(
                lambda module, _, y: mult_adds.append(y.numel() * module.weight[0].numel())
            )
    built(torch.zeros(1, 3, 32, 32))
    return {
        "max_params": sum(x.numel() for x in built.parameters()),
        "max_mult_adds": sum(mult_adds),
    }


def deriver_for(**flags):
    options = options_for(**FINAL, **flags)
    budget = build_budget(options, DataTraits(32), NetworkSpec(name="", classes=3), {})
    space = options.first_space
    budget.prepare(space)
    return CellDeriver(space, partial(darts_rule, space), options.max_skips, budget)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_params": "14K"},
        {"max_params": "20K", "max_skips": 0},
        {"max_mult_adds": "3.5M", "max_params": "22K"},
        {"max_params": "13K", "space": "s1", "max_skips": 3},
        {"max_mult_adds": "2M", "space": "nb201"},
    ],
    ids=str,
)
def test_every_derived_cell_is_within_its_budget(flags):
    deriver = deriver_for(**flags)
    limits = deriver.budget.limits
    unconstrained = CellDeriver(deriver.space, deriver.rule, deriver.max_skips)
    constrained_count = 0
    for seed in range(3):
        scores = random_scores(deriver.space, seed)
        derived = deriver.derive(scores, final=True)
        unlimited = unconstrained.derive(scores, False).cells
        counts = count_costs(derived.cells)
        assert derived.costs == {key: counts[key] for key in limits}
        assert all(counts[key] <= limit for key, limit in limits.items())
        assert count_skips(derived.cells) <= flags.get("max_skips", 8)
        fitted = all(count_costs(unlimited)[key] <= limit for key, limit in limits.items())
        assert (derived.cells == unlimited) == fitted
        constrained_count += not fitted
        assert fitted or max(counts[key] / limit for key, limit in limits.items()) > 0.6
    assert constrained_count


def test_pruning_leaves_a_cell_within_the_budget():
    deriver = deriver_for(max_params="10K")
    scores = torch.arange(8.0).expand(2, 14, 8)  # The convolutions score highest.
    space = prune_space_within_budget(deriver.space, scores, 3, deriver.budget)
    later = CellDeriver(space, partial(darts_rule, space), None, deriver.budget)
    assert count_costs(later.derive(random_scores(space, 0), True).cells)["max_params"] <= 10_000
    wide = deriver_for(max_params="1M").budget
    assert set(prune_space_within_budget(deriver.space, scores, 2, wide).offered[0]) == {
        ("dil_conv_3x3", "dil_conv_5x5")
    }


def test_penalty_is_the_share_by_which_the_expected_cell_exceeds_the_budget():
    deriver = deriver_for(max_params="10K", candidates=("none", "max_pool_3x3", "dil_conv_3x3"))
    space, alpha = deriver.space, torch.zeros(2, 14, 3)
    cheapest, dearest = (
        count_costs(CellDeriver(space, deriver.rule).derive(alpha + torch.eye(3)[i], False).cells)[
            "max_params"
        ]
        for i in (1, 2)
    )
    penalty = deriver.budget.penalty(space)
    assert penalty(alpha).item() == pytest.approx((cheapest + dearest) / 2 / 10_000 - 1)
    assert penalty(alpha + torch.tensor([9, 0, 0])) == pytest.approx(penalty(alpha).item())
    assert penalty(alpha + torch.tensor([0, 20, 0])) == 0


def test_budget_steers_alpha_and_the_suggested_command_trains_the_measured_network(photos, capsys):
    flags = [*FLAGS, "--data", photos, "--candidates", "max_pool_3x3", "sep_conv_5x5"]
    message = error_message_of(capsys, search.main, *flags, "--max-params", "1K")
    lowest = int(re.search(r"lowest possible limit is (\d+)", message)[1])
    assert "meets --max-params" in error_message_of(
        capsys, search.main, *flags, "--max-params", lowest - 1
    )
    search_here(*flags, "--recipe", "random", "--max-params", lowest, "--save", "drawn")
    assert count_costs(resolve_arch("drawn").cells, "imagenet")["max_params"] == lowest

    search_here(*flags, "--max-params", lowest + 3000, "--budget-weight", 100, "--save", "run")
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    alpha = checkpoint("run")["task"]["architecture"]["alpha"]
    assert (alpha[..., 0] - alpha[..., 1]).mean() > 0.003  # Six steps of 3e-4, each way.
    train_in_process(
        *command[2:],
        "--global-batch-size",
        12,
        "--peak-lr",
        0.1,
        "--max-steps",
        1,
        "--save",
        "cell",
    )
    parameters = json.loads(Path("run/genotype.json").read_text())["costs"]["max_params"]
    assert parameters == checkpoint("cell")["cost"]["parameters"] <= lowest + 3000
    assert f"The final network has {parameters:,} parameters." in Path("run/log.txt").read_text()


@pytest.mark.parametrize("recipe", [pytest.param("darts", marks=pytest.mark.slow), "random"])
def test_search_with_no_final_width_fills_its_budget(recipe, photos, capsys):
    flags = [*SMALL, "--data", photos, "--final-layers", 3, "--max-params", "40K", "--save", "run"]
    search_here(*flags, "--recipe", recipe)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    width, cells = int(command[command.index("--init-channels") + 1]), resolve_arch("run").cells
    specs = (
        NetworkSpec(name="", cells=cells, classes=3, layers=3, init_channels=channels)
        for channels in (width, width + 2)
    )
    fits, too_wide = (sum(p.numel() for p in build_network(spec).parameters()) for spec in specs)
    stored = json.loads(Path("run/genotype.json").read_text())
    assert stored["costs"]["max_params"] == fits <= 40_000 < too_wide
    assert stored["budget"]["init_channels"] == width
    search_here(*flags, "--recipe", recipe)
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == command


def test_final_classes_are_counted_and_advised_and_a_wider_network_is_reported(photos, capsys):
    flags = [*FLAGS, "--data", photos, "--recipe", "random", "--max-params", "14K", "--save", "run"]
    search_here(*flags, "--classes", 2, "--final-classes", 3)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
    assert "--classes" not in command
    parameters = count_costs(resolve_arch("run").cells, "imagenet")["max_params"]
    assert json.loads(Path("run/genotype.json").read_text())["costs"] == {"max_params": parameters}
    command += ["--global-batch-size", 12, "--peak-lr", 0.1, "--num-workers", 0, "--max-steps", 1]
    train_in_process(*command, "--init-channels", 12, "--save", "wide")
    wide = checkpoint("wide")["cost"]["parameters"]
    assert f"budget of 14,000 parameters, with {wide:,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"layers": 8}, []),
        ({"layers": 20}, ["may be over its search's budget of 5 ms"]),
        ({"network": "cifar"}, ["may be over its search's budget of 5 ms"]),
        ({"mult_adds": 601}, ["over its search's budget of 600 mult-adds, with 601"]),
    ],
    ids=str,
)
def test_a_trained_network_is_compared_with_each_limit(change, expected):
    budget = budget_record({"max_mult_adds": 600, "max_latency": 5.0}, NetworkSpec(name=""))
    sizes = {name: value for name, value in change.items() if name != "mult_adds"}
    cost = NetworkCost(10**9, 0, change.get("mult_adds", 600))
    phrases = budget_excesses({"budget": budget}, NetworkSpec(name="", **sizes), cost)
    assert all(part in phrase for part, phrase in zip(expected, phrases, strict=True))


def test_cell_slower_than_its_estimate_is_replaced_and_no_cell_is_timed_twice(monkeypatch):
    timed = []

    def clock(measure, cells, network):
        timed.append(cells)
        return 1 + 0.3 * cells.text().count("_conv_")  # Three times the table's estimate.

    def table(measure, space, network):
        return {name: [0.1 * ("_conv_" in name)] * 3 for name in space.candidates}

    monkeypatch.setattr(budgets, "measure_network", clock)
    monkeypatch.setattr(budgets, "measure_candidates", table)
    deriver = deriver_for(max_latency=3.0)
    first, again = (deriver.derive(random_scores(deriver.space, 0), final=True) for _ in range(2))
    assert first.cells == again.cells and 1 < first.costs["max_latency"] <= 3
    assert len(timed) == len(set(timed)) > 2


@pytest.mark.slow
def test_search_with_a_latency_budget_stores_its_timings_and_resumes_exactly(photos, capsys):
    flags = [*FLAGS, "--data", photos, "--space", "s2", "--final-init-channels", 16]
    message = error_message_of(capsys, search.main, *flags, "--max-latency", 0.001)
    limit = 2 * float(re.search(r"lowest possible limit is ([\d.]+\d)", message)[1])
    flags += ["--max-latency", limit, "--save"]
    search_here(*flags, "run", "--max-steps", 2)
    shutil.copytree("run", "copy")
    search_here(*flags, "run"), search_here(*flags, "copy")
    resumed, copied = (checkpoint(name)["task"] for name in ("run", "copy"))
    assert torch.equal(resumed["architecture"]["alpha"], copied["architecture"]["alpha"])
    assert resumed["budget"]["tables"] == copied["budget"]["tables"]
    assert (
        resumed["budget"]["timed"][read_jsonl("run")[-1]["genotype"]]
        == read_jsonl("run")[-1]["costs"]["max_latency"]
        <= limit
    )
    assert describe.main(["run", "--layers", "3", "--image-size", "32", "--latency"]) == 0
    assert "in onnxruntime" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "limit", ["--max-params=13000", "--max-params=18000", "--max-mult-adds=150000"]
)
@pytest.mark.parametrize("recipe", ["darts", "random"])
def test_searched_cell_meets_each_budget_at_each_seed(recipe, limit, seed, photos):
    search_here(
        *FLAGS, "--data", photos, "--recipe", recipe, limit, "--seed", seed, "--save", "run"
    )
    flag, value = limit.split("=")
    assert count_costs(resolve_arch("run").cells, "imagenet")[flag[2:].replace("-", "_")] <= int(
        value
    )
