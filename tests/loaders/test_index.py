"""The cached listing is never older than the data, however the data came to change."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from hvdarts.loaders.files import stamps
from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.listing import list_folder
from hvdarts.loaders.sets.layouts.webdataset import list_shard

LONG_AGO = (1e9, 1e9)


def folder_of(path, *names):
    Path(path).mkdir(exist_ok=True)
    for name in names:
        Path(path, name).touch()
    os.utime(path, LONG_AGO)


def shard_of(path, label):
    with tarfile.open(path, "w") as tar:
        for name in ("0.jpg", "0.cls"):
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % label))
    os.utime(path, LONG_AGO)


def listed(path, read=list_folder):
    """As one start of the program would list it."""
    index = Index("set")
    parts = index.lookup(Path(path), read)
    index.save()
    return parts


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def bucket(monkeypatch):
    """This folder as a mounted bucket, in which no time stamp or inode tells of a change."""
    device, real, first = os.stat(".").st_dev, Path.stat, {}
    Path("mounts").write_text(
        f"51 2 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - fuse.gcsfuse bucket rw\n"
    )
    monkeypatch.setattr(stamps, "MOUNTS", Path("mounts"))
    monkeypatch.setattr(Path, "stat", lambda path, **k: first.setdefault(path, real(path, **k)))
    stamps._vague_devices.cache_clear()
    yield
    stamps._vague_devices.cache_clear()


def test_a_folder_whose_time_was_restored():
    folder_of("a", "1.jpg")
    listed("a")
    assert listed("a", read=None)[0] == b"1.jpg\0"
    folder_of("a", "2.jpg")
    assert listed("a")[0] == b"1.jpg\x002.jpg\0"


def test_a_link_that_points_elsewhere_and_a_folder_that_was_swapped():
    for name in "abc":
        folder_of(name, f"{name}.jpg")
    Path("current").symlink_to("a")
    listed("current")
    Path("current").unlink()
    Path("current").symlink_to("b")
    assert listed("current")[0] == b"b.jpg\0"
    shutil.rmtree("b")
    Path("c").rename("b")
    assert listed("current")[0] == b"c.jpg\0"


def test_a_linked_class_whose_disk_was_not_mounted():
    folder_of("train")
    Path("train/cat").symlink_to("../disk")
    folder_of("train")
    assert listed("train")[1] == b""
    folder_of("disk")
    assert listed("train")[1] == b"cat\0"


@pytest.mark.parametrize("on_bucket", [False, True])
def test_an_archive_of_equal_size_and_time_with_another_label(on_bucket, request):
    if on_bucket:
        request.getfixturevalue("bucket")
    for label in (3, 5):
        shard_of("train-0.tar", label)
        assert listed("train-0.tar", list_shard)[2][0] == label
        assert listed("train-0.tar", read=None)[2][0] == label


def test_another_ranks_listing_holds_only_for_the_very_same_folder():
    folder_of("a", "1.jpg")
    first = Index("set")
    first.lookup(Path("a"), list_folder)
    assert Index("set", first.entries).lookup(Path("a"), None)[0] == b"1.jpg\0"
    Path("a").rename("on the first machine")
    folder_of("a", "2.jpg")
    assert Index("set", first.entries).lookup(Path("a"), list_folder)[0] == b"2.jpg\0"


def test_a_buckets_folders_are_listed_at_each_start_but_once_for_all_ranks(bucket):
    folder_of("a", "1.jpg")
    shard_of("train-0.tar", 0)
    first = Index("set")
    first.lookup(Path("a"), list_folder)
    first.lookup(Path("train-0.tar"), list_shard)
    first.save()
    assert Index("set", first.entries).lookup(Path("a"), None)[0] == b"1.jpg\0"
    Path("a/2.jpg").touch()
    assert listed("a")[0] == b"1.jpg\x002.jpg\0"


def test_a_listing_can_be_forgotten():
    folder_of("a", "1.jpg")
    listed("a", lambda _: [b"wrong\0", b""])
    Index("set").forget()
    assert listed("a")[0] == b"1.jpg\0"
