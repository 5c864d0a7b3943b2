"""Images listed with their labels: CSV manifests and Caffe's lists."""

import os
import posixpath
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from loaders.classes import numbered_classes
from loaders.index import Index
from loaders.layouts.base import SPLIT_WORDS, Found, Place
from loaders.layouts.folders import validation_folder
from loaders.listing import list_folder, split_block
from loaders.source import FileStore, Names, Source, is_number, labelled
from loaders.tables import Entry, bad_line, name_key, read_list, read_table
from utils.errors import UsageError


def _locate(path: Path, entries: list[Entry], index: Index) -> Names:
    """Each entry's image, relative to the file: as written, or in a usual folder beside it."""

    @cache
    def images_in(folder: str) -> dict[str, str | None]:
        if not os.path.isdir(path.parent / folder):
            return {}
        names = split_block(index.lookup(path.parent / folder, list_folder)[0])
        stems: dict[str, str | None] = {}
        for name in names:  # An id with no extension will do, if only one image has it.
            stem = name_key(name.rpartition(".")[0])
            stems[stem] = None if stem in stems else name
        return stems | {name_key(name): name for name in names} | {name: name for name in names}

    def find(entry: Entry) -> str:
        for base in dict.fromkeys(("", path.stem, entry.split, "images", f"{path.stem}_images")):
            folder, name = posixpath.split(posixpath.normpath(posixpath.join(base, entry.name)))
            if found := images_in(folder).get(name) or images_in(folder).get(name_key(name)):
                return posixpath.join(folder, found)
        if os.path.isfile(path.parent / entry.name):
            return entry.name
        raise bad_line(
            path,
            entry.line,
            f"{entry.name!r} matches no single image. Paths start at this file's folder.",
        )

    lines: dict[str, int] = {}
    for entry in entries:
        if (first := lines.setdefault(find(entry), entry.line)) != entry.line:
            raise bad_line(path, entry.line, f"{entry.name} is on line {first} too. Keep one.")
    return Names.of(lines)


def _table_source(path: Path, entries: list[Entry], index: Index) -> Source:
    spellings: dict[str, str] = {}
    for entry in entries:  # Spreadsheets capitalise a word, or write 3 as 3.0, in some rows only.
        key = entry.label.lower().removesuffix(".0").lstrip("0")
        if len(entry.label) > 1 and spellings.setdefault(key, entry.label) != entry.label:
            problem = (
                f"the label {entry.label!r} is also spelled {spellings[key]!r}. Use one spelling."
            )
            raise bad_line(path, entry.line, problem)
    labels = [
        e.label[:-2] if e.label.endswith(".0") and is_number(e.label[:-2]) else e.label
        for e in entries
    ]
    return labelled(_locate(path, entries, index), labels, FileStore(path.parent))


def _entries(path: Path) -> list[Entry]:
    if not (entries := read_table(path)):
        raise UsageError(f"{path} is no table of images. Give it rows under the header path,label.")
    return entries


def _by_split(path: Path, entries: list[Entry]) -> dict[str, list[Entry]]:
    words = {word: split for split, own in SPLIT_WORDS.items() for word in own}
    if not any(entry.split for entry in entries):
        return {"train": entries}
    splits: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.split not in words:
            raise bad_line(
                path, entry.line, f"the split {entry.split!r} is not train, val or test."
            )
        splits.setdefault(words[entry.split], []).append(entry)
    return splits


def find_manifest(place: Place) -> Found | None:
    path = (
        place.path
        if place.path.is_file()
        else place.child("train.csv", "labels.csv", "manifest.csv")
    )
    if path is None or (path != place.path and read_table(path) is None):
        return None
    splits, layout = _by_split(path, _entries(path)), f"the manifest {path.name}"
    read = {
        split: partial(_table_source, path, entries, place.index)
        for split, entries in splits.items()
    }
    if path != place.path and (other := place.child("val.csv", "valid.csv", "validation.csv")):
        read["val"] = partial(_table_source, other, _entries(other), place.index)
    elif "test" in splits and "val" not in splits:
        layout += ", validating on the test split"
    return Found(layout, read.get("train"), read.get("val") or read.get("test"))


def _list_source(path: Path, index: Index) -> Source:
    entries = read_list(path)
    names, store = _locate(path, entries, index), FileStore(path.parent)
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


def find_caffe_lists(place: Place) -> Found | None:
    train, val, folder = place.child("train.txt"), place.child("val.txt"), place.child("val")
    if train is None:
        return None
    read_val = None
    if val and not place.val_labels:
        read_val = partial(_list_source, val, place.index)
    elif folder:
        read_val = partial(validation_folder, folder, place)
    return Found("Caffe's lists", partial(_list_source, train, place.index), read_val)
