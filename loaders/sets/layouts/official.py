"""ImageNet's official tar files, read in place."""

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
    """It holds one tar file for each class."""
    members: list[Member] = []
    with open_tar(path) as outer:
        for entry in (entry for entry in files_in(outer) if entry.name.endswith(".tar")):
            wnid = PurePosixPath(entry.name).stem
            with tarfile.open(fileobj=outer.extractfile(entry), mode="r:") as inner:
                found = images_in(inner, entry.offset_data)
            members += [(f"{wnid}/{name}", offset, size) for name, offset, size in found]
    return as_blocks(sorted(members))


def _list_val(path: Path) -> list[bytes]:
    with open_tar(path) as tar:
        return as_blocks(sorted(images_in(tar)))


def _train(path: Path, place: Place) -> Source:
    names, spans = place.index.lookup(path, _list_train)
    labels = [name.partition("/")[0] for name in split_block(names)]
    return labelled(Names(names), labels, RangeStore.of([path], [spans]))


def _val(path: Path, place: Place) -> Source:
    names, spans = place.index.lookup(path, _list_val)
    labels = place.val_labels or usual_file(place.path)
    return label_flat(
        Names(names), RangeStore.of([path], [spans]), path, labels, place.index.lenient
    )


def find_official_tars(place: Place) -> Found | None:
    train, val = place.child("ILSVRC2012_img_train.tar"), place.child("ILSVRC2012_img_val.tar")
    unpacked = place.child("train")  # Archives are often left beside what came out of them.
    if (train is None and val is None) or unpacked:
        return None
    return Found(
        "ImageNet's official tar files",
        partial(_train, train, place) if train else None,
        partial(_val, val, place) if val else None,
    )
