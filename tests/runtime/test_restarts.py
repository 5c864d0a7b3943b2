"""Tests with real torchrun agents: restarts, nodes that join and leave, and bad input."""

import json
import os
import signal
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from hvdarts.utils.files import try_lock
from tests.runtime.test_interruptions import FAULTY, assert_all_exited
from tests.support import (
    LOOPBACK,
    ROOT,
    TINY,
    TORCHRUN,
    TRAIN,
    WRAPPER,
    assert_each_epoch_once,
    assert_same_run,
    checkpoint,
    free_port,
    launch_command,
    run,
    running_process,
    status,
    wait_until,
)

PER_WORKER = [word for word in TINY if word not in ("--global-batch-size", 12, "--peak-lr", 0.05)]
PER_WORKER += ["--batch-size", 7, "--learning-rate", 0.02]


def torchrun_with_restarts(*command, times=3):
    return launch_command(2, "--max-restarts", times, *command, launcher="torchrun")


@pytest.mark.parametrize(
    ("wrapper", "flag", "code"),
    [
        ([], "--epochs", -signal.SIGUSR1),
        pytest.param(WRAPPER, "--data", 2, marks=pytest.mark.slow),
    ],
)
def test_bad_input_prints_one_error_and_is_not_restarted(wrapper, flag, code):
    output = run(
        [*wrapper, *torchrun_with_restarts(TRAIN, flag, "absent", "--no-cuda")], expect=code
    )
    assert output.count("error: ") == 1 and "Traceback" not in output
    assert "absent" in output.splitlines()[-1]


@pytest.mark.slow
def test_restarts_wait_for_the_folder_lock_and_equal_an_uninterrupted_run(photos):
    """Without launch.py, the agent's store still holds the previous attempt's keys at a restart."""
    flags = [*TINY, "--data", photos, "--epochs", 3]
    run(launch_command(2, TRAIN, *flags, "--save", "unbroken", launcher="torchrun"))
    Path("run").mkdir()
    command = torchrun_with_restarts(FAULTY, "die", 9, 9, *flags, "--save", "run", times=2)
    with Path("run/.lock").open("ab") as lock, running_process(command) as agent:
        assert try_lock(lock)
        wait_until(lambda: "Waiting up to" in Path("output.txt").read_text(), agent)
        lock.close()
        assert agent.wait(600) == 0, Path("output.txt").read_text()
    assert Path("run/log.txt").read_text().count("Resuming from") == 2
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_a_run_that_fails_in_its_first_steps_keeps_its_global_batch_and_learning_rate(photos):
    flags = [*PER_WORKER, "--data", photos, "--epochs", 1, "--save", "run"]
    output = run(
        [*WRAPPER, *torchrun_with_restarts(FAULTY, "raise", 3, 3, *flags, times=1)], expect=1
    )
    assert output.count("ZeroDivisionError: a planted bug") == 2  # A rank's traceback is shown.
    assert "ChildFailedError" not in output
    run(launch_command(1, TRAIN, *flags, launcher="torchrun"))
    options = checkpoint("run")["options"]
    assert (options["global_batch_size"], options["peak_lr"]) == (14, 0.04)


def read_attempts():
    """Return, for each start of the ranks in order, the number of ranks and each step's samples."""
    samples = defaultdict(lambda: defaultdict(list))
    for path in Path().glob("passes*.jsonl"):
        for line in path.read_text().split("\n")[:-1]:
            attempt, size, step, epoch, indices = json.loads(line)
            samples[attempt, size][step] += [(epoch, index) for index in indices]
    return [(size, samples[attempt, size]) for attempt, size in sorted(samples)]


def elastic_node(address, port, flags, *, is_host, node_range, last_call):
    """Return a context manager that runs one node of an elastic job: an agent with one rank.

    Ranks follow the order of the addresses, so a node with a lower `address` becomes rank 0.
    Once enough nodes have arrived, the rendezvous waits `last_call` seconds for more.
    """
    command = [*WRAPPER, TORCHRUN, "--nnodes", node_range, "--max-restarts", 6]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
    command += ["--rdzv-conf", f"is_host={is_host},last_call_timeout={last_call},read_timeout=300"]
    command += ["--local-addr", f"127.0.0.{address}", ROOT / "tests/ranks/elastic.py", *flags]
    return running_process(command, "output.txt" if is_host else f"{address}.txt")


def wait_for_steps(workers, count, process):
    """Wait until the latest attempt has `workers` ranks and has begun `count` steps."""

    def has_stepped():
        return any(size == workers and len(steps) >= count for size, steps in read_attempts()[-1:])

    wait_until(has_stepped, process)


