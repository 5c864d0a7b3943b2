"""Tests that the torch.distributed backend (torchrun) gives the same results as Horovod."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import (
    ROOT,
    TINY,
    assert_each_epoch_once,
    checkpoint,
    launch_command,
    run,
    run_many,
)

VARIANTS = {
    "plain": [],
    "passes": ["--batch-size", 4, "--fp16-allreduce", "--max-steps", 2],
    "sparse": ["--exchange", "overlap", "--codec", "topk", "--local-steps", 1, "--max-steps", 3],
    "server": ["--exchange", "server", "--max-steps", 2],
}


def assert_launchers_agree(photos, runners):
    """Check that two launchers give the same runs, and that the second resumes the first's.

    `runners` maps each launcher's name, in order, to a function that runs commands on two ranks.
    """
    first, second = runners

    def train(save, *flags):
        return ["train", *TINY, "--data", photos, "--epochs", 1, "--save", save, *flags]

    def launch(name, moved):
        model = ["--checkpoint", f"{name}-plain/checkpoint.pth.tar", "--data", photos, "--no-cuda"]
        commands = [train(f"{name}-{variant}", *flags) for variant, flags in VARIANTS.items()]
        commands += [["infer", *model, "--output", f"{name}.json"], moved]
        if name == "torchrun":
            commands += [["check", "--no-cuda", "--no-self-test"]]
        (*errors, adasum_error), output = runners[name]([*commands, train("never", "--use-adasum")])
        assert not any(errors) and "--use-adasum" in adasum_error
        output += Path(f"{name}-plain/log.txt").read_text()  # Only the log names the backend.
        signs = ("under torchrun" in output, "All checks passed" in output, "Horovod" not in output)
        assert set(signs) == {name == "torchrun"}
        return json.loads(Path(f"{name}.json").read_text())

    scores = launch(first, ["stop-at", 2, *train("moved")])
    assert checkpoint("moved")["progress"]["cursor"] == 2 * 12
    again = launch(second, train("moved"))
    assert (again["top1"], again["loss"]) == pytest.approx((scores["top1"], scores["loss"]))
    for pair in [
        ("moved", f"{first}-plain"),
        *((f"{first}-{f}", f"{second}-{f}") for f in VARIANTS),
    ]:
        torch.testing.assert_close(*(checkpoint(name)["state_dict"] for name in pair))
    assert_each_epoch_once("moved", 1)


@pytest.mark.slow
def test_horovodrun_matches_torchrun_and_resumes_its_run(photos, two_ranks):
    torchrun = partial(run_many, 2, launcher="torchrun")
    assert_launchers_agree(photos, {"torchrun": torchrun, "horovodrun": two_ranks})


@pytest.mark.slow
def test_torchrun_matches_horovodrun_and_resumes_its_run(photos):
    runners = {name: partial(run_many, 2, launcher=name) for name in ("horovodrun", "torchrun")}
    assert_launchers_agree(photos, runners)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_methods_match_worked_examples_and_synchronous_sgd_under_torchrun(ranks):
    output = run(launch_command(ranks, ROOT / "tests/ranks/methods.py", launcher="torchrun"))
    assert output.count("all checks ran") == ranks


def test_a_rank_that_waits_for_the_device_names_a_dead_peer():
    command = launch_command(2, ROOT / "tests/ranks/lost_peer.py", launcher="torchrun")
    assert "Rank 1 is gone" in run(command, seconds=120)
