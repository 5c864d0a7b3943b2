"""Reads data sets whose splits are text files with one image on each line.

A line has either a path and a label, as in Caffe, or only the path of an image in a class folder.
"""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import decode_names
from hvdarts.loaders.files.source import FileStore, ImageSource, is_number, source_from_labels
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.listed_images import locate_images
from hvdarts.loaders.labels.overlap import ListedSplit, with_overlap_check
from hvdarts.loaders.labels.spellings import merge_look_alikes
from hvdarts.loaders.labels.tables import (
    LabelEntry,
    line_error,
    numbered_lines,
    read_labelled_list,
    read_path_list,
)
from hvdarts.loaders.sets.layouts.base import (
    DataLocation,
    DetectedLayout,
    exact_split,
    is_wrapper,
    layout_from_readers,
    shared_depth,
)
from hvdarts.loaders.sets.layouts.folders import find_data_subfolder, read_validation_folder
from hvdarts.loaders.sets.layouts.nesting import folder_levels, is_grouped_by_letter
from hvdarts.utils.errors import UsageError

# Names of split lists that lie beside an images/ folder: those of Food-101, MIT Indoor and DTD's
# first fold, and two generic ones.
_LIST_NAMES = ("meta/{}.txt", "{}Images.txt", "labels/{}1.txt", "{}_list.txt", "splits/{}.txt")


def _label_by_folder(path: Path, entries: list[LabelEntry], location: DataLocation) -> ImageSource:
    """Build a split from a text file of image paths, taking each image's class from its folder.

    Leading folders that all the images share are not part of the class name.
    """
    names = locate_images(path, entries, location.index, location.path)
    parents = [posixpath.dirname(name) for name in decode_names(names.block)]
    shared = shared_depth(folder.split("/")[:-1] for folder in set(parents))
    levels = {folder: folder_levels(folder.split("/", shared)[-1]) for folder in set(parents)}
    grouped = is_grouped_by_letter(levels.values())
    classes = {}
    for folder, path_parts in levels.items():
        skip_first = grouped or (len(path_parts) > 1 and exact_split(path_parts[0]))
        classes[folder] = "/".join(path_parts[1:] if skip_first else path_parts)
    for entry, name in zip(entries, map(classes.__getitem__, parents), strict=True):
        if not name or is_wrapper(name) or (len(classes) == 1 and exact_split(name)):
            problem = f"{entry.name!r} has no label and is in no class folder. Write: a.jpg 7"
            raise line_error(path, entry.line, problem)
    source = source_from_labels(
        names, [classes[folder] for folder in parents], FileStore(location.path)
    )
    return merge_look_alikes(source, location.index.lenient)


def _read_split(path: Path, entries: list[LabelEntry], location: DataLocation) -> ImageSource:
    """Build a split from the lines of a list file such as train.txt.

    If the lines have no labels, each image's folder gives its class.
    """
    if not entries:
        raise UsageError(f"{path} is empty. List an image on each line, or remove the file.")
    if not entries[0].label:
        return _label_by_folder(path, entries, location)
    names = locate_images(path, entries, location.index, location.path)
    store = FileStore(location.path)
    if not all(is_number(entry.label) for entry in entries):
        return source_from_labels(names, [entry.label for entry in entries], store)
    labels = np.array([int(entry.label) for entry in entries], np.int32)
    source = ImageSource(names, numbered_classes(labels, path.parent), labels, store)
    # If labels and folders correspond one to one, name each class after its folder.
    pairs = {(int(e.label), posixpath.basename(posixpath.dirname(e.name))) for e in entries}
    folders = [folder for _, folder in sorted(pairs)]
    one_to_one = (
        len(folders)
        == len(set(folders))
        == len({label for label, _ in pairs})
        == len(source.classes)
    )
    if one_to_one and all(folders) and not any(map(is_number, folders)):
        return replace(source, classes=folders)
    return source


