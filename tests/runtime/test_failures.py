"""Tests that provoke real failures: dead or stuck ranks, NaNs, damaged files and full disks."""

import os
import random
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hvdarts import train
from hvdarts.models.files.storage import DamagedCheckpoint, read_raw_content, serialize
from hvdarts.runtime import checks
from hvdarts.runtime.machine import Machine
from hvdarts.training import meter
from hvdarts.training.data import TrainingData
from hvdarts.utils.errors import UsageError
from tests.ranks.patches import before_each_micro_batch
from tests.runtime.test_interruptions import FAULTY, assert_all_exited
from tests.support import (
    LAUNCHERS,
    TINY,
    TRAIN,
    WRAPPER,
    as_args,
    assert_same_run,
    checkpoint,
    error_message_of,
    folder_contents,
    launch_command,
    run,
    running_process,
    status,
    train_in_process,
    wait_until,
)

STALLED = "No progress for 3 s during step 9"
PLANTED = "On rank 1: ZeroDivisionError: a planted bug"


@pytest.fixture
def flags(photos):
    return [*TINY, "--data", photos, "--epochs", 3, "--save", "run"]


@pytest.mark.parametrize(
    ("launcher", "fault", "reason"),
    [
        ("horovodrun", "raise", PLANTED),
        pytest.param("horovodrun", "deadlock", STALLED, marks=pytest.mark.slow),
        # torch matches collectives by order, so a mismatched one makes Gloo abort instead of hang.
        ("torchrun", "hang", STALLED),
        pytest.param("torchrun", "deadlock", "", marks=pytest.mark.slow),
        pytest.param("torchrun", "raise", PLANTED, marks=pytest.mark.slow),
        *(
            pytest.param(launcher, fault, reason, marks=pytest.mark.slow)
            for launcher in LAUNCHERS
            for fault, reason in (
                ("die", "Another rank has failed or died"),
                ("freeze", "No progress for 3 s"),
                ("memory", "--global-batch-size 12 --peak-lr 0.05 --batch-size 3"),
            )
        ),
    ],
)
def test_a_failing_rank_ends_the_job_and_leaves_nothing_running(flags, launcher, fault, reason):
    flags += ["--timeout", 3, "--num-workers", 1]
    command = launch_command(2, FAULTY, fault, 9, 9, *flags, launcher=launcher)
    with running_process([*WRAPPER, *command]) as wrapper:
        wait_until(Path("seen1.txt").exists, wrapper)
        members = wrapper.children(recursive=True)
        assert wrapper.wait(120) == 1
        assert_all_exited(members)
    assert status("run")["state"] == "failed" and reason in status("run")["reason"]
    assert checkpoint("run")["epoch"] == 1
    if fault in ("raise", "die"):  # The reason quotes Gloo's or Horovod's error.
        for text in (status("run")["reason"], Path("run/log.txt").read_text()):
            assert re.search("gloo|Horovod has been shut down", text)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_slow_first_batch_and_a_slow_disk_do_not_trip_the_watchdog(flags, launcher):
    flags += ["--epochs", 1, "--timeout", 3, "--checkpoint-steps", 1]
    command = launch_command(2, FAULTY, "slow", 1, 1, *flags, launcher=launcher)
    with running_process([*WRAPPER, *command]) as wrapper:
        wait_until(Path("slow.txt").exists, wrapper)
        # Training goes on while the first checkpoint is still being written.
        wait_until(lambda: len(Path("seen0.txt").read_text().splitlines()) > 12, wrapper)
        assert not Path("run/checkpoint.pth.tar").exists()
        assert wrapper.wait(120) == 0


def test_a_nonfinite_step_is_skipped_on_all_ranks_and_five_in_a_row_fail_the_run(flags):
    output = run(
        [*WRAPPER, *launch_command(2, FAULTY, "nan", 9, 99, *flags, "--checkpoint-steps", 1)],
        expect=1,
    )
    assert (
        output.count("was skipped on all ranks") == 4
        and "5 steps in a row" in status("run")["reason"]
    )
    last, before = checkpoint("run"), checkpoint("run", "checkpoint.1.pth.tar")
    assert (last["progress"]["step"], last["state_dict"]["stem0.1.num_batches_tracked"]) == (12, 8)
    torch.testing.assert_close(last["state_dict"], before["state_dict"], rtol=0, atol=0)


def test_weights_that_overflow_are_never_saved(flags, capsys):
    message = error_message_of(
        capsys, train.main, *flags, "--peak-lr", 1e30, "--wd", 1e30, "--checkpoint-steps", 1, code=1
    )
    assert "no longer finite" in message and not Path("run/checkpoint.pth.tar").exists()


