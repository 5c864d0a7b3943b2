"""A list for each split: of images and labels, as Caffe's, or of images in class folders."""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import split_block
from hvdarts.loaders.files.source import FileStore, Source, is_number, labelled
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.named_images import locate
from hvdarts.loaders.labels.overlap import Listed, kept_apart
from hvdarts.loaders.labels.spellings import merge_alike
from hvdarts.loaders.labels.tables import Entry, bad_line, numbered_lines, read_list, read_paths
from hvdarts.loaders.sets.layouts.base import (
    Found,
    Place,
    exact_split,
    from_splits,
    is_wrapper,
    shared_depth,
)
from hvdarts.loaders.sets.layouts.folders import image_folder, validation_folder
from hvdarts.loaders.sets.layouts.nesting import by_letter, levels_of
from hvdarts.utils.errors import UsageError

# Beside a folder of class folders: Food-101's, MIT Indoor's, DTD's first, and plain ones.
_LIST_NAMES = ("meta/{}.txt", "{}Images.txt", "labels/{}1.txt", "{}_list.txt", "splits/{}.txt")


def _by_folder(path: Path, entries: list[Entry], place: Place) -> Source:
    """The class is what tells an image's folder from those of the others."""
    names = locate(path, entries, place.index, place.path)
    above = [posixpath.dirname(name) for name in split_block(names.block)]
    shared = shared_depth(folder.split("/")[:-1] for folder in set(above))
    levels = {folder: levels_of(folder.split("/", shared)[-1]) for folder in set(above)}
    grouped = by_letter(levels.values())
    classes = {
        folder: "/".join(own[bool(grouped or (own[1:] and exact_split(own[0]))) :])
        for folder, own in levels.items()
    }
    for entry, name in zip(entries, map(classes.__getitem__, above), strict=True):
        if not name or is_wrapper(name) or (len(classes) == 1 and exact_split(name)):
            problem = f"{entry.name!r} has no label and is in no class folder. Write: a.jpg 7"
            raise bad_line(path, entry.line, problem)
    source = labelled(names, [classes[folder] for folder in above], FileStore(place.path))
    return merge_alike(source, place.index.lenient)


def _source(path: Path, entries: list[Entry], place: Place) -> Source:
    if not entries:
        raise UsageError(f"{path} is empty. List an image on each line, or remove the file.")
    if not entries[0].label:
        return _by_folder(path, entries, place)
    names, store = locate(path, entries, place.index, place.path), FileStore(place.path)
    if not all(is_number(entry.label) for entry in entries):
        return labelled(names, [entry.label for entry in entries], store)
    labels = np.array([int(entry.label) for entry in entries], np.int32)
    source = Source(names, numbered_classes(labels, path.parent), labels, store)
    # Where each label has a folder of its own, that is its name.
    pairs = {(int(e.label), posixpath.basename(posixpath.dirname(e.name))) for e in entries}
    folders = [folder for _, folder in sorted(pairs)]
    named = (
        len(folders)
        == len(set(folders))
        == len({label for label, _ in pairs})
        == len(source.classes)
    )
    return (
        replace(source, classes=folders)
        if named and all(folders) and not any(map(is_number, folders))
        else source
    )


def _listed(path: Path, place: Place, read: Callable[[], list[Entry]] | None = None) -> Listed:
    entries = cache(read or (lambda: read_paths(path) or read_list(path)))
    return Listed(path, entries, place.path, lambda: _source(path, entries(), place))


def _test_list(path: Path | None) -> Path | None:
    """A test list often has no labels, and no class folders either."""
    unlabelled = read_paths(path) if path else None
    folders = {posixpath.dirname(entry.name) for entry in unlabelled or ()}
    return None if len(folders) == 1 else path


def find_lists(place: Place) -> Found | None:
    train, val, folder = place.child("train.txt"), place.child("val.txt"), place.child("val")
    if train is None:
        return None
    unlabelled = read_paths(train)
    splits = {"train": _listed(train, place, lambda: unlabelled or read_list(train))}
    val = None if place.val_labels else val
    if unlabelled and not (val or folder):
        val = place.child("valid.txt", "validation.txt")
    for split, path in (("val", val), ("test", _test_list(place.child("test.txt")))):
        if path:
            splits[split] = _listed(path, place)
    readers = kept_apart(splits, place.index)
    if folder and not val:
        readers["val"] = partial(validation_folder, folder, place)
    if not unlabelled:
        return Found(
            "Caffe's lists", readers["train"], readers.get("val"), test=readers.get("test")
        )
    return from_splits("lists of images in class folders", readers)


def _cub_entries(place: Place, flag: str) -> list[Entry]:
    """CUB-200 numbers its images in one file, and flags those for training in another."""
    path, flags_path = place.path / "images.txt", place.path / "train_test_split.txt"
    flags = {words[0]: words[-1] for words in (t.split() for _, t in numbered_lines(flags_path))}
    entries = []
    for line, text in numbered_lines(path):
        number, *name = text.split(maxsplit=1)
        if not name or flags.get(number) not in ("0", "1"):
            raise bad_line(path, line, f"{flags_path.name} has no 0 or 1 for {text[:60]!r}.")
        entries += [Entry(line, name[0], "")] * (flags[number] == flag)
    if not entries:
        raise UsageError(
            f"{path} has no image that {flags_path.name} flags {flag}. Fetch both again."
        )
    return entries


def find_lists_beside_images(place: Place) -> Found | None:
    if place.literal or (image_folder(place) or "").lower() != "images":
        return None
    if place.child("images.txt") and place.child("train_test_split.txt"):
        flags = {"train": "1", "test": "0"}
        splits = {
            split: _listed(place.path / "images.txt", place, partial(_cub_entries, place, flag))
            for split, flag in flags.items()
        }
        readers = kept_apart(splits, place.index)
        return from_splits("class folders, split by train_test_split.txt", readers)
    for pattern in _LIST_NAMES:
        lists = {
            split: path
            for split in ("train", "val", "test")
            if (path := place.child(pattern.format(split), pattern.format(split.title())))
        }
        if "train" in lists and len(lists) > 1:
            splits = {split: _listed(path, place) for split, path in lists.items()}
            readers = kept_apart(splits, place.index)
            named = lists["train"].relative_to(place.path)
            return from_splits(f"class folders, split by {named} and its fellows", readers)
    return None
