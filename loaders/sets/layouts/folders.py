"""One folder of labelled images: a folder for each class, or flat with a file of labels."""

import os
import posixpath
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import (
    has_images,
    images_below,
    left_out_notes,
    split_block,
    subfolders,
)
from hvdarts.loaders.files.source import FileStore, Names, Source, order_classes
from hvdarts.loaders.labels.flat_folder import label_flat, usual_file
from hvdarts.loaders.labels.named_images import entries_of, table_in, table_source
from hvdarts.loaders.labels.spellings import look_of, merge_alike, name_key
from hvdarts.loaders.labels.tables import bad_line, holds_labels
from hvdarts.loaders.sets.layouts.base import (
    SCAN_THREADS,
    Found,
    Place,
    exact_split,
    from_splits,
    is_wrapper,
    split_of,
)
from hvdarts.loaders.sets.layouts.nesting import regroup
from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import NotText

NOTES_FOLDERS = ("meta", "metadata", "annotation", "annotations", "labels", "docs", "logs", "runs")


def read_folders(root: Path, folders: dict[str, str], place: Place) -> Source:
    """`folders` gives the class of each folder below `root`."""
    classes = order_classes(folders.values())
    places = {name: label for label, name in enumerate(classes)}
    ordered = sorted(folders, key=lambda folder: places[folders[folder]])
    odd: list[Path] = []
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        blocks = list(
            pool.map(lambda f: images_below(root / f, f"{f}/", place.index, odd), ordered)
        )
    if not any(blocks):
        raise UsageError(
            f"{root} has no class folders with images. Put each image in {root}/CLASS/; images "
            "with no labels are for prediction only (infer.py --checkpoint C FOLDER)."
        )
    own = np.array([places[folders[folder]] for folder in ordered], np.int32)
    labels = np.repeat(own, [block.count(0) for block in blocks])
    source = Source(Names(b"".join(blocks)), classes, labels, FileStore(root))
    return merge_alike(source, place.index.lenient or place.literal).noting(*left_out_notes(odd))


def unwrapped(root: Path, place: Place) -> Path:
    """Archives often unpack into train/train/ or train/images/."""
    for _ in range(0 if place.literal else 2):
        inner = subfolders(root, place.index)
        if len(inner) != 1 or table_in(root):
            break
        same_split = split_of(inner[0]) and split_of(inner[0]) == split_of(root.name)
        if same_split or is_wrapper(inner[0]) or inner[0] == root.name:
            root /= inner[0]
    return root


def is_flat(root: Path, place: Place) -> bool:
    return subfolders(root, place.index) in ([], ["images"])


def _class_folders(root: Path, place: Place) -> Source:
    names = [
        name
        for name in subfolders(root, place.index)
        if name.lower() not in NOTES_FOLDERS or has_images(root / name, place.index)
    ]
    return read_folders(root, {name: name for name in names}, place)


def _require_agreement(table: Path, source: Source) -> None:
    """The table may have other names for the folders' classes, but no other grouping."""
    choice = "Pass --class-folders none for its labels, or --class-folders outer for the folders."
    try:
        entries = entries_of(table)
    except UsageError as error:
        raise UsageError(f"{error} Or pass --class-folders outer to go by the folders.") from None
    classes: dict[str, str | None] = {}
    for i, label in enumerate(source.labels.tolist()):
        name, own = name_key(source.name(i)), source.classes[label]
        last = name.rpartition("/")[2]
        for key in (name, name.rpartition(".")[0], last, last.rpartition(".")[0]):
            classes[key] = own if classes.get(key, own) == own else None
    look = cache(look_of)
    folders = set(map(look, source.classes))
    labels: dict[str, str] = {}
    owners: dict[str, str] = {}
    for entry in entries:
        if folder := classes.get(name_key(posixpath.normpath(entry.name))):
            own, given = look(folder), look(entry.label)
            agreed = (labels.setdefault(own, given), owners.setdefault(given, own)) == (given, own)
            if not agreed or (given != own and given in folders):
                problem = f"the label {entry.label!r} does not go with the folder {folder}."
                raise bad_line(table, entry.line, f"{problem} {choice}")


def labelled_folder(root: Path, place: Place) -> Source:
    root = unwrapped(root, place)
    table = None if place.literal else table_in(root)
    if table and (is_flat(root, place) or place.class_folders == "none"):
        return table_source(table, entries_of(table), place.index)
    source = regroup(_class_folders(root, place), place, root)
    if table and not (place.class_folders or place.index.lenient) and holds_labels(table):
        _require_agreement(table, source)
    return source


def has_labels(root: Path, place: Place) -> bool:
    root = unwrapped(root, place)
    if not is_flat(root, place):
        return True
    try:
        return bool(not place.literal and (table := table_in(root)) and entries_of(table))
    except UsageError as error:
        return isinstance(error, NotText)  # Reading the split then says so.


def labels_for(root: Path, place: Place) -> Path | None:
    """The file that labels a flat validation folder."""
    flat = is_flat(root, place) or is_flat(unwrapped(root, place), place)
    return place.val_labels or (usual_file(root, place.path) if flat else None)


def validation_folder(root: Path, place: Place) -> Source:
    labels, inner = labels_for(root, place), unwrapped(root, place)
    if labels is None and (table_in(inner) or not is_flat(inner, place)):
        return labelled_folder(root, place)
    odd: list[Path] = []
    names = Names(images_below(root, "", place.index, odd))
    source = label_flat(names, FileStore(root), root, labels, place.index.lenient)
    return source.noting(*left_out_notes(odd))


def _splits_in_classes(place: Place, classes: list[str]) -> Found | None:
    """As in cat/train/ and cat/val/."""
    present: set[str | None] = set()
    for name in classes:
        own = set(map(exact_split, subfolders(place.path / name, place.index)))
        if "train" not in own or None in own:
            return None
        present |= own
    whole = cache(partial(_class_folders, place.path, place))

    def read(split: str) -> Source:
        names = split_block(whole().names.block)
        own = [(exact_split(name.split("/")[1]) or "train") == split for name in names]
        return whole().select(np.flatnonzero(own))

    readers = {split: partial(read, split) for split in present if split}
    return from_splits("class folders that hold the splits", readers) if len(readers) > 1 else None


def image_folder(place: Place) -> str | None:
    """The one folder that holds the data, where the others hold notes or masks."""
    folders = subfolders(place.path, place.index)
    if place.literal or len(folders) < 2:
        return folders[0] if len(folders) == 1 else None
    filled = (name for name in folders if has_images(place.path / name, place.index))
    named = [name for name in folders if name.lower() == "images"]
    only = named[0] if named else next(filled, None)
    if only is None or len(subfolders(place.path / only, place.index)) < 2:
        return None
    # An empty folder stands for a class that has no images here.
    alone = named or (
        next(filled, None) is None and all(os.listdir(place.path / f) for f in folders)
    )
    return only if alone else None


def find_unsplit_folders(place: Place) -> Found | None:
    folders = subfolders(place.path, place.index)
    if len(folders) < 2 or image_folder(place):
        return None
    found = None if place.literal else _splits_in_classes(place, folders)
    return found or Found("class folders", partial(labelled_folder, place.path, place), None)
