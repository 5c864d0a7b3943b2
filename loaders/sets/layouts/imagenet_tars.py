"""Reads ImageNet's official tar files without unpacking them."""

import tarfile
from functools import partial
from pathlib import Path, PurePosixPath

from hvdarts.loaders.files.archives import (
    RangeStore,
    TarMember,
    encode_members,
    iter_tar_files,
    list_tar_images,
    open_tar,
)
from hvdarts.loaders.files.listing import decode_names
from hvdarts.loaders.files.source import ImageSource, NameList, source_from_labels
from hvdarts.loaders.labels.flat_folder import find_label_file, label_flat_images
from hvdarts.loaders.sets.layouts.base import DataLocation, DetectedLayout


def _list_train(path: Path) -> list[bytes]:
    """List the images in ImageNet's training archive, a tar file with an inner tar for each class.

    Returns two byte strings: the images' zero-terminated names, and their int64 (offset, size)
    pairs.
    """
    members: list[TarMember] = []
    with open_tar(path) as outer:
        for entry in (entry for entry in iter_tar_files(outer) if entry.name.endswith(".tar")):
            wnid = PurePosixPath(entry.name).stem
            with tarfile.open(fileobj=outer.extractfile(entry), mode="r:") as inner:
                images = list_tar_images(inner, entry.offset_data)
            members += [(f"{wnid}/{name}", offset, size) for name, offset, size in images]
    return encode_members(sorted(members))


def _list_val(path: Path) -> list[bytes]:
    with open_tar(path) as tar:
        return encode_members(sorted(list_tar_images(tar)))


def _read_train(path: Path, location: DataLocation) -> ImageSource:
    names, spans = location.index.lookup(path, _list_train)
    labels = [name.partition("/")[0] for name in decode_names(names)]
    return source_from_labels(NameList(names), labels, RangeStore.from_spans([path], [spans]))


def _read_val(path: Path, location: DataLocation) -> ImageSource:
    names, spans = location.index.lookup(path, _list_val)
    labels = location.val_labels or find_label_file(location.path)
    return label_flat_images(
        NameList(names),
        RangeStore.from_spans([path], [spans]),
        path,
        labels,
        location.index.lenient,
    )


def find_official_tars(location: DataLocation) -> DetectedLayout | None:
    """Detect ImageNet's official tar files, unless an unpacked train/ exists beside them."""
    train = location.first_existing("ILSVRC2012_img_train.tar")
    val = location.first_existing("ILSVRC2012_img_val.tar")
    unpacked = location.first_existing("train")  # Archives are often left in place after unpacking.
    if (train is None and val is None) or unpacked:
        return None
    return DetectedLayout(
        "ImageNet's official tar files",
        partial(_read_train, train, location) if train else None,
        partial(_read_val, val, location) if val else None,
    )