def test_out_of_memory_advice_keeps_the_global_batch_and_learning_rate(photos, monkeypatch, capsys):
    flags = ["--data", photos, "--layers", 1, "--init-channels", 2, "--image-size", 32, "--no-cuda"]
    flags += ["--batch-size", 12, "--save", "run", "--max-steps", 1]

    def greedy(batch, epoch):
        torch.empty((len(batch.images) > 6) << 55)

    monkeypatch.setattr(TrainingData, "feed", before_each_micro_batch(greedy))
    assert train.main(as_args(*flags)) == 1
    message = capsys.readouterr().err
    assert "can't allocate memory" in message and "Traceback" not in message
    train_in_process(*flags, *re.search(r"add: (.*)\. To keep", message)[1].split())
    options = checkpoint("run")["options"]
    assert (options["global_batch_size"], options["peak_lr"]) == (12, 0.01875)
    assert (options["optimizer"], options["bias_lr"]) == ("muon", 0.8)


def flip(raw, position):
    return raw[:position] + bytes([raw[position] ^ 4]) + raw[position + 1 :]


def test_a_flipped_bit_in_a_checkpoint_is_detected_or_harmless():
    content = {"weights": torch.arange(50.0), "epoch": 3}
    raw = serialize(content)
    for position in range(len(raw)):
        Path("c.pt").write_bytes(flip(raw, position))
        try:
            torch.testing.assert_close(read_raw_content(Path("c.pt")), content, rtol=0, atol=0)
            assert position >= len(raw) - 79  # The flipped bit was in the trailing checksum.
        except DamagedCheckpoint:
            pass


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:9999], lambda raw: flip(raw, random.Random(0).randrange(len(raw)))]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_last_good_one(flags, damage, capsys):
    train_in_process(*flags)
    shutil.copytree("run", "unbroken")
    latest = Path("run/checkpoint.pth.tar")
    latest.write_bytes(damage(latest.read_bytes()))
    train_in_process(*flags)
    assert "set aside as checkpoint.pth.tar.damaged" in capsys.readouterr().err
    assert_same_run("run", "unbroken")

    for path in Path("run").glob("*.pth.tar"):
        path.write_bytes(damage(path.read_bytes()))
    before = folder_contents("run")
    assert "no usable checkpoint" in error_message_of(capsys, train.main, *flags)
    assert folder_contents("run") == before


def test_a_write_that_fails_harms_no_earlier_checkpoint(flags):
    train_in_process(*flags, "--max-steps", 6)
    before = {name: raw for name, raw in folder_contents("run").items() if name.endswith(".tar")}

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "Earlier ones are unharmed" in run(
        [sys.executable, TRAIN, *flags], expect=1, preexec_fn=small_files_only
    )
    assert before.items() <= folder_contents("run").items() and status("run")["state"] == "failed"


def test_a_full_disk_harms_no_earlier_checkpoint(flags, capsys):
    Path("run").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", "run"], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        train_in_process(*flags, "--max-steps", 6)
        before = {
            name: raw for name, raw in folder_contents("run").items() if name.endswith(".tar")
        }
        Path("run/filler").write_bytes(bytes(shutil.disk_usage("run").free - 40_000))
        assert "No space left" in error_message_of(capsys, train.main, *flags, code=1)
        assert (
            before.items() <= folder_contents("run").items() and status("run")["state"] == "failed"
        )
        os.unlink("run/filler")
        train_in_process(*flags)
    finally:
        subprocess.run(["umount", "--lazy", "run"], check=True)


def test_two_jobs_cannot_share_a_folder_and_a_killed_one_leaves_no_lock(flags, capsys):
    flags += ["--epochs", 10**4]
    with running_process([sys.executable, TRAIN, *flags, "--num-workers", 1]) as first:
        wait_until(lambda: status("run").get("step"), first)
        assert "Another job is using run" in error_message_of(capsys, train.main, *flags)
        assert status("run")["pid"] == first.pid
        first.kill()
        first.wait()
        train_in_process(*flags, "--time-limit", "0s")
    assert status("run")["state"] == "stopped"


def test_too_little_shared_memory_names_dockers_flag():
    if not checks.SHARED_MEMORY.is_dir():
        pytest.skip("there is no /dev/shm")
    with pytest.raises(UsageError, match=r"--shm-size.*medium: Memory"):
        checks.check_shared_memory(Machine(torch.device("cpu"), 1, 16), 8, 10**6, 224)


def test_advice_about_a_slow_loader_is_printed_once(flags, monkeypatch, capsys):
    monkeypatch.setattr(meter, "ADVICE_SECONDS", 0)
    monkeypatch.setattr(meter, "HIGH_DATA_WAIT", 0)
    train_in_process(*flags)
    assert capsys.readouterr().err.count("hvdarts pack --raw") == 1
