"""Tests of how `hvdarts study` starts its runs under horovodrun and torchrun."""

import socket
import sys
from pathlib import Path

import pytest
from torch.distributed.run import parse_args as parse_torchrun

from hvdarts.tools.study.jobs import StudyRun
from hvdarts.tools.study.keys import COMMANDS
from hvdarts.tools.study.launching import build_command, reserved_port
from hvdarts.utils.options import option_aliases
from tests.support import HOROVODRUN, ROOT, TORCHRUN, running_process, status


@pytest.mark.parametrize("command", COMMANDS)
def test_neither_launcher_reads_a_flag_of_the_run(command, monkeypatch):
    from horovod.runner.launch import parse_args as parse_horovodrun

    # Each launcher has several flags that start with each of the three added names.
    names = [*option_aliases(COMMANDS[command]), "n", "m", "log"]
    run = StudyRun(command, dict.fromkeys(names, "x"), Path("run"))
    script = str(ROOT / f"{command}.py")
    monkeypatch.setattr(sys, "argv", build_command(run, ["horovodrun", "-np", "2"]))
    assert parse_horovodrun().command == [sys.executable, "--", script, *run.arguments]
    parsed = parse_torchrun(build_command(run, ["torchrun", "--nproc-per-node", "2"])[1:])
    assert (parsed.training_script, parsed.training_script_args) == (script, run.arguments)


def test_reserved_port_is_given_out_once_and_a_server_can_listen_on_it():
    with reserved_port() as first, reserved_port() as second:
        assert first != second
        socket.create_server(("127.0.0.1", first)).close()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [f"{HOROVODRUN} -np 2", f"{TORCHRUN} --nproc-per-node 2"])
def test_two_array_tasks_that_start_at_once_on_one_node_both_finish(photos, launcher):
    Path("study.toml").write_text(
        f'data = "{photos}"\nseeds = 2\nnum_workers = 0\ncuda = false\nnetwork = "cifar"\n'
        '[rows.A.train]\narch = "DARTS_V2"\nauxiliary = false\ninit_channels = 2\nlayers = 3\n'
        "image_size = 28\nglobal_batch_size = 32\nepochs = 1\n"
    )
    study = [sys.executable, ROOT / "cli.py", "study", "study.toml", "--launcher", launcher]
    with (
        running_process([*study, "--job", 1], "first.txt") as first,
        running_process([*study, "--job", 2], "second.txt") as second,
    ):
        assert (first.wait(900), second.wait(900)) == (0, 0)
    assert [status(f"runs/study/A/train-{seed}-0")["state"] for seed in (0, 1)] == ["finished"] * 2
