"""Ranks that only torch's environment variables describe."""

import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from hvdarts import train
from hvdarts.exchange import launcher
from tests.support import TINY, TRAIN, free_port, refusal, run, started, status

MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(launcher, "_adopted", threading.Event())
    return os.environ


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", **MEETING}, ("1", "2")),
        ({**SRUN, **MEETING}, ("3", "4")),
        ({**SRUN, **MEETING, "WORLD_SIZE": "4", "RANK": "0"}, ("3", "4")),
        ({**SRUN, **MEETING, "WORLD_SIZE": "32", "RANK": "25"}, ("25", "32")),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", **MEETING}, ("1", "2")),
        ({**SRUN, **MEETING, "HVDARTS_RENDEZVOUS": "127.0.0.1:1"}, None),
        ({"HOROVOD_SIZE": "2", "RANK": "1", "WORLD_SIZE": "2", **MEETING}, None),
        ({"RANK": "0", "WORLD_SIZE": "1", **MEETING}, None),
        (SRUN, None),
    ],
)
def test_who_meets_at_master_addr(env, given, place):
    env.update(given)
    joins = launcher.adopt_torch_variables()
    assert ((env["RANK"], env["WORLD_SIZE"]) if joins else None) == place


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"WORLD_SIZE": "2", **MEETING}, "lacks RANK"),
        ({"RANK": "1", **MEETING}, "lacks WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "lacks MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "2", "WORLD_SIZE": "2", **MEETING}, "below WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "two", **MEETING}, "WORLD_SIZE is no whole number"),
    ],
)
def test_a_rank_that_cannot_join_does_not_train_alone(env, capsys, given, fault):
    env.update(given)
    assert fault in refusal(capsys, train.main, *TINY)


def test_the_flag_for_the_local_rank_becomes_the_variable(env):
    assert launcher.without_local_rank(["--local-rank=1"]) == ["--local-rank=1"]
    env["RANK"] = "3"
    for flag in (["--local-rank=1"], ["--local_rank", "1"]):
        assert launcher.without_local_rank([*flag, "--seed", "1"]) == ["--seed", "1"]
    assert env["LOCAL_RANK"] == "1"


def test_plain_processes_join(photos):
    flags = [*TINY, "--data", photos, "--max-steps", 2, "--num-workers", 0]
    shared = os.environ | MEETING | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    [sys.executable, TRAIN, *flags, "--save", f"run{rank}"],
                    f"output{rank}.txt",
                    env=shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
                )
            )
            for rank in (0, 1)
        ]
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert "= 2 worker(s)" in Path("output0.txt").read_text()
    assert status("run0")["step"] == 2 and not Path("run1").exists()


@pytest.mark.slow
def test_the_older_launcher_of_torch_joins(photos):
    launch = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node", 2]
    flags = [*TINY, "--data", photos, "--max-steps", 1]
    assert "= 2 worker(s)" in run([*launch, "--master-port", free_port(), TRAIN, *flags])
