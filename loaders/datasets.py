"""From what the user points at to a data set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loaders.decode import open_image
from loaders.index import Entries, Index
from loaders.layouts.base import Found, Place
from loaders.layouts.folders import class_folders, find_split_folders
from loaders.layouts.idx import find_idx
from loaders.source import Dataset, Source
from utils.errors import UsageError, some

SAMPLE = Path(__file__).parent / "sample"
LARGEST_SMALL_IMAGE = 64
LAYOUTS = (find_idx, find_split_folders)


@dataclass(frozen=True)
class DataPaths:
    data: str | None = None
    train_dir: str | None = None
    val_dir: str | None = None

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.data, self.train_dir, self.val_dir)))

    def index(self, shared: Entries | None = None) -> Index:
        paths = filter(None, (self.data, self.train_dir, self.val_dir))
        return Index("\0".join(map(os.path.abspath, paths)), shared)


def _existing(flag: str, text: str) -> Path:
    if not os.path.exists(text):
        raise UsageError(f"{flag} {text} does not exist. Check the path, and that it is mounted.")
    return Path(text)


def _recognise(place: Place) -> Found:
    for layout in LAYOUTS:
        if found := layout(place):
            return found
    raise UsageError(
        f"--data {place.path} holds no data set. It needs train/ and val/, each with a folder "
        "of images for every class, or idx files."
    )


def _find(paths: DataPaths, index: Index) -> Found:
    found = Found("class folders", None, None)
    if paths.data and not (paths.train_dir and paths.val_dir):
        found = _recognise(Place(_existing("--data", paths.data), index))
    if paths.train_dir:
        folder = _existing("--train-dir", paths.train_dir)
        found = replace(found, train=partial(class_folders, folder, index))
    if paths.val_dir:
        folder = _existing("--val-dir", paths.val_dir)
        found = replace(found, val=partial(class_folders, folder, index))
    return found


@contextmanager
def _reading(paths: DataPaths, index: Index) -> Iterator[Found]:
    try:
        yield _find(paths, index)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or paths}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None
    index.save()


def _join(found: Found, train: Source, val: Source, paths: DataPaths) -> Dataset:
    if not len(train) or not len(val):
        raise UsageError(f"{paths} has a split with no images. Add some.")
    if unknown := sorted(set(val.used_classes()) - set(train.classes)):
        raise UsageError(
            f"The validation images in {paths} have classes that the training images lack: "
            f"{some(unknown)}. Classes are matched by name; rename, remove or add them."
        )
    if empty := sorted(set(train.classes) - set(train.used_classes())):
        if not all(name.isdigit() for name in empty):
            raise UsageError(
                f"{paths} has no training images for {some(empty)}. Add some, or remove the class."
            )
    return Dataset(found.layout, train, val.relabel(train.classes), found.mirror)


def open_dataset(paths: DataPaths, index: Index) -> Dataset:
    with _reading(paths, index) as found:
        if found.train is None:
            raise UsageError(f"{paths} has no training images. Add train/, or pass --train-dir.")
        if found.val is None:
            raise UsageError(f"{paths} has no validation images. Add val/, or pass --val-dir.")
        return _join(found, found.train(), found.val(), paths)


def open_validation(paths: DataPaths, index: Index) -> Source:
    with _reading(paths, index) as found:
        if found.val is None:
            raise UsageError(f"{paths} has no validation images. Add val/, or pass --val-dir.")
        return found.val()


def small_image_size(source: Source) -> int | None:
    """The side of the images, if a sample of them is all of one small, square size."""
    sizes = set()
    for i in source.spread(32):
        with suppress(Exception):  # Damaged images are reported when they are loaded.
            sizes.add(open_image(source.read(i)).size)
        if len(sizes) > 1:
            return None
    width, height = sizes.pop() if sizes else (0, 0)
    return width if 0 < width == height <= LARGEST_SMALL_IMAGE else None
