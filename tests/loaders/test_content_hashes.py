"""Tests that images are equal only if all their bytes are, at any size of data set."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hvdarts.loaders.files import content_hashes, stat_signatures
from hvdarts.loaders.sets import hashing
from hvdarts.loaders.sets.data_provenance import describe_data_change, record_dataset
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.scoring_splits import open_split
from hvdarts.loaders.sets.stale_packs import require_current_pack
from hvdarts.models.provenance import IMAGENET, Provenance, UsedImages
from hvdarts.tools import pack
from hvdarts.utils.errors import UsageError
from tests.support import as_args


def write_spot(path, number):
    """Write a 30 KB black image with one spot, which lies outside the 12 KB of a partial hash."""
    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[25, number % 100] = (255, number // 100, 0)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_split(folder, first, count=20):
    for number in range(first, first + count):
        write_spot(f"{folder}/{'ab'[number % 2]}/{number}.bmp", number)


@pytest.fixture
def spots():
    for number, split in enumerate(("train", "val", "test")):
        write_split(f"d/{split}", 100 * number)


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(hashing, "MAX_FULLY_HASHED", 10)
        monkeypatch.setattr(hashing, "SAMPLE_ONE_IN", 8)


def open_data(data="d", used=UsedImages(), **options):
    paths = DataPaths(data, **options)
    return open_dataset(paths, paths.index(), used=used)


def open_test(run, data="d"):
    paths = DataPaths(data)
    return open_split("test", paths, paths.index(), run)


def test_equal_borders_neither_invent_nor_hide_a_leak(spots, either_size):
    dataset = open_data()
    assert len(set(hashing.partial_hashes(dataset.val))) == 1
    run = record_dataset(Provenance(), dataset)
    assert len(dataset.val) == len(open_test(run).source) == 20
    for split in ("val", "test"):
        shutil.copy("d/train/a/4.bmp", f"d/{split}/a/renamed.bmp")
    dataset = open_data()
    assert len(dataset.val) == 20 and "a/renamed.bmp" in dataset.notes[-1]
    assert len(open_test(record_dataset(Provenance(), dataset)).source) == 20
    shutil.copytree("d/train", "d/val", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="trained this network"):
        open_data()


def test_copies_stay_together_in_a_set_of_any_size(either_size):
    write_split("d", 0)
    for path in list(Path("d").glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    train, val = open_data(val_fraction=0.4).splits.values()
    assert len(train) + len(val) == 40 and len(val)
    assert not set(map(train.read, range(len(train)))) & set(map(val.read, range(len(val))))


def test_a_run_that_recorded_only_partial_hashes_is_still_protected(spots):
    partial = hashing.known_hashes(hashing.partial_hashes(open_data().train))
    with pytest.raises(UsageError, match="trained this network"):
        open_test(Provenance(trained=UsedImages(contents=partial)))


def test_a_file_is_read_once_and_again_only_when_it_changes(spots, monkeypatch):
    monkeypatch.setattr(stat_signatures, "SETTLE_SECONDS", 0)
    read, hash_image = [], content_hashes._hash_image

    def counting(source, i, whole):
        read.append(source.name(i))
        return hash_image(source, i, whole)

    monkeypatch.setattr(content_hashes, "_hash_image", counting)
    record = record_dataset(Provenance(), open_data()).data
    assert len(read) == 40
    assert describe_data_change(record, open_data()) is None and len(read) == 40
    before = os.stat("d/train/b/3.bmp")
    write_spot("d/train/b/3.bmp", 999)
    os.utime("d/train/b/3.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert describe_data_change(record, open_data()) == "pixels"
    assert read[40:] == ["b/3.bmp"]
    assert describe_data_change(replace(record, whole_content=""), open_data()) is None


def test_a_test_set_is_identified_by_its_images_and_labels_and_not_by_names(spots):
    identity = open_test(Provenance()).identity
    assert pack.main(as_args("d", "p", "--workers", 1)) == 0
    assert open_test(Provenance(), "p").identity == identity
    os.rename("d/test/a/200.bmp", "d/test/a/z.bmp")
    assert open_test(Provenance()).identity == identity
    os.rename("d/test/a/z.bmp", "d/test/b/z.bmp")
    relabelled = open_test(Provenance()).identity
    write_spot("d/test/b/z.bmp", 999)
    assert len({identity, relabelled, open_test(Provenance()).identity}) == 3


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: write_spot("d/train/a/0.bmp", 999), "its pixels"),
        (lambda: os.renames("d/val/a/100.bmp", "d/val/c/100.bmp"), "can no longer be read"),
        (lambda: write_spot("d/test/a/200.bmp", 999), "its test images' pixels"),
        (lambda: os.rename("d/test/a/200.bmp", "d/test/b/200.bmp"), "test images' file names or"),
    ],
)
def test_any_change_to_its_source_makes_a_pack_stale(spots, change, expected):
    assert pack.main(as_args("d", "p", "--workers", 1)) == 0
    val = open_data("p").val
    assert require_current_pack(DataPaths("p"), False, val) == []
    change()
    with pytest.raises(UsageError, match=f"{expected}.*--accept-changed-data"):
        require_current_pack(DataPaths("p"), False, val)
    assert pack.main(as_args("p", "again", "--workers", 1)) == 2
    assert expected in require_current_pack(DataPaths("p"), True, val)[0]


@pytest.mark.parametrize("name", ["n01440764_10026.JPEG", "n0153282900000005.jpg"])
def test_weights_that_learnt_imagenet_are_not_scored_on_its_training_images(spots, name):
    pretrained = UsedImages() | UsedImages(public_sets=(IMAGENET,))
    os.rename("d/val/a/102.bmp", "d/val/a/ILSVRC2012_val_00000001.JPEG")
    assert len(open_data(used=pretrained).val) == 20
    os.rename("d/val/a/100.bmp", f"d/val/a/{name}")
    assert len(open_data().val) == 20
    with pytest.raises(UsageError, match="ImageNet's training images"):
        open_data(used=pretrained)


def test_a_large_set_is_hashed_again_when_one_of_its_folders_changes(spots, monkeypatch):
    monkeypatch.setattr(hashing, "MAX_FULLY_HASHED", 10)
    monkeypatch.setattr(stat_signatures, "SETTLE_SECONDS", 0)
    Image.new("RGB", (9, 9), "red").save("d/val/a/100.bmp")
    assert len(open_data().val) == len(open_data().val) == 20
    shutil.copy("d/val/a/100.bmp", "new.bmp")
    os.replace("new.bmp", "d/train/a/0.bmp")
    assert len(open_data().val) == 19
