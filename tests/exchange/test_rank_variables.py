"""Tests of ranks that connect through RANK, WORLD_SIZE and MASTER_ADDR, without torchrun."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from hvdarts import train
from hvdarts.exchange import launcher
from tests.support import TINY, TRAIN, error_message_of, free_port, run, running_process, status

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(launcher, "_uses_torch_variables", threading.Event())
    return os.environ


@pytest.mark.parametrize(
    ("given", "rank_and_size"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", **MASTER}, ("1", "2")),
        ({**SRUN, **MASTER}, ("3", "4")),
        ({**SRUN, **MASTER, "WORLD_SIZE": "4", "RANK": "0"}, ("3", "4")),
        ({**SRUN, **MASTER, "WORLD_SIZE": "32", "RANK": "25"}, ("25", "32")),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", **MASTER}, ("1", "2")),
        ({**SRUN, **MASTER, "HVDARTS_RENDEZVOUS": "127.0.0.1:1"}, None),
        ({"HOROVOD_SIZE": "2", "RANK": "1", "WORLD_SIZE": "2", **MASTER}, None),
        ({"RANK": "0", "WORLD_SIZE": "1", **MASTER}, None),
        (SRUN, None),
    ],
)
def test_environment_decides_whether_ranks_connect_at_master_addr(env, given, rank_and_size):
    env.update(given)
    joins = launcher.adopt_torch_variables()
    assert ((env["RANK"], env["WORLD_SIZE"]) if joins else None) == rank_and_size


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"WORLD_SIZE": "2", **MASTER}, "lacks RANK"),
        ({"RANK": "1", **MASTER}, "lacks WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "lacks MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "2", "WORLD_SIZE": "2", **MASTER}, "below WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "two", **MASTER}, "WORLD_SIZE is not a whole number"),
    ],
)
def test_incomplete_rank_variables_are_refused_instead_of_training_alone(env, capsys, given, fault):
    env.update(given)
    assert fault in error_message_of(capsys, train.main, *TINY)


@pytest.mark.parametrize(
    ("has_terminal", "shell", "tasks"),
    [
        (True, "set -m; {}; true", 0),  # srun --pty bash: an interactive shell has job control.
        (True, "{}; true", 4),  # srun --pty script.sh
        (True, "exec {}", 4),  # srun --pty python
        (False, "set -m; {}; true", 4),  # A further srun, which inherits SLURM_PTY_PORT.
    ],
)
def test_only_a_command_typed_into_a_slurm_shell_runs_alone(has_terminal, shell, tasks):
    Path("count.py").write_text(
        "from hvdarts.exchange.launcher import launched_tasks\nprint(launched_tasks()[1])"
    )
    script = "export SLURM_TASK_PID=$$; " + shell.format(f"{sys.executable} count.py")
    env = os.environ | SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    output = subprocess.check_output(
        ["bash", "-c", script], env=env, start_new_session=has_terminal
    )
    assert int(output) == tasks


def test_advice_names_every_inherited_variable_that_counts_tasks(env):
    env.update(SRUN, PMI_SIZE="4")
    assert launcher.single_process_advice().endswith("unset PMI_SIZE SLURM_STEP_NUM_TASKS")


def test_local_rank_flag_is_moved_into_the_environment(env):
    assert launcher.strip_local_rank_flag(["--local-rank=1"]) == ["--local-rank=1"]
    env["RANK"] = "3"
    for flag in (["--local-rank=1"], ["--local_rank", "1"]):
        assert launcher.strip_local_rank_flag([*flag, "--seed", "1"]) == ["--seed", "1"]
    assert env["LOCAL_RANK"] == "1"


def test_processes_with_only_rank_variables_train_together(photos):
    flags = [*TINY, "--data", photos, "--max-steps", 2, "--num-workers", 0]
    shared = os.environ | MASTER | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                running_process(
                    [sys.executable, TRAIN, *flags, "--save", f"run{rank}"],
                    f"output{rank}.txt",
                    env=shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
                )
            )
            for rank in (0, 1)
        ]
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert "= 2 worker(s)" in Path("run0/log.txt").read_text()
    assert status("run0")["step"] == 2 and not Path("run1").exists()


@pytest.mark.slow
def test_torch_distributed_launch_starts_a_two_rank_run(photos):
    launch = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node", 2]
    flags = [*TINY, "--data", photos, "--max-steps", 1]
    assert "on 2 workers" in run([*launch, "--master-port", free_port(), TRAIN, *flags])
