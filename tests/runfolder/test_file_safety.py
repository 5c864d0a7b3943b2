"""Tests that a run never overwrites other files, and stays resumable when data or storage fails."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from hvdarts import infer, train
from hvdarts.loaders.files import retrying
from hvdarts.loaders.files.source import FileStore
from hvdarts.runtime.stopping import SIGNALS
from hvdarts.training.data import TrainingData
from tests.ranks.patches import before_each_micro_batch
from tests.support import (
    FIXTURES,
    TINY,
    assert_same_run,
    checkpoint,
    error_message_of,
    folder_contents,
    read_jsonl,
    status,
    train_in_process,
    write_photos,
)

QUICK = [*TINY, "--layers", 1, "--num-workers", 0, "--epochs", 2]


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    """Restore the signal handlers that a run in this process installs."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def before_micro_batch(monkeypatch, number, action):
    """Call `action` just before the training micro-batch with this number, counted from 1."""
    counter = iter(range(1, 999))
    watch = before_each_micro_batch(lambda *_: next(counter) == number and action())
    monkeypatch.setattr(TrainingData, "feed", watch)


@pytest.mark.parametrize("other_files", [{}, {".lock": b""}])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, b"mine") for name in ("config.toml", "metrics.jsonl", "train_acc.txt")),
        ("status.json", b'{"version": 1, "state": "finished"}'),
        ("log.txt", b"2026-01-05 10:00:00 Epoch 1/9 done: all that is left of an earlier run"),
    ],
)
def test_a_folder_with_the_users_own_files_is_refused_untouched(
    photos, name, content, other_files, capsys
):
    Path("job").mkdir()
    files = {name: content} | other_files
    for file in files:
        Path("job", file).write_bytes(files[file])
    assert name in error_message_of(capsys, train.main, *QUICK, "--data", photos, "--save", "job")
    assert folder_contents("job") == files


def test_a_copied_checkpoint_does_not_make_the_users_files_a_runs(trained, photos, capsys):
    Path("job").mkdir()
    shutil.copy(trained, "job")
    Path("job/config.toml").write_text("# mine")
    before = folder_contents("job")
    flags = ["--resume", "--data", photos, "--save", "job"]
    assert "your config.toml" in error_message_of(capsys, train.main, *flags)
    assert folder_contents("job") == before


def test_job_script_shell_output_and_checkpoint_copies_survive_a_run(photos):
    Path("job").mkdir()
    user_files = {"job.sh": b"#!/bin/sh", ".video.2.partial": b"x", "slurm-1.out": b""}
    for name, content in user_files.items():
        Path("job", name).write_bytes(content)
    with open("job/log.txt", "a") as shell_output:
        train_in_process(*QUICK, "--data", photos, "--save", "job")
        assert os.path.samestat(os.fstat(shell_output.fileno()), os.stat("job/log.txt"))
    shutil.copy("job/checkpoint.pth.tar", "job/checkpoint.100.pth.tar")
    train_in_process(*QUICK, "--data", photos, "--save", "job", "--epochs", 3)
    assert user_files.items() <= folder_contents("job").items()
    assert checkpoint("job", "checkpoint.100.pth.tar")["epoch"] == 2


def test_rotation_deletes_its_own_surplus_but_no_file_of_the_users(photos):
    flags = [*QUICK, "--data", photos, "--save", "run", "--checkpoint-format", "{exp}/{epoch}.pt"]
    for steps in (1, 2, 3):
        train_in_process(*flags, "--max-steps", steps, "--keep-checkpoints", 3)
    assert Path("run/checkpoint.2.pth.tar").exists()
    shutil.copy("run/checkpoint.pth.tar", "run/checkpoint.3.pth.tar")
    Path("run/2.pt").write_bytes(b"PK and then something of mine")
    train_in_process(*flags, "--keep-checkpoints", 2)
    assert not Path("run/checkpoint.2.pth.tar").exists()
    assert checkpoint("run", "checkpoint.3.pth.tar")["progress"]["step"] == 3
    assert b"PK and then something of mine" in folder_contents("run").values()


def test_run_that_dies_while_it_opens_its_folder_can_start_again(photos, monkeypatch, capsys):
    def fail(*_):
        raise OSError(28, "No space left on device")

    flags = [*QUICK, "--data", photos, "--save", "run", "--max-steps", 1]
    with monkeypatch.context() as patch:
        patch.setattr("hvdarts.runfolder.folder.truncate_step_rows", fail)
        assert "No space" in error_message_of(capsys, train.main, *flags)
    assert Path("run/config.toml").exists()
    train_in_process(*flags)


