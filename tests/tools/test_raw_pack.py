"""Tests that a raw pack gives the same pixels that Pillow decodes from the source files."""

import json
import os
import re
import resource
import shutil
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import BatchMaker, BatchRequest
from hvdarts.loaders.files.decode import ORIENTATION_TAG, decode
from hvdarts.tools import pack
from tests.loaders import layouts
from tests.loaders.test_layouts import decoded_pairs, expected_pairs, open_data
from tests.support import (
    TINY,
    TRAIN,
    as_args,
    assert_same_run,
    error_message_of,
    running_process,
    train_in_process,
    wait_until,
)


def packed(data, out, *flags):
    assert pack.main(as_args(data, out, "--workers", 1, *flags)) == 0
    return open_data(data=str(out))


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.fixture
def unusual_images(photos):
    """A copy of `photos` plus images in every orientation and several modes, and damaged files."""
    folder = shutil.copytree(photos, Path("odd")) / "train/ant"
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[ORIENTATION_TAG] = orientation
        for mode in ("RGB", "L"):
            noise(80, 60).convert(mode).save(folder / f"turned{orientation}{mode}.jpg", exif=tags)
    for mode, suffix in (("CMYK", "jpg"), ("P", "gif"), ("LA", "png"), ("1", "png")):
        noise(50, 30).convert(mode).save(folder / f"{mode}.{suffix}")
    noise(1, 1).save(folder / "dot.png")
    (folder / "empty.jpg").touch()
    (folder / "text.jpg").write_text("P6\n# orientation 1\n9 9\n255\nshort")
    (folder / "cut.jpg").write_bytes((folder / "00.jpg").read_bytes()[:-300])
    return "odd"


def test_unshrunk_raw_pack_gives_the_same_batches_and_damage_as_its_source(unusual_images):
    datasets = open_data(data=unusual_images), packed(unusual_images, "raw", "--raw", "--original")
    datasets += (packed("raw", "again", "--original"),)
    order = BatchRequest("train", np.arange(len(datasets[0].train)), epoch=3)
    for exif, pad in ((True, None), (False, None), (True, 4)):
        settings = Preprocessing(image_size=24, resize=24, exif=exif), Augmentation(pad=pad)
        plain, *others = (BatchMaker(dataset.splits, *settings)[order] for dataset in datasets)
        assert len(plain.damaged) == 3
        for batch in others:
            assert batch.images.equal(plain.images) and batch.damaged == plain.damaged


def test_shrunk_pixels_match_pillow_and_are_rotated_only_with_exif(unusual_images):
    source = packed(unusual_images, "raw", "--raw", "--long-side", 40).train
    turned = [i for i in range(len(source)) if "turned" in source.name(i)]
    assert len(turned) == 16
    for i in turned:
        smaller = Image.open(f"odd/train/{source.name(i)}").resize((40, 30), Image.LANCZOS)
        assert np.array_equal(source.read(i), smaller)  # Grey stays one channel.
        for exif, expected in ((False, smaller), (True, ImageOps.exif_transpose(smaller))):
            assert np.array_equal(decode(source.read(i), exif), expected.convert("RGB"))
    with tarfile.open("raw/train-00000.tar") as tar:
        member = Image.open(tar.extractfile(f"{turned[1]:09}.ppm"))
        assert np.array_equal(member, source.read(turned[1]))


def test_arrays_of_small_grey_images_pack_unchanged():
    dataset = packed(layouts.write(layouts.idx, Path("set"))["data"], "raw", "--raw")
    assert decoded_pairs(dataset.train) == expected_pairs(layouts.TRAIN)
    assert decoded_pairs(dataset.val) == expected_pairs(layouts.VAL)
    assert dataset.train.read(0).shape == (32, 32) and not dataset.mirror


def test_only_a_raw_pack_has_a_version_that_the_first_release_refuses(photos, capsys):
    for out, version in (("--raw", 2), ("--no-raw", 1)):
        packed(photos, f"pack{version}", out)
        assert json.loads(Path(f"pack{version}/pack.json").read_text())["version"] == version
    assert "other data or settings" in error_message_of(capsys, pack.main, photos, "pack1", "--raw")
    assert "--quality" in error_message_of(capsys, pack.main, photos, "x", "--raw", "--quality", 50)


def test_raw_pack_states_its_size_first_and_writes_nothing_if_the_disk_is_too_small(
    photos, monkeypatch, capsys
):
    data = shutil.copytree(photos, Path("data"))
    noise(1600, 1200).save(data / "train/ant/large.jpg")
    packed(data, "raw", "--raw", "--original")
    stated = float(re.match(r"The raw pack needs ([\d.]+) MB", capsys.readouterr().out)[1])
    taken = sum(path.stat().st_size for path in Path("raw").iterdir())
    assert stated == pytest.approx(taken / 1e6, abs=0.06)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=taken - 50_000))
    message = error_message_of(capsys, pack.main, data, "new/raw", "--raw", "--original")
    assert f"needs {stated} MB" in message and not Path("new").exists()


@pytest.mark.parametrize("kind", ["--no-raw", "--raw"])
def test_open_shards_stay_within_the_open_file_limit(photos, kind):
    packed(photos, "pack", kind, "--shard-images", 1)
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    limit = 2 * before + 16
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        dataset = open_data(data="pack")
        assert len(decoded_pairs(dataset.train) + decoded_pairs(dataset.val)) == 84
        assert psutil.Process().num_fds() - before <= limit // 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_killed_run_on_a_raw_pack_resumes_exactly(photos):
    packed(photos, "raw", "--raw", "--long-side", 40)
    flags = [*TINY, "--data", "raw", "--epochs", 12, "--num-workers", 1]
    train_in_process(*flags, "--save", "unbroken")
    with running_process([sys.executable, TRAIN, *flags, "--save", "run"]) as process:
        wait_until(lambda: os.path.exists("run/checkpoint.1.pth.tar"), process)
        process.kill()
        assert process.wait() == -9
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "unbroken")
