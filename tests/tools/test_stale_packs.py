"""Tests that packing again picks up changed images, repairs damage, and spares the user's files."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hvdarts import train
from hvdarts.loaders.files.decode import decode
from hvdarts.tools import check, pack
from hvdarts.tools.pack_shards import Shard
from tests.loaders.test_layouts import open_data
from tests.support import FIXTURES, as_args, error_message_of, folder_contents
from tests.tools.test_pack_and_check import interrupted_pack

FLAGS = ("--shard-images", 20, "--workers", 1)
both_kinds = pytest.mark.parametrize("kind", ["--no-raw", "--raw"])


@pytest.fixture
def data(photos):
    return shutil.copytree(photos, Path("data"))


def pack_here(*arguments):
    assert pack.main(as_args(*arguments, *FLAGS)) == 0


def overwrite(path, offset, content):
    """Change bytes in a file, but keep its size and modification time."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def repaint(path):
    """Change a JPEG's pixels in place, but keep its size and modification time."""
    overwrite(path, 30, b"\x63" * 8)  # This offset is in the quantisation table.


def assert_holds_the_source(out):
    for split, source in open_data(data=out).splits.items():
        for i in range(len(source)):
            expected = Image.open(Path("data", split, source.name(i)))
            assert np.array_equal(decode(source.read(i), exif=False), expected)


def drop_records(out):
    """Remove a pack's hashes, so that it looks like a pack of the first release."""
    path = Path(out, "pack.json")
    new = ("raw", "sha256", "sources")
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in new})
    )
    Path(out, ".pack.journal").unlink(missing_ok=True)


@both_kinds
def test_check_names_a_damaged_shard_and_packing_repairs_it(data, kind, capsys):
    pack_here(data, "pack", kind)
    whole = folder_contents("pack")
    sums = {n: hashlib.sha256(c).hexdigest() for n, c in whole.items() if n[0] in "tv"}
    assert json.loads(whole["pack.json"])["sha256"] == sums
    overwrite("pack/train-00001.tar", 1400, bytes(200))
    assert check.main(["--data", "pack", "--num-workers", "0"]) == 1
    output = capsys.readouterr().out
    assert (
        output.count(".tar does not match") == 1 and "pack/train-00001.tar does not match" in output
    )
    assert "train-00001.tar does not match" in error_message_of(capsys, pack.main, "pack", "copy")
    overwrite("pack/val.index.safetensors", len(whole["val.index.safetensors"]) - 3, b"x")
    assert "val.index.safetensors is damaged" in error_message_of(
        capsys, check.main, "--data", "pack"
    )
    pack_here(data, "pack", kind)
    assert folder_contents("pack") == whole


@both_kinds
def test_only_shards_whose_images_changed_are_packed_again(data, kind, capsys):
    pack_here(data, "pack", kind)
    before = {path.name: path.stat().st_ino for path in Path("pack").glob("*.tar")}
    running = open_data(data="pack")
    repaint("data/train/bee/05.jpg")
    repaint("data/val/ant/00.jpg")
    pack_here(shutil.copytree(data, "moved", copy_function=shutil.copy), "pack", kind)
    again = [name for name, inode in before.items() if Path("pack", name).stat().st_ino != inode]
    assert sorted(again) == ["train-00001.tar", "val-00000.tar"]
    assert "train-00001.tar, val-00000.tar again" in capsys.readouterr().out
    assert_holds_the_source("pack")
    assert open_data(data="pack").fingerprint == open_data(data="data").fingerprint
    with pytest.raises(OSError, match=r"train-00001\.tar was replaced"):
        running.train.read(25)
    os.utime("pack/train-00000.tar")  # As people do to keep files on a scratch disk.
    assert np.array_equal(decode(running.train.read(0), False), Image.open("data/train/ant/00.jpg"))


@pytest.mark.parametrize(("finished", "old"), [(False, False), (False, True), (True, True)])
def test_unfinished_packs_and_packs_without_hashes_pick_up_changed_images(
    data, finished, old, monkeypatch, capsys
):
    if finished:
        pack_here(data, "pack")
    else:
        interrupted_pack(monkeypatch, data, "pack", *FLAGS)
    if old:
        drop_records("pack")
    repaint("data/train/ant/03.jpg")
    if old and not finished:  # Such a pack has no record of its tar files.
        assert "--overwrite" in error_message_of(capsys, pack.main, data, "pack", *FLAGS)
        pack_here(data, "pack", "--overwrite")
    else:
        pack_here(data, "pack")
    assert_holds_the_source("pack")


