"""Tests that kill, signal or stop real processes. A resumed run must equal an uninterrupted one."""

import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import (
    ROOT,
    TINY,
    TRAIN,
    WRAPPER,
    as_args,
    assert_each_epoch_once,
    assert_same_run,
    checkpoint,
    launch_command,
    read_jsonl,
    run,
    running_process,
    status,
    train_in_process,
    wait_until,
)

FAULTY = ROOT / "tests/ranks/faulty.py"


def job_processes(process):
    """Return the job's rank processes in rank order, and a list of all its processes."""
    members, ranks = [process, *process.children(recursive=True)], {}
    for member in members:
        with suppress(psutil.Error):
            if str(TRAIN) in member.cmdline()[1:3]:  # Parents come before their loader workers.
                env = member.environ()
                ranks.setdefault(env.get("HOROVOD_RANK", env.get("RANK")), member)
    return [ranks[rank] for rank in sorted(ranks)], members


def send_signal(members, number):
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def assert_all_exited(members):
    def alive(member):
        with suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, members)), seconds=30)


# Each function takes the wrapper process, the rank processes and all processes of the job.
STOPS = {
    "SIGTERM to the wrapper": lambda wrapper, ranks, everyone: send_signal(
        [wrapper], signal.SIGTERM
    ),
    "SIGINT to the wrapper": lambda wrapper, ranks, everyone: send_signal([wrapper], signal.SIGINT),
    "SIGTERM to the launcher": lambda wrapper, ranks, everyone: send_signal(
        everyone[1:2], signal.SIGTERM
    ),
    "SIGINT to the launcher": lambda wrapper, ranks, everyone: send_signal(
        everyone[1:2], signal.SIGINT
    ),
    "SIGTERM to a rank": lambda wrapper, ranks, everyone: send_signal(ranks[-1:], signal.SIGTERM),
    "SIGINT to a rank": lambda wrapper, ranks, everyone: send_signal(ranks[-1:], signal.SIGINT),
    "SIGUSR1 to a rank": lambda wrapper, ranks, everyone: send_signal(ranks[-1:], signal.SIGUSR1),
    "SIGTERM to all": lambda wrapper, ranks, everyone: send_signal(everyone, signal.SIGTERM),
    "SIGINT to all": lambda wrapper, ranks, everyone: send_signal(everyone, signal.SIGINT),
    "the STOP file": lambda wrapper, ranks, everyone: Path("run/STOP").touch(),
}
KILLS = {
    "all": lambda wrapper, ranks, everyone: send_signal(everyone, signal.SIGKILL),
    "rank 0": lambda wrapper, ranks, everyone: send_signal(ranks[:1], signal.SIGKILL),
    "the last rank": lambda wrapper, ranks, everyone: send_signal(ranks[-1:], signal.SIGKILL),
}


def interrupt(command, action, delay):
    """Start the job, wait for a save, call `action` after `delay` s, and return the exit
    code.
    """
    before = status("run")
    with running_process([*WRAPPER, *command]) as wrapper:

        def has_saved():
            now = status("run")
            return now.get("pid") != before.get("pid") and now["step"] > before.get("step", 0)

        wait_until(has_saved, wrapper)
        ranks, everyone = job_processes(wrapper)
        time.sleep(delay)
        action(wrapper, ranks, everyone)
        code = wrapper.wait(120)
        assert_all_exited(everyone)
    return code


def kill_and_stop(command, kills, stops, seed):
    """Start the job repeatedly: kill it `kills` times, then stop it in each way in `stops`."""
    rng = random.Random(seed)
    for i in range(kills):
        assert interrupt(command, list(KILLS.values())[i % 3], rng.uniform(0, 0.2)) not in (0, 75)
        assert status("run")["state"] == ("failed" if i % 3 else "running")
    for stop in stops:
        code = interrupt(command, STOPS[stop], rng.uniform(0, 0.1))
        assert code == 75, Path("output.txt").read_text()
        assert status("run")["state"] == "stopped"
        assert status("run")["step"] == checkpoint("run")["progress"]["step"]
    Path("run/STOP").touch()  # A STOP file from before a launch must not stop that launch.


