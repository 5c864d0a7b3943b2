"""Reads ImageNet's official tar files without unpacking them."""

import tarfile
from functools import partial
from pathlib import Path, PurePosixPath

from hvdarts.loaders.files.archives import (
    Member,
    RangeStore,
    as_blocks,
    files_in,
    images_in,
    open_tar,
)
from hvdarts.loaders.files.listing import split_block
from hvdarts.loaders.files.source import Names, Source, labelled
from hvdarts.loaders.labels.flat_folder import label_flat, usual_file
from hvdarts.loaders.sets.layouts.base import Found, Place


def _list_train(path: Path) -> list[bytes]:
    """List the images in ImageNet's training archive, which holds one inner tar file for each
    class.
    """
    members: list[Member] = []
    with open_tar(path) as outer:
        for entry in (entry for entry in files_in(outer) if entry.name.endswith(".tar")):
            wnid = PurePosixPath(entry.name).stem
            with tarfile.open(fileobj=outer.extractfile(entry), mode="r:") as inner:
                images = images_in(inner, entry.offset_data)
            members += [(f"{wnid}/{name}", offset, size) for name, offset, size in images]
    return as_blocks(sorted(members))


def _list_val(path: Path) -> list[bytes]:
    with open_tar(path) as tar:
        return as_blocks(sorted(images_in(tar)))


def _train(path: Path, location: Place) -> Source:
    names, spans = location.index.lookup(path, _list_train)
    labels = [name.partition("/")[0] for name in split_block(names)]
    return labelled(Names(names), labels, RangeStore.of([path], [spans]))


def _val(path: Path, location: Place) -> Source:
    names, spans = location.index.lookup(path, _list_val)
    labels = location.val_labels or usual_file(location.path)
    return label_flat(
        Names(names), RangeStore.of([path], [spans]), path, labels, location.index.lenient
    )


def find_official_tars(location: Place) -> Found | None:
    """Detect ImageNet's official tar files, unless an unpacked train/ exists beside them."""
    train, val = (
        location.child("ILSVRC2012_img_train.tar"),
        location.child("ILSVRC2012_img_val.tar"),
    )
    unpacked = location.child("train")  # Archives are often left in place after unpacking.
    if (train is None and val is None) or unpacked:
        return None
    return Found(
        "ImageNet's official tar files",
        partial(_train, train, location) if train else None,
        partial(_val, val, location) if val else None,
    )
