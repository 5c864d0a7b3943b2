"""Tests of what is special to timm's and torchvision's networks: cost, flags and ImageNet."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from hvdarts import infer, train
from hvdarts.models.build import build_network
from hvdarts.models.cost import count_mult_adds, measure_cost
from hvdarts.models.files.migration import upgrade
from hvdarts.models.files.storage import read_raw_content, serialize
from hvdarts.models.provenance import DataRecord, LegacySplitRecord, Provenance, UsedImages
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.tools import export
from tests.support import FIXTURES, checkpoint, error_message_of, train_in_process, write_photos

timm = pytest.importorskip("timm")
QUICK = ["--image-size", 32, "--global-batch-size", 12, "--num-workers", 0, "--no-cuda"]
RESNET = [*QUICK, "--arch", "timm/test_resnet", "--max-steps", 1]


def test_mult_adds_include_attention():
    spec = NetworkSpec(kind="timm", name="timm/test_vit", classes=10, image_size=64)
    patches, tokens, width, hidden, blocks = 16, 17, 64, 192, 6
    block = tokens * width * (4 * width + 2 * hidden) + 2 * tokens**2 * width
    expected = patches * width * 3 * 16**2 + blocks * block + width * 10
    assert measure_cost(build_network(spec)).mult_adds == expected

    layer = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True).eval()
    with torch.no_grad():  # Here torch would run the whole layer as one operator.
        assert count_mult_adds(layer, torch.zeros(1, tokens, width)) == block


@pytest.mark.parametrize(
    "flags",
    [
        ["--drop-path-prob", 0.5],
        ["--layers", 14],
        ["--init-channels", 8],
        ["--auxiliary"],
        ["--auxiliary-weight", 0.1],
        ["--variant", "pool_bn"],
        ["--max-mult-adds", "1M"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_flag_for_cells_is_refused(photos, capsys, flags):
    message = error_message_of(capsys, train.main, *RESNET, "--data", photos, *flags)
    assert f"{flags[0]} has no effect on timm/test_resnet" in message


def test_a_recipes_drop_path_is_not_stored_as_a_baselines_setting(photos, capsys):
    train_in_process(*RESNET, "--data", photos, "--recipe", "cifar10", "--save", "run")
    options = checkpoint("run")["options"]
    assert (options["drop_path_prob"], options["auxiliary"]) == (0, False)

    # The saved config lists the options of cells too. Only an edited value is refused.
    train_in_process("--config", "run/config.toml", "--save", "again")
    Path("edited.toml").write_text(
        Path("run/config.toml").read_text().replace("drop_path_prob = 0.0", "drop_path_prob = 0.5")
    )
    message = error_message_of(capsys, train.main, "--config", "edited.toml", "--save", "other")
    assert "--drop-path-prob has no effect" in message


def test_growing_images_are_refused_for_a_network_of_one_size(photos, capsys):
    flags = [*QUICK, "--data", photos, "--arch", "timm/test_vit3", "--recipe", "fast"]
    flags += ["--network", "imagenet", "--image-size", 64, "--max-steps", 1]
    assert "Pass --start-size 1" in error_message_of(capsys, train.main, *flags)


@pytest.mark.parametrize(
    ("classes", "kept_bias"),
    [(["cow", "ant", "bee"], [2.0, 3.0, 1.0]), (["ant", "bee", "dog"], None)],
)
def test_another_programs_classifier_is_kept_only_for_the_same_classes(photos, classes, kept_bias):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    state["fc.bias"] = torch.tensor([1.0, 2.0, 3.0])
    torch.save({"state_dict": state, "classes": classes}, "theirs.pt")
    flags = ["--data", photos, "--init-from", "theirs.pt", "--peak-lr", 1e-6, "--save", "run"]
    train_in_process(*RESNET, *flags, "--no-linear-probe")
    bias = checkpoint("run")["state_dict"]["fc.bias"].tolist()
    assert bias == pytest.approx(kept_bias, abs=1e-3) if kept_bias else max(bias) < 0.5


def with_imagenet_name(photos, split, name):
    """Copy the photos, with one of `split` renamed to `name`. Return the copy's path."""
    root = Path(shutil.copytree(photos, split))
    if split == "test":
        write_photos(Path("more"), counts=(1, 2)).joinpath("val").rename(root / "test")
    (root / split / "cow/01.jpg").rename(root / split / "cow" / name)
    return root


