"""Tests that a run does what its flags ask for, and reports its results truthfully."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from hvdarts import train
from hvdarts.config.options import TrainOptions
from hvdarts.inference.evaluation import Score
from hvdarts.training.summary import not_finite_advice
from hvdarts.training.trainer import Trainer
from tests.support import TINY, assert_same_run, error_message_of, status, train_in_process


def test_a_network_that_always_predicts_the_commonest_class_is_reported(capsys):
    for split in ("train", "val"):
        for name, count in (("a", 36), ("b", 4)):
            Path("data", split, name).mkdir(parents=True)
            for i in range(count):
                shade = 120 + (split == "val")
                Image.new("RGB", (32, 32), (shade,) * 3).save(f"data/{split}/{name}/{i}.png")
    train_in_process(*TINY, "--data", "data", "--epochs", 4, "--save", "run", "--num-workers", 0)
    output = capsys.readouterr()
    assert "on 40 images (balanced top-1 50.00%) |" in output.out
    assert "Best top-1: 90.00% (balanced top-1 50.00%)." in output.out
    assert "always answering the commonest class scores 90.00%" in output.err
    assert status("run")["best_balanced_top1"] == 50


def test_balanced_top1_is_shown_only_for_imbalanced_classes():
    even = Score(85, 100, 0.3, 1000, 0, 85)
    uneven = replace(even, commonest_share=90)
    assert "balanced" not in str(even) and str(uneven).endswith("(balanced top-1 85.00%)")
    # Top-1 is below the commonest class's share, but the balanced score shows real learning.
    assert uneven.warning(2) is None
    assert "commonest" in replace(uneven, balanced_top1=51).warning(2)


@pytest.mark.parametrize(
    "flags",
    [
        ["--gpu", 0],
        ["--gradient-predivide-factor", 2, "--no-fp16-allreduce"],
        ["--grad-checkpointing", "--arch", "squeezenet1_1"],
    ],
)
def test_an_explicit_flag_without_effect_is_refused(photos, capsys, flags):
    common = ["--data", photos, "--image-size", 32, "--no-cuda", "--max-steps", 1]
    message = error_message_of(capsys, train.main, *common, *flags, "--save", "run")
    assert f"{flags[0]} has no effect" in message and not Path("run").exists()


def test_nonfinite_step_advice_names_only_flags_that_would_change_the_run():
    half = TrainOptions(precision="fp16", fp16_allreduce=True)
    assert "with --precision fp32 --no-fp16-allreduce, or" in not_finite_advice(half, 2)
    assert "allreduce" not in not_finite_advice(half, 1)
    assert "--" not in not_finite_advice(TrainOptions(precision="fp32", fp16_allreduce=False), 2)


@pytest.mark.parametrize(
    "method",
    [
        ["--codec", "topk"],
        pytest.param(["--exchange", "local", "--local-steps", 3], marks=pytest.mark.slow),
        pytest.param(["--exchange", "overlap", "--local-steps", 1], marks=pytest.mark.slow),
    ],
)
def test_resume_after_a_storage_outage_is_exact(photos, capsys, monkeypatch, method):
    shutil.copytree(photos, "data")
    flags = [*TINY, *method, "--data", "data", "--epochs", 2, "--checkpoint-steps", 1]
    flags += ["--num-workers", 0, "--timeout", 8]
    train_in_process(*flags, "--save", "unbroken")
    epoch = Trainer.train

    def without_storage(trainer, number):
        if number:
            Path("data").rename("gone")
        epoch(trainer, number)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", without_storage)
        message = error_message_of(capsys, train.main, *flags, "--save", "run", code=1)
    assert "cannot be read" in message and "saved at step 6." in message
    assert (status("run")["state"], status("run")["step"]) == ("stopped", 6)
    Path("gone").rename("data")
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "unbroken")


def test_a_dry_run_refuses_the_same_output_paths_as_a_real_run_and_honours_max_steps(
    photos, capsys
):
    flags = [*TINY, "--data", photos, "--num-workers", 0]
    Path("file").touch()
    for output_flag in (
        ["--save", "file"],
        ["--log-dir", "file"],
        ["--checkpoint-format", "file/{epoch}"],
    ):
        errors = {
            error_message_of(capsys, train.main, *flags, *output_flag, *dry).partition("error: ")[2]
            for dry in ([], ["--dry-run"])
        }
        assert len(errors) == 1 and output_flag[0] in errors.pop()
    train_in_process(*flags, "--epochs", 600, "--max-steps", 8, "--dry-run")
    assert " for 8 step(s)" in capsys.readouterr().out
