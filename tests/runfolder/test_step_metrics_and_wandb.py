"""Tests of the per-step metrics in steps.jsonl and TensorBoard, and of --wandb."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from hvdarts import search, train
from hvdarts.runfolder import tracker
from tests.support import (
    TINY,
    as_args,
    checkpoint,
    error_message_of,
    read_jsonl,
    status,
    train_in_process,
)

SMALL = [*TINY, "--layers", 1, "--num-workers", 0, "--save", "run"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Keep wandb offline, with all of its folders inside the test's temporary folder."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def tensorboard_scalars(tag):
    """Return the (step, value) pairs of a tag in the run's TensorBoard files."""
    events = [e for f in Path("run").glob("events.*") for e in LegacyEventFileLoader(str(f)).Load()]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def test_step_metrics_are_correct_and_not_repeated_after_a_kill(photos):
    flags = [*SMALL, "--data", photos, "--epochs", 1, "--report-freq", 1]
    flags += ["--momentum", 0, "--wd", 0, "--grad-clip", 0]
    train_in_process(*flags, "--max-steps", 2)
    shutil.copy("run/checkpoint.pth.tar", "early")
    train_in_process(*flags, "--max-steps", 3)
    before, after = checkpoint(".", "early")["state_dict"], checkpoint("run")["state_dict"]
    # Imitate a kill: steps.jsonl is one and a half rows ahead of the checkpoint.
    shutil.copy("early", "run/checkpoint.pth.tar")
    with open("run/steps.jsonl", "a") as file:
        file.write('{"step": 1')
    train_in_process(*flags)
    losses, rates, norms = (
        tensorboard_scalars(f"Step/{t}") for t in ("Loss", "Learning_rate", "Gradient_norm")
    )
    assert [step for step, _ in losses] == [p["step"] for p in read_jsonl("run", "steps.jsonl")]
    assert [step for step, _ in norms] == [1, 2, 3, 4, 5, 6]
    # Plain SGD moves the weights by the learning rate times the gradient.
    moves = [(after[k] - v).flatten() for k, v in before.items() if k.endswith(("weight", "bias"))]
    assert norms[2][1] * rates[2][1] == pytest.approx(torch.cat(moves).norm().item(), rel=1e-3)
    total = sum(loss * images for (_, loss), images in zip(losses, [12] * 5 + [3], strict=True))
    assert total / 63 == pytest.approx(read_jsonl("run")[0]["train_loss"])


def offline_runs():
    """Yield the run record, logged rows and exit code of each launch, from wandb's offline files.

    The files are in LevelDB's log format.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")):
        raw, offset, piece, records = path.read_bytes(), 7, b"", []
        while offset < len(raw):
            size, kind = int.from_bytes(raw[offset + 4 : offset + 6], "little"), raw[offset + 6]
            piece, offset = piece + raw[offset + 7 : offset + 7 + size], offset + 7 + size
            offset += -offset % 32768 if -offset % 32768 < 7 else 0
            if kind in (1, 4):
                records, piece = [*records, Record.FromString(piece)], b""
        by_type = {
            kind: [r for r in records if r.HasField(kind)] for kind in ("run", "history", "exit")
        }
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            for items in (record.history.item for record in by_type["history"])
        ]
        yield by_type["run"][0].run, history, by_type["exit"][0].exit.exit_code


@pytest.mark.slow
@pytest.mark.parametrize("main", [train.main, search.main], ids=["train", "search"])
def test_wandb_logs_one_run_across_restarts(photos, main, capsys, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr(tracker, "CLOSE_TIMEOUT_SECONDS", 300)
    flags = ["--data", photos, "--epochs", 2, "--report-freq", 2, "--wandb", "cells", "--name", "a"]
    flags += ["--init-channels", 4, "--layers", 3, "--image-size", 28, "--no-cuda", "--save", "run"]
    flags += ["--global-batch-size", 12, "--peak-lr", 0.05, "--num-workers", 1]
    flags += ["--candidates", "dil_conv_3x3"] if main is search.main else ["--no-auxiliary"]
    assert main(as_args(*flags, "--max-steps", 2)) == main(as_args(*flags)) == 0
    assert "--wandb" not in capsys.readouterr().err
    (first, _, _), (last, history, code) = offline_runs()
    assert first.run_id == last.run_id == checkpoint("run")["run"]["id"]
    assert (last.project, last.run_group, code) == ("cells", "a", 0)
    assert {item.key: item.value_json for item in last.config.update}["peak_lr"] == "0.05"
    logged = [(row["step"], row["Val/Avg_Loss"]) for row in history if "Val/Avg_Loss" in row]
    assert logged == [(row["step"], row["val_loss"]) for row in read_jsonl("run")]
    steps = [point["step"] for point in read_jsonl("run", "steps.jsonl")]
    assert [row["step"] for row in history if "Step/Loss" in row] == steps


@pytest.mark.parametrize(
    ("client", "seconds", "reason"),
    [
        ("import time; time.sleep(600)", 0.1, "did not finish"),
        ("open('/dev/tty')", 60, "/dev/tty"),  # As a login prompt does.
    ],
    ids=["hangs", "asks"],
)
def test_wandb_failure_warns_once_and_training_continues(
    photos, client, seconds, reason, capsys, monkeypatch
):
    Path("wandb.py").write_text(client)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr(tracker, "CLOSE_TIMEOUT_SECONDS", seconds)
    train_in_process(*SMALL, "--data", photos, "--epochs", 1, "--wandb", "cells")
    warnings = capsys.readouterr().err
    assert warnings.count("--wandb has stopped") == 1 and reason in warnings
    assert status("run")["state"] == "finished"
    alive = (
        child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE
    )
    assert not [child for child in alive if str(tracker.CLIENT_SCRIPT) in child.cmdline()]


def test_missing_wandb_package_is_refused_before_the_run_starts(photos, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    message = error_message_of(capsys, train.main, *SMALL, "--data", photos, "--wandb", "cells")
    assert "pip install wandb" in message and not Path("run").exists()