def test_a_run_resumed_after_a_kill_and_a_sigterm_is_bit_identical(photos, two_ranks):
    flags = [*TINY, "--data", photos, "--epochs", 6]
    interrupted = [*flags, "--save", "run", "--checkpoint-steps", 2, "--num-workers", 1]
    kill_and_stop(launch_command(2, TRAIN, *interrupted), 1, ["SIGTERM to the wrapper"], seed=2)
    errors, _ = two_ranks([["train", *interrupted], ["train", *flags, "--save", "unbroken"]])
    assert errors == [None, None] and status("run")["state"] == "finished"
    assert_same_run("run", "unbroken")
    assert not list(Path("run").glob(".*partial"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("python", 1), ("horovodrun", 2), ("horovodrun", 3), ("torchrun", 2)]
)
def test_a_run_resumed_after_every_kind_of_kill_and_signal_is_bit_identical(photos, name, ranks):
    kills = 5
    launcher = launch_command(ranks, launcher=name) if ranks > 1 else [sys.executable]
    flags = [*TINY, "--data", photos, "--epochs", 3 * (kills + len(STOPS)), "--num-workers", 1]
    run([*launcher, TRAIN, *flags, "--save", "unbroken"])
    command = [*launcher, TRAIN, *flags, "--save", "run", "--checkpoint-steps", 2]
    kill_and_stop(command, kills, STOPS, seed=ranks)
    run([*WRAPPER, *command])
    assert_same_run("run", "unbroken")
    assert not list(Path("run").glob(".*partial"))


@pytest.mark.slow
def test_a_run_killed_fifty_times_even_during_saves_is_bit_identical(photos):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tests.support",
            "hvdarts.training.trainer",
            "hvdarts.training.classification",
            "torch._dynamo",
        ]
    )
    flags = as_args(*TINY, "--data", photos, "--epochs", 40, "--checkpoint-steps", 1)
    train_in_process(*flags, "--save", "unbroken")
    rng, during_saves = random.Random(0), 0
    for kill in range(50):
        process = context.Process(
            target=train_in_process, args=(*flags, "--save", Path("run").absolute())
        )
        process.start()
        wait_until(lambda: status("run").get("pid") == process.pid)  # noqa: B023
        if kill % 10 == 8:  # On a slow host, the short waits alone never outlast a validation.
            wait_until(lambda: status("run")["step"] >= kill)  # noqa: B023
        time.sleep(rng.uniform(0, 0.25))
        deadline = time.monotonic() + 5
        while kill % 2 and time.monotonic() < deadline:
            if any(name.endswith(f"pth.tar.{process.pid}.partial") for name in os.listdir("run")):
                break
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += bool(list(Path("run").glob(".*.pth.tar.*.partial")))
    assert during_saves >= 3 and status("run")["state"] == "running" and status("run")["step"] > 12
    print(f"{during_saves} of 50 kills left a half-written checkpoint")
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_resuming_with_other_worker_counts_sees_each_sample_once(photos):
    flags = [word for word in TINY if word not in ("--global-batch-size", 12, "--peak-lr", 0.05)]
    flags += [
        *("--recipe", "msr-darts"),
        "--data",
        photos,
        "--epochs",
        2,
        "--save",
        "run",
        "--batch-size",
        5,
        "--learning-rate",
        0.02,
    ]
    run(launch_command(2, FAULTY, "none", 0, 0, *flags, "--max-steps", 2))
    run(launch_command(3, FAULTY, "none", 0, 0, *flags, "--max-steps", 4))
    run([sys.executable, FAULTY, "none", 0, 0, *flags])
    seen = Counter(
        line for rank in range(3) for line in Path(f"seen{rank}.txt").read_text().splitlines()
    )
    assert seen == Counter(f"{epoch} {index}" for epoch in range(2) for index in range(63))
    options = checkpoint("run")["options"]
    assert (options["global_batch_size"], options["peak_lr"], options["warmup_from"]) == (
        10,
        0.04,
        0.5,
    )
    assert_each_epoch_once("run", 2)


def test_a_run_stopped_during_validation_resumes_with_that_validation(photos):
    flags = [*TINY, "--data", photos, "--epochs", 1]
    train_in_process(*flags, "--save", "unbroken")
    with running_process(
        [*WRAPPER, sys.executable, FAULTY, "slow-validation", 0, 0, *flags, "--save", "run"]
    ) as wrapper:
        wait_until(Path("slow.txt").exists, wrapper)
        wrapper.terminate()
        assert wrapper.wait(60) == 75
    assert read_jsonl("run") == [] and checkpoint("run")["progress"]["cursor"] == 63
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "unbroken")


def test_time_limits_stop_the_run_and_checkpoint_minutes_saves_it(photos, monkeypatch, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 10**4, "--save", "run"]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train_in_process(*flags, "--time-limit", "0s")
    assert (status("run")["state"], status("run")["reason"], status("run")["step"]) == (
        "stopped",
        "the time limit",
        1,
    )
    assert "REQUEUED" in capsys.readouterr().err
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    train_in_process(*flags)
    assert status("run")["step"] == 2 and "REQUEUED" not in capsys.readouterr().err
    monkeypatch.delenv("SLURM_JOB_END_TIME")
    train_in_process(*flags, "--max-steps", 5, "--checkpoint-minutes", 1e-9)
    assert checkpoint("run", "checkpoint.1.pth.tar")["progress"]["step"] in (3, 4)
