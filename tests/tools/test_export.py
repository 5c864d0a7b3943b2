"""Tests of `hvdarts export`."""

import os
import sys
from pathlib import Path

import pytest
import torch

from hvdarts import infer
from hvdarts.models import load_network
from hvdarts.models.build import build_network
from hvdarts.models.exporting import export_program
from hvdarts.models.files.storage import onnx_session
from hvdarts.models.half_precision import to_half_if_safe
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from hvdarts.tools import export
from tests.support import (
    FIXTURES,
    ROOT,
    TINY,
    as_args,
    checkpoint,
    error_message_of,
    run,
    train_in_process,
)

NAMES = [name for name in OPERATIONS if name != "noise"]
EDGES = [(name, i % 2) for i, name in enumerate([*NAMES, "sep_conv_3x3"])]
EVERY_OPERATION = str({"normal": EDGES, "reduce": EDGES})


@pytest.mark.slow
def test_exports_work_without_hvdarts(trained, photos, capsys):
    flags = ["--arch", EVERY_OPERATION, "--variant", "pool_bn", "--image-size", 40, "--epochs", 1]
    train_in_process(*TINY, "--data", photos, *flags, "--save", "run")
    jpeg, labels = photos / "val/bee/02.jpg", []
    for folder, path in (("darts", trained), ("every", "run/checkpoint.pth.tar")):
        for suffix in ("onnx", "pt2", "safetensors"):
            assert export.main(as_args(path, "--output", f"{folder}/model.{suffix}")) == 0
            assert str(ROOT).encode() not in Path(f"{folder}/model.{suffix}").read_bytes()
        network = load_network(path)
        batches = [torch.randn(n, 3, *[network.spec.image_size] * 2) for n in (1, 5)]
        torch.save(
            [(images, network(images)[0].detach()) for images in batches], f"{folder}/expected.pt"
        )
        capsys.readouterr()
        assert (
            infer.main(
                as_args(
                    "--checkpoint", f"{folder}/model.safetensors", "--top-k", 1, "--no-cuda", jpeg
                )
            )
            == 0
        )
        labels.append(capsys.readouterr().out.strip().rpartition(": ")[2])
    output = run([sys.executable, "-I", ROOT / "tests/tools/standalone.py", "darts", "every", jpeg])
    assert output.splitlines()[-2:] == labels


@pytest.mark.parametrize(
    "suffix",
    ["safetensors", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "pt2"))],
)
def test_fp16_export_saves_two_bytes_a_weight_and_computes_in_fp32(photos, suffix):
    flags = ["--init-channels", 48, "--max-steps", 1, "--save", "run"]
    train_in_process(*TINY, "--data", photos, *flags)
    source, full, half = "run/checkpoint.pth.tar", Path(f"full.{suffix}"), Path(f"half.{suffix}")
    assert export.main(as_args(source, "--output", full)) == 0
    assert export.main(as_args(source, "--output", half, "--fp16")) == 0
    assert half.stat().st_mode == Path("run/log.txt").stat().st_mode
    network, images = load_network(source), torch.randn(2, 3, 32, 32)
    weights = sum(weight.numel() for weight in network.parameters() if weight.ndim > 1)
    saved_share = 0.7 if suffix == "pt2" else 0.95  # A .pt2 file describes each cast at length.
    assert full.stat().st_size - half.stat().st_size > saved_share * 2 * weights
    if suffix == "onnx":
        (outputs,) = onnx_session(half.read_bytes()).run(None, {"images": images.numpy()})
        logits = torch.from_numpy(outputs)
    elif suffix == "pt2":
        logits = torch.export.load(half).module()(images)
    else:
        logits = load_network(half)(images)[0]
    torch.testing.assert_close(logits, network(images)[0], rtol=0, atol=2e-3)


@pytest.mark.slow
def test_fp16_program_of_a_transformer_keeps_its_class_token():
    spec = NetworkSpec(kind="timm", name="timm/test_vit", classes=3, image_size=32)
    network, images = build_network(spec).eval(), torch.randn(2, 3, 32, 32)
    logits = export_program(network, fp16=True).module()(images)
    torch.testing.assert_close(logits, network(images)[0], rtol=0, atol=2e-3)


def test_fp16_leaves_statistics_and_huge_weights_in_fp32():
    tensors = torch.ones(2, 2), torch.full((2,), 1e-9), torch.full((2, 2), 1e5)
    assert [to_half_if_safe(tensor).element_size() for tensor in tensors] == [2, 4, 4]


def test_export_whose_logits_differ_is_not_kept(trained, capsys):
    content = checkpoint(trained.parent)
    content["state_dict"]["classifier.bias"][0] = float("nan")
    torch.save(content, "c.pt")
    assert "was not kept" in error_message_of(
        capsys, export.main, "c.pt", "--output", "m.safetensors"
    )
    assert ".onnx" in error_message_of(capsys, export.main, "c.pt", "--output", "m.bin")
    assert os.listdir() == ["c.pt"]


def test_export_in_format_1_still_loads():
    paths = (
        FIXTURES / "format-1" / name for name in ("model.safetensors", "run/model_best.pth.tar")
    )
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(*(load_network(path)(images)[0] for path in paths))