def test_output_flag_never_replaces_an_input_or_a_run_file(trained, photos, capsys):
    shutil.copytree(trained.parent, "run")
    flags = ["--checkpoint", "run/checkpoint.pth.tar", "--no-cuda", "--overwrite"]
    Path("run/.lock").unlink()  # As after cp run/* elsewhere.
    before = folder_contents("run")
    for more in (
        ["--data", photos, "--output", "run/status.json"],
        ["--data", photos, "--output", "run/test.json"],  # The run would delete it.
        [photos / "val/ant", "--output", "run/metrics.jsonl"],
    ):
        assert "belongs to a run" in error_message_of(capsys, infer.main, *flags, *more)
    assert folder_contents("run") == before
    Path("cell.json").write_text("{}")
    more = ["--data", photos, "--arch", "cell.json", "--output", "./cell.json"]
    assert "is an input" in error_message_of(capsys, infer.main, *flags, *more)


def test_epoch_checkpoints_are_resumed_by_their_run_and_protected_from_others(photos, capsys):
    flags = [*QUICK, "--data", photos, "--checkpoint-format", "kept/epoch-{epoch}.pth.tar"]
    train_in_process(*flags, "--save", "first")
    before = folder_contents("kept")
    for second in ([], ["--resume", "kept/epoch-1.pth.tar"]):
        assert "not this run's" in error_message_of(
            capsys, train.main, *flags, "--save", "second", *second
        )
    assert folder_contents("kept") == before and not Path("second").exists()
    shutil.rmtree("first")  # The run itself finds them again.
    train_in_process(*flags, "--save", "first", "--epochs", 3)
    assert "Resuming from kept/epoch-2" in capsys.readouterr().out
    assert checkpoint("kept", "epoch-3.pth.tar")["epoch"] == 3 and len(folder_contents("kept")) == 3


def test_a_job_whose_folder_is_replaced_leaves_the_new_one_alone(photos, monkeypatch, capsys):
    def replace_folder():
        os.rename("run", "moved")
        Path("run").mkdir()
        Path("run/.lock").touch()

    monkeypatch.setattr("hvdarts.runfolder.folder.LOCK_CHECK_SECONDS", 0)
    before_micro_batch(monkeypatch, 3, replace_folder)
    flags = [*QUICK, "--data", photos, "--save", "run"]
    assert "replaced while this job ran" in error_message_of(capsys, train.main, *flags, code=1)
    assert folder_contents("run") == {".lock": b""}


def test_too_many_damaged_images_stop_the_run_and_the_suggested_fix_resumes_it(capsys):
    data = write_photos(Path("data"), counts=(21, 4))
    broken = sorted(data.glob("val/*/00.jpg"))
    for path in broken:
        path.write_bytes(b"")
    flags = [*QUICK, "--data", data, "--save", "run", "--max-damaged", 5]
    message = error_message_of(capsys, train.main, *flags, code=1)
    assert "of 12 val images" in message and "--accept-changed-data" in message
    assert (status("run")["state"], checkpoint("run")["progress"]["step"]) == ("failed", 6)
    assert not Path("run/model_best.pth.tar").exists()
    for path in broken:
        path.unlink()
    assert "--accept-changed-data" in error_message_of(capsys, train.main, *flags)
    train_in_process(*flags, "--accept-changed-data")
    (change,) = checkpoint("run")["provenance"]["history"]["items"]
    assert "at step 6" in change and "12 validation images before" in change
    assert change[11:] in capsys.readouterr().err
    assert [row["val_images"] for row in read_jsonl("run")] == [9, 9]


def test_storage_outage_is_waited_for_or_stops_the_run_with_exact_resume(monkeypatch, capsys):
    flags = [*QUICK, "--data", write_photos(Path("data")), "--timeout", 8]
    train_in_process(*flags, "--save", "unbroken")
    with monkeypatch.context() as patch:
        before_micro_batch(patch, 3, lambda: os.rename("data", "away"))
        patch.setattr(retrying, "time", type("Clock", (), {"monotonic": float}))
        retrying.time.sleep = lambda _: os.rename("away", "data")
        train_in_process(*flags, "--save", "patient")
    assert_same_run("patient", "unbroken")

    monkeypatch.setattr("hvdarts.loaders.batches.worker.MAX_RETRY_SECONDS", 0.01)
    for folder, number in (("training", 3), ("validating", 6)):
        with monkeypatch.context() as patch:
            before_micro_batch(patch, number, lambda: os.rename("data", "away"))
            assert "is saved" in error_message_of(
                capsys, train.main, *flags, "--save", folder, code=1
            )
        assert (status(folder)["state"], status(folder)["step"]) == ("stopped", number)
        os.rename("away", "data")
        train_in_process(*flags, "--save", folder)
        assert_same_run(folder, "unbroken")
    assert not list(Path().glob("*/damaged.tsv"))