def _listed_split(
    path: Path, location: DataLocation, read: Callable[[], list[LabelEntry]] | None = None
) -> ListedSplit:
    """Return an object that lazily loads one split from a list file such as train.txt.

    `read` is an optional replacement for the default parser of the file.
    """
    entries = cache(read or (lambda: read_path_list(path) or read_labelled_list(path)))
    return ListedSplit(path, entries, location.path, lambda: _read_split(path, entries(), location))


def _labelled_test_list(path: Path | None) -> Path | None:
    """Return `path`, a text file that lists test images, or None if the images are unlabelled.

    They count as unlabelled if the lines have no labels and all the images are in the same folder.
    """
    unlabelled = read_path_list(path) if path else None
    folders = {posixpath.dirname(entry.name) for entry in unlabelled or ()}
    return None if len(folders) == 1 else path


def find_lists(location: DataLocation) -> DetectedLayout | None:
    """Detect a data set that is split by train.txt, and optionally by val.txt and test.txt."""
    train = location.first_existing("train.txt")
    val = location.first_existing("val.txt")
    folder = location.first_existing("val")
    if train is None:
        return None
    unlabelled = read_path_list(train)
    splits = {
        "train": _listed_split(train, location, lambda: unlabelled or read_labelled_list(train))
    }
    val = None if location.val_labels else val
    if unlabelled and not (val or folder):
        val = location.first_existing("valid.txt", "validation.txt")
    for split, path in (
        ("val", val),
        ("test", _labelled_test_list(location.first_existing("test.txt"))),
    ):
        if path:
            splits[split] = _listed_split(path, location)
    readers = with_overlap_check(splits, location.index)
    if folder and not val:
        readers["val"] = partial(read_validation_folder, folder, location)
    if not unlabelled:
        return DetectedLayout(
            "Caffe's lists", readers["train"], readers.get("val"), test=readers.get("test")
        )
    return layout_from_readers("lists of images in class folders", readers)


def _cub_entries(location: DataLocation, flag: str) -> list[LabelEntry]:
    """Return CUB-200's training images if `flag` is "1", or its test images if `flag` is "0".

    The images are listed in the data set's images.txt, and their flags in train_test_split.txt.
    """
    path, flags_path = location.path / "images.txt", location.path / "train_test_split.txt"
    flags = {fields[0]: fields[-1] for fields in (t.split() for _, t in numbered_lines(flags_path))}
    entries = []
    for line, text in numbered_lines(path):
        number, *name = text.split(maxsplit=1)
        if not name or flags.get(number) not in ("0", "1"):
            raise line_error(path, line, f"{flags_path.name} has no 0 or 1 for {text[:60]!r}.")
        if flags[number] == flag:
            entries.append(LabelEntry(line, name[0], ""))
    if not entries:
        raise UsageError(
            f"{path} has no image with the flag {flag} in {flags_path.name}. Fetch both again."
        )
    return entries


def find_lists_beside_images(location: DataLocation) -> DetectedLayout | None:
    """Detect data stored like CUB-200 or Food-101, and return a reader for each split, or None.

    Such data has class folders inside images/, and text files that assign the images to splits.
    """
    if location.is_literal or (find_data_subfolder(location) or "").lower() != "images":
        return None
    if location.first_existing("images.txt") and location.first_existing("train_test_split.txt"):
        flags = {"train": "1", "test": "0"}
        splits = {
            split: _listed_split(
                location.path / "images.txt", location, partial(_cub_entries, location, flag)
            )
            for split, flag in flags.items()
        }
        readers = with_overlap_check(splits, location.index)
        return layout_from_readers("class folders, split by train_test_split.txt", readers)
    for pattern in _LIST_NAMES:
        candidates = {
            split: location.first_existing(pattern.format(split), pattern.format(split.title()))
            for split in ("train", "val", "test")
        }
        lists = {split: path for split, path in candidates.items() if path}
        if "train" in lists and len(lists) > 1:
            splits = {split: _listed_split(path, location) for split, path in lists.items()}
            readers = with_overlap_check(splits, location.index)
            train_list = lists["train"].relative_to(location.path)
            return layout_from_readers(
                f"class folders, split by {train_list} and the other lists", readers
            )
    return None
