"""Reads class folders from a zip file without unpacking it."""

import mmap
import zipfile
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.listing import is_clutter, is_image
from hvdarts.loaders.files.source import ImagePayload, ImageSource, NameList, source_from_labels
from hvdarts.loaders.labels.spellings import merge_look_alikes
from hvdarts.loaders.sets.layouts.base import (
    DataLocation,
    DetectedLayout,
    is_wrapper,
    layout_from_readers,
    shared_depth,
    split_in_name,
)
from hvdarts.loaders.sets.layouts.nesting import relabel_nested
from hvdarts.utils.errors import UsageError

MAX_IMAGE_BYTES = 1 << 30


class _SeekableMap(mmap.mmap):
    """A memory-mapped file that ZipFile can read in place of an open file.

    Forked DataLoader workers would share the seek position of an open file, and disturb each
    other's reads. With a memory map, each worker has its own position.
    """

    def seekable(self) -> bool:
        return True


class ZipStore:
    """Reads images from a zip file by their member names."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self.archive = zipfile.ZipFile(
                    _SeekableMap(file.fileno(), 0, access=mmap.ACCESS_READ)
                )  # type: ignore[call-overload]
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise UsageError(f"{path} is cut short or not a zip file. Fetch it again.") from None

    def read(self, row: int, name: str) -> ImagePayload:
        with self.archive.open(name) as file:
            return file.read(MAX_IMAGE_BYTES)


def _read_split(
    location: DataLocation, store: ZipStore, images: list[list[str]], unpack_error: UsageError
) -> ImageSource:
    """Build a split from images in a zip file, labelled by their class folders.

    `images` has each image's path, split at the slashes. Leading folders that all the images share
    are not taken as classes. If the paths do not fit the pattern CLASS/IMAGE, this raises
    `unpack_error`, which tells the user to unpack the zip file.
    """
    skipped = shared_depth(components[:-2] for components in images)
    if any(len(components) < skipped + 2 for components in images):
        raise unpack_error
    names = NameList.from_strings("/".join(components) for components in images)
    source = source_from_labels(names, [components[skipped] for components in images], store)
    has_deeper_classes = len(source.classes) == 1 and any(
        components[skipped + 2 :] for components in images
    )
    if has_deeper_classes or all(
        split_in_name(name) or is_wrapper(name) for name in source.classes
    ):
        raise unpack_error
    source = merge_look_alikes(source, location.index.lenient or location.is_literal)
    return relabel_nested(source, location, location.path, skipped)


def read_zip(location: DataLocation) -> DetectedLayout | None:
    """Return readers for the splits in a zip file of class folders.

    Raises a UsageError for a zip file with any other structure.
    """
    store = ZipStore(location.path)
    members = [name.split("/") for name in sorted(set(store.archive.namelist()))]
    members = [components for components in members if not any(map(is_clutter, components))]
    images = [components for components in members if is_image(components[-1])]
    unpack_error = UsageError(
        f"{location.path} is a zip file, and only plain class folders are read in place. Unpack "
        "it, and give the folder as --data."
    )
    lists = (p[-1] for p in members if p[-1].endswith((".csv", ".jsonl", ".txt")))
    encrypted = any(member.flag_bits & 1 for member in store.archive.infolist())
    if not images or encrypted or any(split_in_name(name) or "metadata" in name for name in lists):
        raise unpack_error
    top = shared_depth(components[:-3] for components in images)
    folders: dict[str, list[list[str]]] = {}
    for components in images:
        folders.setdefault(components[min(top, len(components) - 1)], []).append(components)
    folder_splits = ((split_in_name(name), name) for name in folders)
    named = [(split, name) for split, name in folder_splits if split]
    splits = {split: folders[name] for split, name in named}
    if 2 * len(named) <= len(folders):
        splits = {"train": images}
    elif len(splits) < len(named):
        raise unpack_error
    readers = {
        split: partial(_read_split, location, store, paths, unpack_error)
        for split, paths in splits.items()
    }
    return layout_from_readers("class folders in a zip file", readers)