def test_missing_file_counts_as_damaged_but_an_io_error_stops_the_run(photos, monkeypatch, capsys):
    data = shutil.copytree(photos, "data")
    os.symlink("nowhere.jpg", "data/train/ant/link.jpg")
    flags = [*QUICK, "--data", data, "--max-damaged", 5, "--timeout", 8]
    train_in_process(*flags, "--save", "run")
    assert "ant/link.jpg" in Path("run/damaged.tsv").read_text()
    real = FileStore.read

    def read(store, row, name):
        if name == "bee/03.jpg":
            raise OSError(5, "Input/output error")
        return real(store, row, name)

    monkeypatch.setattr(FileStore, "read", read)
    monkeypatch.setattr("hvdarts.loaders.batches.worker.MAX_RETRY_SECONDS", 0.01)
    message = error_message_of(capsys, train.main, *flags, "--save", "other", code=1)
    assert "bee/03.jpg: Input/output error" in message


def test_damaged_best_checkpoint_is_restored_and_copied_to_a_new_run_folder(photos, capsys):
    flags = [*QUICK, "--data", photos, "--checkpoint-format", "{exp}/e{epoch}.pt", "--epochs", 4]
    train_in_process(*flags, "--save", "run")
    best = checkpoint("run", "model_best.pth.tar")
    Path("run/model_best.pth.tar").write_bytes(b"PK cut short")
    train_in_process(*flags, "--save", "run")
    train_in_process(
        "--data", photos, "--resume", "run/checkpoint.pth.tar", "--save", "new", "--no-cuda"
    )
    for folder in ("run", "new"):
        restored = checkpoint(folder, "model_best.pth.tar")
        torch.testing.assert_close(restored["state_dict"], best["state_dict"], rtol=0, atol=0)
    capsys.readouterr()
    train_in_process("--data", photos, "--resume", "run/e1.pt", "--save", "new", "--no-cuda")
    assert "--resume run/e1.pt is not used: new already has a checkpoint" in capsys.readouterr().out


def score(*flags):
    arguments = [
        "--checkpoint",
        "run/checkpoint.pth.tar",
        "--no-cuda",
        "--output",
        "s.json",
        *flags,
    ]
    assert infer.main(list(map(str, arguments))) == 0
    return json.loads(Path("s.json").read_text())


def test_a_run_keeps_its_held_out_images_and_its_stored_settings(photos, capsys):
    data = shutil.copytree(photos / "train", "data")
    train_in_process(
        *QUICK, "--data", data, "--save", "run", "--val-fraction", 0.25, "--max-steps", 2
    )
    train_in_process("--resume", "--data", data, "--save", "run", "--no-cuda")
    before = score("--data", data)
    assert before["images"] == 17 and "data_changed" not in before

    shutil.copy("data/ant/00.jpg", "data/ant/000.jpg")
    after = score("--data", data)
    assert after["data_changed"] and "has changed since the run" in capsys.readouterr().err
    assert (after["images"], after["loss"]) == (17, before["loss"])
    file = ["--checkpoint", "run/checkpoint.pth.tar"]
    assert "trained this network" in error_message_of(capsys, infer.main, *file, "--val-dir", data)
    assert score("--data", photos / "val")["images"] == 21  # Other images, of the same names.

    held = checkpoint("run")["data"]["held_out"]
    more = ["--epochs", 3, "--accept-changed-data", "--no-cuda"]
    train_in_process("--resume", "--data", data, "--save", "run", *more)
    record = checkpoint("run")["data"]
    assert torch.equal(record["held_out"], held) and record["counts"]["train"] == 47


def test_a_stored_run_of_format_1_keeps_its_schedule():
    shutil.copytree(FIXTURES / "format-1", "stored")
    train_in_process("--resume", "stored/run", "--data", "stored/pack", "--no-cuda")
    assert checkpoint("stored/run")["options"]["schedule_version"] == 1