def assert_each_sample_once(steps_by_attempt, epochs):
    """Check that every epoch saw every sample once. Of a repeated step, the last try counts."""
    kept = {step: seen for steps in steps_by_attempt for step, seen in steps.items()}
    assert Counter(pair for seen in kept.values() for pair in seen) == Counter(
        (epoch, index) for epoch in range(epochs) for index in range(63)
    )
    assert_each_epoch_once("run", epochs)


@pytest.mark.slow
def test_an_elastic_run_restarts_on_two_nodes_when_one_joins_and_loses_no_step(photos):
    epochs = 3
    flags = [*PER_WORKER, "--data", photos, "--epochs", epochs, "--save", "run", "--layers", 1]
    node = partial(elastic_node, port=free_port(), flags=flags, node_range="1:2", last_call=1)
    with node(2, is_host=True) as first:
        wait_for_steps(1, 1, first)
        with node(1, is_host=False) as second:
            wait_for_steps(2, 1, first)
            Path("hurry").touch()
            assert (first.wait(600), second.wait(120)) == (0, 0)

    sizes, steps = zip(*read_attempts(), strict=True)
    assert sizes == (1, 2) and min(steps[1]) == max(steps[0]) + 1
    assert_each_sample_once(steps, epochs)
    options = checkpoint("run")["options"]
    assert (options["global_batch_size"], options["peak_lr"]) == (7, 0.02)


@pytest.mark.slow
def test_an_elastic_run_continues_while_nodes_join_die_and_are_preempted(photos):
    epochs, port = 30, free_port()
    flags = [*PER_WORKER, "--data", photos, "--epochs", epochs, "--save", "run"]

    def node(address, host=False):
        process = elastic_node(address, port, flags, is_host=host, node_range="2:3", last_call=10)
        return nodes.enter_context(process)

    def await_steps_on(workers):
        wait_for_steps(workers, 4, first)

    with ExitStack() as nodes:
        first, second = node(4, host=True), node(3)
        await_steps_on(2)
        third = node(2)
        await_steps_on(3)
        members = third.children(recursive=True)
        assert status("run")["pid"] in [member.pid for member in members]
        third.children()[0].kill()  # Only the agent.
        assert_all_exited(members)
        await_steps_on(2)
        fourth = node(1)
        await_steps_on(3)
        fourth.terminate()  # A notice of pre-emption.
        assert fourth.wait(120) == 75
        await_steps_on(2)
        Path("hurry").touch()
        assert (third.wait(120), first.wait(600), second.wait(120)) == (1, 0, 0)

    sizes, steps = zip(*read_attempts(), strict=True)
    assert sizes == (2, 3, 2, 3, 2)
    lost = [max(before) + 1 - min(after) for before, after in pairwise(steps)]
    assert lost[0] == lost[2] == lost[3] == 0 and lost[1] < 12  # An epoch, and its save.
    assert_each_sample_once(steps, epochs)
    options = checkpoint("run")["options"]
    assert (options["global_batch_size"], options["peak_lr"]) == (14, 0.04)


@pytest.mark.slow
def test_the_trainjobs_command_gives_each_node_the_same_exit_code(photos):
    _, job = yaml.safe_load_all((ROOT / "scripts/trainjob.yaml").read_text())
    command = [w.replace("/opt/hvdarts", str(ROOT)) for w in job["spec"]["trainer"]["command"]]
    command += [*TINY, "--data", photos, "--epochs", 10**4, "--save", "run"]

    def codes(*flags, action=None):
        # What Kubeflow gives each pod.
        env = os.environ | {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1"}
        env |= {"PET_MASTER_ADDR": LOOPBACK[1], "PET_MASTER_PORT": str(free_port())}
        env["PATH"] = f"{TORCHRUN.parent}:{env['PATH']}"
        with (
            running_process([*command, *flags], env=env | {"PET_NODE_RANK": "0"}) as first,
            running_process(
                [*command, *flags], "second.txt", env=env | {"PET_NODE_RANK": "1"}
            ) as second,
        ):
            if action:
                wait_until(lambda: status("run").get("state") == "running", first)
                action(second)
            return first.wait(240), second.wait(120)

    assert codes("--val-dir", "absent") == (2, 2)
    for log in ("output.txt", "second.txt"):
        (line,) = Path(log).read_text().splitlines()
        assert line.startswith("error: ") and "absent" in line
    assert codes(action=lambda pod: pod.terminate()) == (75, 75)
    assert codes("--time-limit", "0s") == (75, 75)
    assert codes("--max-steps", status("run")["step"] + 1) == (0, 0)