def test_pack_goes_on_after_a_crash_between_a_shard_and_its_hashes(data, monkeypatch):
    real = Shard.write

    def write_and_crash(shard):
        real(shard)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "write", write_and_crash)
        assert pack.main(as_args(data, "pack", *FLAGS)) == 130
    assert Path("pack/train-00000.tar").exists()
    pack_here(data, "pack")
    assert_holds_the_source("pack")


def test_training_refuses_a_pack_whose_update_was_interrupted(data, monkeypatch, capsys):
    pack_here(data, "pack")
    for name in ("ant/00.jpg", "cow/00.jpg"):
        repaint(data / "train" / name)
    interrupted_pack(monkeypatch, data, "pack", *FLAGS)
    assert "unfinished" in error_message_of(capsys, train.main, "--data", "pack")
    pack_here(data, "pack")
    assert_holds_the_source("pack")
    (data / "train/ant/00.jpg").rename(data / "train/bee/moved.jpg")
    assert "other data" in error_message_of(capsys, pack.main, data, "pack", *FLAGS)


def test_pack_never_overwrites_a_users_files_or_its_input(data, monkeypatch, capsys):
    interrupted_pack(monkeypatch, data, "pack", *FLAGS)
    user_files = ["mine.tar", "train-00099.tar", ".download.partial", "val-00000.tar"]
    for name in [*user_files, ".hvdarts.train-00001.tar.77.partial"]:
        Path("pack", name).write_text("mine")
    Path("pack/val-00000.tar").write_text("000000000.jpg")  # As a WebDataset shard begins.
    assert "no record of writing pack/val-00000.tar" in error_message_of(
        capsys, pack.main, data, "pack", *FLAGS
    )
    assert Path("pack", user_files.pop()).rename("kept").read_text() == "000000000.jpg"
    pack_here(data.rename("pack/data"), "pack")
    assert {p.name for p in Path("pack").iterdir() if p.stat().st_size == 4} == set(user_files)
    assert len(open_data(data="pack/data").train) == 63

    Path("links").mkdir()
    for path in Path("pack").glob("[ptv]*"):
        Path("links", path.name).symlink_to(path.resolve())
    assert "is being packed" in error_message_of(capsys, pack.main, "links", "pack", *FLAGS)
    Path("linked").mkdir()
    Path("linked/train").symlink_to(Path("pack/data/train").resolve())
    assert "lies inside" in error_message_of(capsys, pack.main, "linked", "pack/data/train/out")
    inside = ("pack/data/val/out", "--val-dir", "pack/data/val")
    assert "lies inside" in error_message_of(capsys, pack.main, "linked", *inside)
    assert "kept" in error_message_of(capsys, pack.main, "linked", "kept")


def test_pack_names_a_source_file_that_it_cannot_read(data, capsys):
    (data / "train/ant/gone.jpg").symlink_to("nowhere")
    assert "Cannot read data/train/ant/gone.jpg" in error_message_of(
        capsys, pack.main, data, "pack", *FLAGS, code=1
    )


@pytest.mark.parametrize("change", [{"shards": {"train": 3}}, {"sha256": []}, {"classes": None}])
def test_check_names_a_malformed_pack_json(change, capsys):
    path = shutil.copytree(FIXTURES / "pack-2", Path("pack")) / "pack.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "pack.json is damaged" in error_message_of(capsys, check.main, "--data", "pack")


def test_packs_of_earlier_releases_still_open(capsys):
    check.main(as_args("--data", FIXTURES / "format-1/pack", "--num-workers", 0))
    assert "has no checksums" in capsys.readouterr().err
    assert check.main(as_args("--data", FIXTURES / "pack-2", "--num-workers", 0)) == 1
    output = capsys.readouterr().out
    assert "all 2 shards match" in output and "b/empty.png: empty file" in output
    source = open_data(data=str(FIXTURES / "pack-2")).train
    colour, grey = np.arange(72).reshape(4, 6, 3), np.arange(24).reshape(4, 6)
    assert np.array_equal(source.read(0), colour) and np.array_equal(source.read(3), grey)
    assert np.array_equal(decode(source.read(1), exif=True), np.rot90(colour + 100, -1))
