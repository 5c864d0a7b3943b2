"""A folder for each class."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from loaders.index import Index
from loaders.layouts.base import Found, Place
from loaders.listing import images_below, subfolders
from loaders.source import FileStore, Names, Source, order_classes
from utils.errors import UsageError

SCAN_THREADS = 16  # Network file systems answer many listings at once.


def class_folders(root: Path, index: Index) -> Source:
    classes = order_classes(subfolders(root, index))
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        blocks = list(pool.map(lambda name: images_below(root / name, f"{name}/", index), classes))
    if not any(blocks):
        raise UsageError(
            f"{root} has no class folders with images. Put each image in {root}/CLASS/."
        )
    counts = [block.count(0) for block in blocks]
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    return Source(Names(b"".join(blocks)), classes, labels, FileStore(root))


def find_split_folders(place: Place) -> Found | None:
    train, val = place.child("train"), place.child("val", "validation", "valid")
    if train is None and val is None:
        return None
    return Found(
        "class folders",
        train and partial(class_folders, train, place.index),
        val and partial(class_folders, val, place.index),
    )
