"""Tests of training, searching and scoring on 16 px images, such as those of ImageNet16-120."""

import json
from pathlib import Path

import pytest
from PIL import Image

from hvdarts import infer, search
from hvdarts.tools import describe
from tests.support import as_args, checkpoint, error_message_of, train_in_process, write_photos

CELL = "|nor_conv_3x3~0|+|nor_conv_3x3~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_3x3~1|skip_connect~2|"  # noqa: E501
QUICK = [
    *("--data", "d", "--layers", 3, "--init-channels", 4, "--global-batch-size", 8),
    *("--epochs", 1, "--num-workers", 0, "--no-cuda", "--save", "run"),
]


@pytest.fixture
def tiny_photos():
    for path in write_photos(Path("d"), counts=(6, 2)).rglob("*.jpg"):
        Image.open(path).crop((0, 0, 16, 16)).save(path)


def test_nb201_network_has_the_mult_adds_of_16_px_images(capsys):
    assert describe.main(as_args(CELL, "--classes", 120, "--image-size", 16)) == 0
    # A 3×3 convolution that keeps the width costs the same in all three stages.
    convolution = 9 * 16 * 16 * 16**2
    stem, cells, classifier = 9 * 3 * 16 * 16**2, 15 * 3 * convolution, 64 * 120
    block = convolution // 2 + convolution + 16 * 32 * 8**2
    assert f"Mult-adds: {stem + cells + 2 * block + classifier:,} " in capsys.readouterr().out


def test_16_px_images_train_with_the_auxiliary_head_and_are_scored_at_that_size(tiny_photos):
    train_in_process(*QUICK, "--arch", "DARTS_V2", "--auxiliary")
    stored = checkpoint("run")
    assert stored["network"]["image_size"] == stored["preprocessing"]["resize"] == 16
    flags = ["--checkpoint", "run/checkpoint.pth.tar", "--data", "d", "--image-size", 16]
    assert infer.main(as_args(*flags, "--num-workers", 0, "--no-cuda", "--output", "s.json")) == 0
    top1 = stored["progress"]["history"][-1]["val_top1"]
    assert json.loads(Path("s.json").read_text())["top1"] == pytest.approx(top1)


def test_16_px_images_are_searched_at_that_size(tiny_photos):
    flags = ["--recipe", "fair-darts", "--candidates", "skip_connect", "dil_conv_5x5", "--nodes", 1]
    assert search.main(as_args(*QUICK, *flags, "--derive", "darts")) == 0
    assert checkpoint("run")["network"]["image_size"] == 16


@pytest.mark.parametrize(
    ("arch", "size", "advice"),
    [
        ("DARTS_V2", 16, "--network cifar"),
        ("squeezenet1_1", 16, "cannot take 16 px"),
        (CELL, 15, "--image-size must be at least 16"),
    ],
)
def test_a_size_too_small_for_the_network_is_refused(capsys, arch, size, advice):
    assert advice in error_message_of(capsys, describe.main, arch, "--image-size", size)
