"""Tests of `hvdarts pack`, and of the data checks in `hvdarts check`."""

import io
import itertools
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from hvdarts import infer, train
from hvdarts.loaders.files.decode import ORIENTATION_TAG, decode
from hvdarts.tools import check, pack
from hvdarts.tools.pack_images import PackEncoding
from tests.loaders.test_layouts import open_data
from tests.support import (
    TINY,
    as_args,
    assert_same_run,
    error_message_of,
    folder_contents,
    train_in_process,
)


@pytest.mark.parametrize(("kind", "suffix"), [("--no-raw", "jpg"), ("--raw", "ppm")])
def test_pack_shrinks_only_training_images_and_scores_like_its_source(
    photos, trained, kind, suffix
):
    flags = [kind, "--long-side", 32, "--shard-images", 20, "--workers", 2]
    assert pack.main(as_args(photos, "pack", *flags)) == 0
    dataset = open_data(data="pack")
    assert max(decode(dataset.train.read(0), exif=True).size) == 32
    assert dataset.val.read(3) == (photos / "val" / dataset.val.name(3)).read_bytes()
    with tarfile.open("pack/train-00003.tar") as tar:
        assert tar.getnames()[:2] == [f"000000060.{suffix}", "000000060.cls"]
    for name, data in (("a.json", photos), ("b.json", "pack")):
        assert infer.main(as_args("--checkpoint", trained, "--data", data, "--output", name)) == 0
    assert Path("a.json").read_text() == Path("b.json").read_text()


def test_run_resumes_exactly_on_a_pack_of_original_images(photos):
    assert pack.main(as_args(photos, "pack", "--original")) == 0
    assert pack.main(as_args(photos, "raw", "--original", "--raw")) == 0
    flags = [*TINY, "--epochs", 1]
    train_in_process(*flags, "--data", photos, "--save", "unbroken")
    train_in_process(*flags, "--data", photos, "--save", "run", "--time-limit", "0s")
    train_in_process(*flags, "--data", "raw", "--save", "run", "--time-limit", "0s")
    train_in_process(*flags, "--data", "pack", "--save", "run", "--time-limit", "0s")
    train_in_process(*flags, "--data", "raw", "--save", "run")
    assert_same_run("run", "unbroken")


def test_shrinking_keeps_the_orientation_and_a_panoramas_height():
    tags, output = Image.Exif(), io.BytesIO()
    tags[ORIENTATION_TAG] = 6
    Image.new("RGB", (2000, 500)).save(output, "JPEG", exif=tags)
    smaller = PackEncoding(400, 90).stored(output.getvalue())[1]
    assert (decode(smaller, exif=False).size, decode(smaller, exif=True).size) == (
        (1024, 256),
        (256, 1024),
    )


def interrupted_pack(monkeypatch, *flags, after=25):
    """Run `hvdarts pack`, and interrupt it once it has stored `after` training images."""
    real, count = PackEncoding.stored, itertools.count()

    def stored(encoding, payload):
        if encoding != PackEncoding() and next(count) == after:
            raise KeyboardInterrupt
        return real(encoding, payload)

    with monkeypatch.context() as patch:
        patch.setattr(PackEncoding, "stored", stored)
        assert pack.main(as_args(*flags)) == 130


@pytest.mark.parametrize("kind", ["--no-raw", "--raw"])
def test_interrupted_pack_continues_where_it_stopped(photos, kind, monkeypatch, capsys):
    flags = as_args(kind, "--shard-images", 10, "--workers", 1)
    assert pack.main([str(photos), "whole", *flags]) == 0
    interrupted_pack(monkeypatch, photos, "pack", *flags)
    assert "unfinished" in error_message_of(capsys, train.main, "--data", "pack")
    assert "other data or settings" in error_message_of(
        capsys, pack.main, photos, "pack", "--original"
    )
    done = Path("pack/train-00001.tar").stat().st_ino
    assert pack.main([str(photos), "pack", *flags]) == 0
    assert (
        folder_contents("pack") == folder_contents("whole")
        and Path("pack/train-00001.tar").stat().st_ino == done
    )

    Path("pack/val-00000.tar").write_bytes(b"cut")
    assert "cut short" in error_message_of(capsys, train.main, "--data", "pack")
    assert pack.main([str(photos), "pack", *flags]) == 0 and folder_contents(
        "pack"
    ) == folder_contents("whole")
    Path("pack/pack.json").write_text(json.dumps({"version": 99}))
    assert "Upgrade" in error_message_of(capsys, train.main, "--data", "pack")
    assert "not empty" in error_message_of(capsys, pack.main, photos, ".")


@pytest.mark.parametrize("workers", [0, 2])
def test_check_reports_damaged_files_and_files_in_both_splits(photos, workers, capsys):
    data = shutil.copytree(photos, Path("data"))
    Image.open(data / "val/ant/04.jpg").save(data / "train/bee/copy.png")
    (data / "val/cow/01.jpg").write_bytes(b"")
    assert check.main(as_args("--data", data, "--num-workers", workers)) == 1
    output = capsys.readouterr().out
    for line in (
        "bee: 22 + 7",
        "Damaged: val image cow/01.jpg: empty file",
        "train bee/copy.png is val ant/04.jpg",
        "Found 2",
        "built with Gloo",
    ):
        assert line in output
    assert "cannot write" in error_message_of(capsys, check.main, "--save", "/proc/run")
