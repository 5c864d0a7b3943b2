"""A folder for each class; the validation images may instead be flat, with a file of labels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from loaders.index import Index
from loaders.labels import label_flat, usual_file
from loaders.layouts.base import SCAN_THREADS, SPLIT_WORDS, Found, Place
from loaders.listing import images_below, subfolders
from loaders.source import FileStore, Names, Source, order_classes
from utils.errors import UsageError


def class_folders(root: Path, index: Index) -> Source:
    classes = order_classes(subfolders(root, index))
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        blocks = list(pool.map(lambda name: images_below(root / name, f"{name}/", index), classes))
    if not any(blocks):
        raise UsageError(
            f"{root} has no class folders with images. Put each image in {root}/CLASS/; images "
            "with no labels are for prediction only (infer.py --checkpoint C FOLDER)."
        )
    counts = [block.count(0) for block in blocks]
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    return Source(Names(b"".join(blocks)), classes, labels, FileStore(root))


def _is_flat(root: Path, index: Index) -> bool:
    return subfolders(root, index) in ([], ["images"])


def validation_folder(root: Path, place: Place) -> Source:
    if place.val_labels is None and not _is_flat(root, place.index):
        return class_folders(root, place.index)
    names = Names(images_below(root, "", place.index))
    return label_flat(
        names, FileStore(root), root, place.val_labels or usual_file(root, place.path)
    )


def _split_folder(place: Place, split: str) -> Path | None:
    names = (spelled for word in SPLIT_WORDS[split] for spelled in (word, word.title()))
    return next(filter(Path.is_dir, (place.path / name for name in names)), None)


def find_split_folders(place: Place) -> Found | None:
    train, val, test = (_split_folder(place, split) for split in SPLIT_WORDS)
    layout = "class folders"
    if val is None and train and test and not _is_flat(test, place.index):
        val, layout = test, f"class folders, validating on {test.name}/"
    if train is None and val is None:
        return None
    if (
        val
        and _is_flat(val, place.index)
        and (labels := place.val_labels or usual_file(val, place.path))
    ):
        layout = f"class folders, with validation labels from {labels.name}"
    return Found(
        layout,
        partial(class_folders, train, place.index) if train else None,
        partial(validation_folder, val, place) if val else None,
    )


def find_kaggle(place: Place) -> Found | None:
    inner = place.child("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
    if inner is None:
        return None
    labels = place.val_labels or usual_file(place.path, inner, inner.parents[2])
    found = find_split_folders(
        Place(inner, place.index, labels if _is_flat(inner / "val", place.index) else None)
    )
    return found and replace(found, layout=f"Kaggle's {found.layout}")


def find_unsplit_folders(place: Place) -> Found | None:
    folders = subfolders(place.path, place.index)
    if len(folders) < 2:
        return None
    return Found("class folders", partial(class_folders, place.path, place.index), None)
