"""Tests of the default all-reduce exchange and the flat optimizer."""

from pathlib import Path

import pytest
import torch

from hvdarts.exchange import slurm
from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from hvdarts.exchange.sync import AllReduce
from hvdarts.exchange.world import World
from tests.exchange.toys import small_network
from tests.ranks.patches import frozen_batch_norm
from tests.support import (
    LAUNCHERS,
    ROOT,
    TINY,
    checkpoint,
    launch_command,
    read_jsonl,
    run,
    train_in_process,
)

GRADIENT_CHECKS = ROOT / "tests/ranks/gradients.py"


def test_two_ranks_average_clip_and_resume_as_numpy_does(two_ranks):
    errors, _ = two_ranks([["script", GRADIENT_CHECKS]])
    assert errors == [None]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_three_ranks_average_clip_and_resume_as_numpy_does(launcher):
    assert run(launch_command(3, GRADIENT_CHECKS, launcher=launcher)).count("all checks ran") == 3


def test_accumulation_and_uneven_shares_equal_the_larger_batch(photos, two_ranks):
    flags = [*TINY, "--data", photos, "--global-batch-size", 13, "--epochs", 2]
    with frozen_batch_norm():
        train_in_process(*flags, "--save", "one")
    split = ["frozen-batch-norm", "train", *flags, "--batch-size", 3]
    errors, _ = two_ranks(
        [[*split, "--save", "passes"], [*split, "--save", "half", "--fp16-allreduce"]]
    )
    assert errors == [None, None] and "2 or 3 micro-batch(es)" in Path("passes/log.txt").read_text()
    whole = checkpoint("one")["state_dict"]
    assert read_jsonl("one")[1]["train_loss"] != read_jsonl("one")[0]["train_loss"]
    torch.testing.assert_close(checkpoint("passes")["state_dict"], whole, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(checkpoint("half")["state_dict"], whole, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", lambda groups: torch.optim.SGD(groups, 0.1, 0.9, nesterov=True)),
        ("adam", lambda groups: torch.optim.Adam(groups, 0.1)),
        ("adamw", lambda groups: torch.optim.AdamW(groups, 0.1)),
    ],
)
def test_flat_optimizer_matches_torch_across_a_save(name, reference):
    settings = OptimizerSettings(optimizer=name, nesterov=True, weight_decay=0.1, grad_clip=1)
    ours, theirs = small_network(), small_network()
    flat = FlatNetwork(ours, lambda _, parameter: ParameterGroup(has_decay=parameter.ndim > 1))
    optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
    plain = reference(
        [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    )
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            b.grad = a.grad.copy_(torch.randn(a.shape)).clone()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        plain.step()
        optimizer.step(LrSetting(0.1), optimizer.compute_gradient_norm(LrSetting(0.1)))
        saved = optimizer.state_dict()
        torch.testing.assert_close(saved["state"], plain.state_dict()["state"])
        optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_nonfinite_batch_norm_statistics_skip_a_step_even_with_a_frozen_backbone():
    flat = FlatNetwork(
        small_network(), lambda name, _: ParameterGroup(is_head=name.startswith("2."))
    )
    exchange = AllReduce(World(), flat, OptimizerSettings())
    exchange.begin_step()
    flat.statistics[0] = float("inf")
    assert not exchange.step(LrSetting(0.1, head_only=True), ControlFlags()).applied
    assert flat.statistics.isfinite().all()


def test_slurm_tasks_get_the_rank_variables_that_horovodrun_would_set():
    env = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1,2", "SLURM_NODEID": "3"}
    assert slurm.horovod_rank_variables(env | {"SLURM_LOCALID": "1", "SLURM_PROCID": "6"}) == {
        "HOROVOD_RANK": 6,
        "HOROVOD_SIZE": 7,
        "HOROVOD_LOCAL_RANK": 1,
        "HOROVOD_LOCAL_SIZE": 2,
        "HOROVOD_CROSS_RANK": 2,
        "HOROVOD_CROSS_SIZE": 3,
    }
