"""Tests that a command overwrites only its own earlier outputs, and never a user's file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hvdarts import infer, train
from hvdarts.runfolder.outputs import EXPORT, FEATURES, PICTURE, PREDICTIONS, SCORE
from hvdarts.runfolder.ownership import check_output_path
from hvdarts.tools import describe, export, report
from hvdarts.tools.comparison.columns import all_columns
from hvdarts.tools.comparison.recognition import REPORT
from hvdarts.training import trainer
from hvdarts.utils.errors import UsageError
from tests.support import TINY, as_args, error_message_of, folder_contents, status, train_in_process

HEADER = "path,label,probability,label_2,probability_2,error\n"
USER_FILES = {
    "labels.csv": "path,label\na.jpg,ant\n",
    "names.csv": "name,label\na.jpg,ant\n",
    "corrected.csv": HEADER + "a.jpg,bee,0.6,bee,0.4,\n",
    "added.csv": HEADER + "a.jpg,bee,,,,\n",
    "labels.jsonl": '{"path": "a.jpg", "label": "ant"}\n',
    "classes.json": '["ant"]',
    "README.md": "# Mine\n",
    "notes.md": "| Run | Cell |\n|---|---|\n\n# Thoughts\n",
    "paper.tex": "\\documentclass{article}",
    "index.html": "<!doctype html><title>Mine</title>",
    "logo.svg": "<svg></svg>",
    **{f"other{suffix}": "\0\1 hvdarts" for suffix in (".onnx", ".pt2", ".safetensors", ".npy")},
}


def test_output_refuses_a_users_file_and_accepts_an_empty_one():
    for name, text in USER_FILES.items():
        Path(name).write_text(text)
    np.save("labels.npy", np.arange(3))
    save_file({"a": torch.ones(1)}, "train.index.safetensors")
    torch.save({}, "weights.pt2")
    for name in (*USER_FILES, "labels.npy", "train.index.safetensors", "weights.pt2"):
        for kind in (None, REPORT):
            with pytest.raises(UsageError, match=f"--output {name} exists, and is not"):
                check_output_path(Path(name), "--output", kind=kind)
        Path(name).write_text("")
        check_output_path(Path(name), "--output")


def test_each_command_may_replace_only_its_own_kind_of_output(photos):
    train_in_process(*TINY, "--data", photos, "--max-steps", 1, "--save", "run")
    best = "run/model_best.pth.tar"
    model = ["--checkpoint", best, "--no-cuda", "--num-workers", 0]
    labelling = [*model, photos / "val/ant", "missing.jpg", "--features", "f.npy"]
    commands = [
        (PREDICTIONS, infer, labelling, ".csv .jsonl"),
        (SCORE, infer, [*model, "--data", photos], ".json"),
        (REPORT, report, ["run"], ".csv .md .tex .html"),
        (PICTURE, describe, ["DARTS_V2"], ".svg"),
        (EXPORT, export, [best], ".safetensors"),
    ]
    for kind, command, flags, suffixes in commands:
        for path in (Path(kind.name + suffix) for suffix in suffixes.split()):
            assert command.main(as_args(*flags, "--output", path)) == 0
            check_output_path(path, "--output", kind=kind)
            with pytest.raises(UsageError, match="exists, and is not"):
                check_output_path(path, "--output", kind=SCORE if kind is REPORT else REPORT)
    check_output_path(Path("f.npy"), "--features", kind=FEATURES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_onnx_and_pt2_exports_are_recognised_as_earlier_outputs(photos, name):
    train_in_process(*TINY, "--data", photos, "--max-steps", 1, "--save", "run")
    assert export.main(["run/model_best.pth.tar", "--output", name]) == 0
    check_output_path(Path(name), "--output", kind=EXPORT)


def test_report_with_any_declared_column_is_recognised_as_an_earlier_output():
    for column in all_columns([]):
        for shown in [column, column.as_error()] if column.accuracy else [column]:
            Path("r.csv").write_text(f"{shown.name},{shown.name}_std\n1,2\n")
            Path("r.md").write_text(f"| {shown.title} |\n|---|\n| 1 |\n")
            for name in ("r.csv", "r.md"):
                check_output_path(Path(name), f"{shown.name} in", kind=REPORT)
    Path("r.csv").write_text("vs_random_low,test_interval_error_high\n1,2\n")
    check_output_path(Path("r.csv"), "--output", kind=REPORT)
    Path("r.csv").write_text("seeds_low\n1\n")
    with pytest.raises(UsageError, match="is not an earlier report file"):
        check_output_path(Path("r.csv"), "--output", kind=REPORT)


def test_checkpoint_format_may_not_collide_with_rotated_checkpoints(photos, capsys):
    flags = [*TINY, "--data", photos, "--save", "run", "--checkpoint-format"]
    for pattern in ("{exp}/checkpoint.{epoch}.pth.tar", "./run/../run/checkpoint.{epoch}.pth.tar"):
        assert "keeps a recent checkpoint" in error_message_of(capsys, train.main, *flags, pattern)
    assert not Path("run").exists()


def test_run_refuses_a_folder_that_another_job_used_during_its_start_up(
    photos, capsys, monkeypatch
):
    flags = [*TINY, "--data", photos, "--max-steps", 1]
    train_in_process(*flags, "--save", "first")
    real_init = trainer.Trainer.__init__

    def init_after_another_job(*arguments):
        shutil.copytree("first", "run")
        real_init(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "__init__", init_after_another_job)
        assert "while this one started" in error_message_of(
            capsys, train.main, *flags, "--save", "run"
        )
    assert folder_contents("run") == folder_contents("first")
    train_in_process(*flags, "--save", "run", "--max-steps", 2)
    assert status("run")["step"] == 2
