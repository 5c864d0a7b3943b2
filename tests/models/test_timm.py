"""Tests of `--arch timm/NAME`. Only those that use the `weights` fixture download anything."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from hvdarts import infer, train
from hvdarts.models import load_network
from hvdarts.models.files.loading import ModelError
from hvdarts.models.timm_models import timm_config
from hvdarts.tools import export
from tests.support import as_args, assert_same_run, checkpoint, error_message_of, train_in_process

timm = pytest.importorskip("timm")
NAME = "resnet18.a1_in1k"
QUICK = ["--image-size", 32, "--global-batch-size", 12, "--peak-lr", 0.01, "--num-workers", 0]
QUICK += ["--no-cuda", "--epochs", 2]


@pytest.fixture(scope="module")
def weights():
    try:
        return timm.create_model(NAME, pretrained=True)
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def no_download(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_pretrained", refuse)


def test_timm_model_trains_resumes_scores_and_exports_without_downloads(
    photos, monkeypatch, capsys
):
    no_download(monkeypatch)
    flags = [*QUICK, "--data", photos, "--arch", "timm/test_efficientnet", "--save"]
    train_in_process(*flags, "unbroken")
    train_in_process(*flags, "run", "--max-steps", 3), train_in_process(*flags, "run")
    assert_same_run("run", "unbroken")
    file, theirs = "run/checkpoint.pth.tar", timm.create_model("test_efficientnet", num_classes=3)
    theirs.load_state_dict(checkpoint("run")["state_dict"])
    assert export.main([file, "--output", "m.pt2"]) == 0
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(torch.export.load("m.pt2").module()(images), theirs.eval()(images))
    assert infer.main(as_args("--checkpoint", file, "--data", photos, "--output", "s.json")) == 0
    assert (
        json.loads(Path("s.json").read_text())["top1"]
        == checkpoint("run")["progress"]["history"][-1]["val_top1"]
    )

    for more, named in (
        (["--arch", f"timm/{NAME}", "--pretrained"], "cannot get the weights"),
        (["--arch", "resnet18", "--pretrained"], "--arch timm/NAME"),
        (["--arch", "timm/resnet81"], "Did you mean timm/resnet"),
        (["--arch", "timm/resnet18.a9"], NAME),
    ):
        assert named in error_message_of(capsys, train.main, *flags, "other", *more)


def test_a_stored_name_cannot_point_to_a_hub():
    with pytest.raises(ModelError, match="not a model of timm"):
        timm_config("timm/hf-hub:timm/resnet18.a1_in1k")


@pytest.mark.slow
def test_pretrained_weights_come_with_their_preprocessing(weights, photos, monkeypatch, capsys):
    flags = [
        *QUICK[2:],
        "--data",
        photos,
        "--arch",
        f"timm/{NAME}",
        "--pretrained",
        "--save",
        "run",
    ]
    train_in_process(*flags, "--max-steps", 1)
    saved, network = checkpoint("run"), load_network("run/checkpoint.pth.tar")
    assert saved["options"]["recipe"] == "finetune"
    probe = checkpoint("run", "model_best.pth.tar")["state_dict"]
    assert torch.equal(probe["layer4.1.conv2.weight"], weights.layer4[1].conv2.weight)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(weights))
    photo = Image.open(photos / "val/ant/00.jpg")
    torch.testing.assert_close(network.preprocess(photo), theirs(photo))

    shutil.copytree(photos, "nette")
    Path("nette/val/ant/00.jpg").rename("nette/val/ant/n01440764_10026.JPEG")
    assert "ImageNet's training images" in error_message_of(
        capsys, train.main, *flags, "--data", "nette", "--save", "x"
    )
    no_download(monkeypatch)
    train_in_process(*flags, "--max-steps", 2)
    train_in_process(
        *QUICK,
        "--data",
        photos,
        "--init-from",
        "run/checkpoint.pth.tar",
        "--max-steps",
        1,
        "--save",
        "next",
    )
    settings = checkpoint("next")["preprocessing"]
    assert (settings["resize"], settings["interpolation"]) == (33, "bicubic")
