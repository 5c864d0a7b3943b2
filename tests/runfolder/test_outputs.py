"""No output replaces a file that is not an earlier output of its kind."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hvdarts import infer, train
from hvdarts.runfolder.outputs import EXPORT, FEATURES, PICTURE, PREDICTIONS, SCORE
from hvdarts.runfolder.ownership import require_output
from hvdarts.tools import describe, export, report
from hvdarts.tools.comparison.columns import all_columns
from hvdarts.tools.comparison.recognition import REPORT
from hvdarts.training import trainer
from hvdarts.utils.errors import UsageError
from tests.support import TINY, contents, refusal, status, train_here, words

HEADER = "path,label,probability,label_2,probability_2,error\n"
USERS_OWN = {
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


def test_a_users_file_is_refused_and_an_empty_one_is_not():
    for name, text in USERS_OWN.items():
        Path(name).write_text(text)
    np.save("labels.npy", np.arange(3))
    save_file({"a": torch.ones(1)}, "train.index.safetensors")
    torch.save({}, "weights.pt2")
    for name in (*USERS_OWN, "labels.npy", "train.index.safetensors", "weights.pt2"):
        for kind in (None, REPORT):
            with pytest.raises(UsageError, match=f"--output {name} exists, and is not"):
                require_output(Path(name), "--output", kind=kind)
        Path(name).write_text("")
        require_output(Path(name), "--output")


def test_each_command_may_replace_its_own_kind_alone(photos):
    train_here(*TINY, "--data", photos, "--max-steps", 1, "--save", "run")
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
            assert command.main(words(*flags, "--output", path)) == 0
            require_output(path, "--output", kind=kind)
            with pytest.raises(UsageError, match="exists, and is not"):
                require_output(path, "--output", kind=SCORE if kind is REPORT else REPORT)
    require_output(Path("f.npy"), "--features", kind=FEATURES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_traced_export_is_known_again(photos, name):
    train_here(*TINY, "--data", photos, "--max-steps", 1, "--save", "run")
    assert export.main(["run/model_best.pth.tar", "--output", name]) == 0
    require_output(Path(name), "--output", kind=EXPORT)


def test_a_report_of_any_columns_is_known_again():
    for column in all_columns([]):
        for shown in [column, *[column.as_error()] * bool(column.accuracy)]:
            Path("r.csv").write_text(f"{shown.name},{shown.name}_std\n1,2\n")
            Path("r.md").write_text(f"| {shown.title} |\n|---|\n| 1 |\n")
            for name in ("r.csv", "r.md"):
                require_output(Path(name), f"{shown.name} in", kind=REPORT)
    Path("r.csv").write_text("vs_random_low,test_interval_error_high\n1,2\n")
    require_output(Path("r.csv"), "--output", kind=REPORT)
    Path("r.csv").write_text("seeds_low\n1\n")
    with pytest.raises(UsageError, match="is not an earlier report file"):
        require_output(Path("r.csv"), "--output", kind=REPORT)


def test_epoch_files_may_not_take_the_names_of_recent_checkpoints(photos, capsys):
    flags = [*TINY, "--data", photos, "--save", "run", "--checkpoint-format"]
    for pattern in ("{exp}/checkpoint.{epoch}.pth.tar", "./run/../run/checkpoint.{epoch}.pth.tar"):
        assert "keeps a recent checkpoint" in refusal(capsys, train.main, *flags, pattern)
    assert not Path("run").exists()


def test_a_job_does_not_train_over_one_that_came_and_went_as_it_started(
    photos, capsys, monkeypatch
):
    flags = [*TINY, "--data", photos, "--max-steps", 1]
    train_here(*flags, "--save", "first")
    make = trainer.Trainer.__init__

    def overtaken(*arguments):
        shutil.copytree("first", "run")
        make(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "__init__", overtaken)
        assert "while this one started" in refusal(capsys, train.main, *flags, "--save", "run")
    assert contents("run") == contents("first")
    train_here(*flags, "--save", "run", "--max-steps", 2)
    assert status("run")["step"] == 2
