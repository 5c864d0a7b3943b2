"""Tests that the listing cache never returns a stale listing, however the data was changed."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from hvdarts.loaders.files import stat_signatures
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.listing import list_folder
from hvdarts.loaders.sets.layouts.webdataset import list_shard

LONG_AGO = (1e9, 1e9)


def write_folder(path, *names):
    Path(path).mkdir(exist_ok=True)
    for name in names:
        Path(path, name).touch()
    os.utime(path, LONG_AGO)


def write_shard(path, label):
    with tarfile.open(path, "w") as tar:
        for name in ("0.jpg", "0.cls"):
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % label))
    os.utime(path, LONG_AGO)


def list_with_cache(path, read=list_folder):
    """List `path` through a new listing cache and save the cache, as one launch would."""
    index = ListingIndex("set")
    parts = index.lookup(Path(path), read)
    index.save()
    return parts


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def bucket(monkeypatch):
    """Make the working directory act like a mounted bucket, where stat results never change."""
    device, real, first = os.stat(".").st_dev, Path.stat, {}
    Path("mounts").write_text(
        f"51 2 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - fuse.gcsfuse bucket rw\n"
    )
    monkeypatch.setattr(stat_signatures, "MOUNTS", Path("mounts"))
    monkeypatch.setattr(Path, "stat", lambda path, **k: first.setdefault(path, real(path, **k)))
    stat_signatures._unreliable_devices.cache_clear()
    yield
    stat_signatures._unreliable_devices.cache_clear()


def test_changed_folder_is_listed_again_although_its_mtime_was_restored():
    write_folder("a", "1.jpg")
    list_with_cache("a")
    assert list_with_cache("a", read=None)[0] == b"1.jpg\0"
    write_folder("a", "2.jpg")
    assert list_with_cache("a")[0] == b"1.jpg\x002.jpg\0"


def test_retargeted_link_and_swapped_folder_are_listed_again():
    for name in "abc":
        write_folder(name, f"{name}.jpg")
    Path("current").symlink_to("a")
    list_with_cache("current")
    Path("current").unlink()
    Path("current").symlink_to("b")
    assert list_with_cache("current")[0] == b"b.jpg\0"
    shutil.rmtree("b")
    Path("c").rename("b")
    assert list_with_cache("current")[0] == b"c.jpg\0"


def test_linked_class_folder_appears_once_its_target_exists():
    write_folder("train")
    Path("train/cat").symlink_to("../disk")
    write_folder("train")
    assert list_with_cache("train")[1] == b""
    write_folder("disk")
    assert list_with_cache("train")[1] == b"cat\0"


@pytest.mark.parametrize("on_bucket", [False, True])
def test_rewritten_archive_of_equal_size_and_mtime_is_listed_again(on_bucket, request):
    if on_bucket:
        request.getfixturevalue("bucket")
    for label in (3, 5):
        write_shard("train-0.tar", label)
        assert list_with_cache("train-0.tar", list_shard)[2][0] == label
        assert list_with_cache("train-0.tar", read=None)[2][0] == label


def test_listing_from_another_rank_is_used_only_for_the_same_folder():
    write_folder("a", "1.jpg")
    first = ListingIndex("set")
    first.lookup(Path("a"), list_folder)
    assert ListingIndex("set", first.entries).lookup(Path("a"), None)[0] == b"1.jpg\0"
    Path("a").rename("on the first machine")
    write_folder("a", "2.jpg")
    assert ListingIndex("set", first.entries).lookup(Path("a"), list_folder)[0] == b"2.jpg\0"


def test_bucket_folders_are_listed_at_each_launch_but_shared_among_ranks(bucket):
    write_folder("a", "1.jpg")
    write_shard("train-0.tar", 0)
    first = ListingIndex("set")
    first.lookup(Path("a"), list_folder)
    first.lookup(Path("train-0.tar"), list_shard)
    first.save()
    assert ListingIndex("set", first.entries).lookup(Path("a"), None)[0] == b"1.jpg\0"
    Path("a/2.jpg").touch()
    assert list_with_cache("a")[0] == b"1.jpg\x002.jpg\0"


def test_clearing_the_cache_discards_a_wrong_listing():
    write_folder("a", "1.jpg")
    list_with_cache("a", lambda _: [b"wrong\0", b""])
    ListingIndex("set").clear()
    assert list_with_cache("a")[0] == b"1.jpg\0"