def test_having_learnt_imagenet_travels_with_the_weights(photos, capsys, monkeypatch):
    nette = with_imagenet_name(photos, "val", "n01440764_10026.JPEG")
    mini = with_imagenet_name(photos, "test", "n0153282900000005.jpg")
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, "published.safetensors")
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: state)
    train_in_process(*RESNET, "--data", photos, "--pretrained", "--save", "first")
    assert export.main(["first/checkpoint.pth.tar", "--output", "first.safetensors"]) == 0
    train_in_process(
        *RESNET, "--data", photos, "--init-from", "first.safetensors", "--save", "next"
    )

    for start in (
        ["--pretrained"],
        ["--init-from", "published.safetensors"],
        ["--init-from", "next/checkpoint.pth.tar"],
    ):
        message = error_message_of(capsys, train.main, *RESNET, "--data", nette, *start)
        assert "ImageNet's training images (cow/n01440764_10026.JPEG)" in message
    for data, split in ((nette, "val"), (mini, "test")):
        flags = ["--checkpoint", "next/checkpoint.pth.tar", "--data", data, "--split", split]
        assert "ImageNet's training images" in error_message_of(capsys, infer.main, *flags)
    train_in_process(*RESNET, "--data", nette, "--save", "from-scratch")


@pytest.mark.slow
def test_a_run_of_format_2_keeps_its_crop_and_gains_what_it_did_not_record(photos):
    flags = [*QUICK, "--data", photos, "--arch", "timm/test_vit", "--save", "run"]
    train_in_process(*flags, "--max-steps", 1)
    old = checkpoint("run") | {"format_version": 2}
    counted, old["cost"]["mult_adds"] = old["cost"]["mult_adds"], 1
    del old["preprocessing"]["crop_mode"], old["preprocessing"]["crop_pct"]
    del old["provenance"]["trained"]["public_sets"]
    assert Provenance.from_dict(upgrade(old)["provenance"]).trained.public_sets == ()

    old["options"] |= {"pretrained": True}
    experiment = Checkpoint.from_content(upgrade(old)).experiment
    assert experiment.provenance.trained.public_sets == ("ImageNet",)
    assert experiment.cost.mult_adds == counted
    assert (experiment.preprocessing.crop_mode, experiment.preprocessing.crop_pct) == (
        "center",
        None,
    )

    # That release stored the flags that it ignored. The run resumes with or without them.
    old["options"] |= {"pretrained": False, "layers": 3, "drop_path_prob": 0.3}
    Path("run/checkpoint.pth.tar").write_bytes(serialize(old))
    train_in_process(*flags, "--max-steps", 2, "--layers", 3, "--drop-path-prob", 0.3)
    train_in_process(*flags, "--max-steps", 3)
    assert checkpoint("run")["progress"]["step"] == 3


OWN, MORE = UsedImages(np.arange(4)), UsedImages(np.arange(6))
OF_FORMAT_1 = UsedImages(unmarked=(LegacySplitRecord("classes"),))


@pytest.mark.parametrize(
    ("name", "interpolation", "recorded", "is_marked"),
    [
        ("squeezenet1_1", "bilinear", {"trained": OWN}, True),  # From another program's file.
        ("squeezenet1_1", "bilinear", {"trained": MORE}, False),
        ("squeezenet1_1", "bilinear", {"trained": OWN | UsedImages(sample=np.arange(2))}, False),
        ("squeezenet1_1", "bilinear", {"trained": OWN | OF_FORMAT_1}, False),
        ("squeezenet1_1", "bilinear", {"trained": MORE, "history": ("data changed: ...",)}, True),
        ("timm/resnet18.a1_in1k", "bicubic", {"trained": MORE}, True),  # Fine-tuned twice.
        ("timm/resnet18.a1_in1k", "bicubic", {"started_from": ""}, False),
        ("timm/resnet18.a1_in1k", "bilinear", {"trained": OWN}, False),  # Its weights are bicubic.
        ("timm/resnet18.tv_in1k", "bilinear", {"trained": OWN}, True),
        ("timm/resnet18.tv_in1k", "bilinear", {"trained": MORE}, False),
    ],
)
def test_old_fine_tune_has_learnt_imagenet_unless_it_shows_an_hvdarts_source(
    name, interpolation, recorded, is_marked
):
    kind = "timm" if name.startswith("timm/") else "torchvision"
    provenance = Provenance(DataRecord(counts={"train": 4}), **{"started_from": "hash"} | recorded)
    old = read_raw_content(FIXTURES / "format-2/model.safetensors")
    old.pop("cost", None)
    old |= {"kind": kind, "provenance": provenance.to_dict()}
    old["network"] |= {"name": name, "cells": None}
    old["preprocessing"]["interpolation"] = interpolation
    trained = Provenance.from_dict(upgrade(old)["provenance"]).trained
    assert trained.public_sets == (("ImageNet",) if is_marked else ())
