"""Tests of --dry-run. The accuracy of its time estimates is left to the benchmarks."""

import os
import re
import shlex
from pathlib import Path

import pytest

from hvdarts import search, train
from tests.support import (
    TINY,
    as_args,
    checkpoint,
    folder_contents,
    status,
    train_in_process,
    write_photos,
)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr("hvdarts.training.dry_run.MAX_TIMED_STEPS", 2)


def test_dry_run_estimates_for_other_worker_counts_and_writes_nothing(
    tmp_path, monkeypatch, capsys
):
    data = write_photos(Path("data"))
    for folder, _, _ in os.walk(data):
        os.utime(folder, (0, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    flags = [*TINY, "--data", data, "--epochs", 3, "--save", "run", "--num-workers", 1]
    flags += ["--checkpoint-format", "{exp}/e{epoch}.pt"]
    train_in_process(*flags, "--dry-run", 3, "--exchange", "server")
    assert "global batch 12 = 2 worker(s) × 1 micro-batch(es) × 6 images" in capsys.readouterr().out
    train_in_process(*flags, "--dry-run")
    output = capsys.readouterr().out
    assert os.listdir() == ["data"]
    for name in ("Estimates", "Time: ", "Peak memory: ", "Loading: "):
        assert name in output

    train_in_process(*flags)
    files, before = [*Path("run").glob("*.pt"), *Path("run").glob("*.tar")], folder_contents("run")
    disk, count = re.search(r"Disk: ([\d.]+) MiB, in (\d+) ", output).groups()
    assert int(count) == len(files) == 6
    assert float(disk) == pytest.approx(sum(f.stat().st_size for f in files) / 2**20, rel=0.1)
    capsys.readouterr()
    train_in_process(*flags, "--dry-run", "--epochs", 5)
    assert "for 2 epoch(s)" in capsys.readouterr().out and folder_contents("run") == before


def test_search_dry_run_estimates_all_epochs_and_writes_nothing(photos, capsys):
    flags = ["--data", photos, "--layers", 3, "--init-channels", 4, "--image-size", 28]
    flags += ["--global-batch-size", 12, "--peak-lr", 0.1, "--candidates", "skip_connect"]
    assert search.main(as_args(*flags, "--recipe", "pc-darts", "--no-cuda", "--dry-run", 2)) == 0
    assert "for 50 epoch(s)" in capsys.readouterr().out and not os.listdir()


@pytest.mark.slow
def test_command_suggested_for_a_small_data_set_runs(photos, capsys):
    flags = ["--data", photos, "--batch-size", 2, "--image-size", 32, "--no-cuda"]
    assert train.main(as_args(*flags, "--time-limit", "0s", "--recipe", "msr-darts")) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("63 images are few") and "--dry-run" in line for line in lines)
    (command,) = (shlex.split(line) for line in lines if line.startswith("  python train.py"))
    train_in_process(*command[2:], "--max-steps", 1, "--no-cuda")
    assert status("runs/small")["state"] == "finished"
    assert checkpoint("runs/small")["network"]["layers"] == 5
    ending = capsys.readouterr().out
    assert "Best top-1" in ending and "--checkpoint runs/small/model_best.pth.tar" in ending
