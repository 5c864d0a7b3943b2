"""From what the user points at to a data set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from loaders.classes import are_indices, match_classes
from loaders.decode import open_image, readable_formats
from loaders.index import Entries, Index
from loaders.layouts import cifar, folders, idx, manifests, official, pack, parquet, webdataset
from loaders.layouts.base import Found, Place
from loaders.listing import subfolders
from loaders.source import Dataset, FileStore, Source
from utils.draws import Purpose, permutation
from utils.errors import UsageError, some

SAMPLE = Path(__file__).parent / "sample"
LARGEST_SMALL_IMAGE = 64
# The more particular a layout's files, the earlier it is tried.
LAYOUTS = (
    pack.find_pack,
    idx.find_idx,
    cifar.find_cifar,
    official.find_official_tars,
    folders.find_kaggle,
    webdataset.find_webdataset,
    parquet.find_parquet,
    manifests.find_caffe_lists,
    manifests.find_manifest,
    folders.find_split_folders,
    folders.find_unsplit_folders,
)


@dataclass(frozen=True)
class DataPaths:
    data: str | None = None
    train_dir: str | None = None
    val_dir: str | None = None
    val_labels: str | None = None
    val_fraction: float = 0.1

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.data, self.train_dir, self.val_dir)))

    def index(self, shared: Entries | None = None) -> Index:
        paths = filter(None, (self.data, self.train_dir, self.val_dir))
        return Index("\0".join(map(os.path.abspath, paths)), shared)


def _existing(flag: str, text: str) -> Path:
    if not os.path.exists(text):
        raise UsageError(f"{flag} {text} does not exist. Check the path, and that it is mounted.")
    return Path(text)


def _recognise(place: Place, depth: int = 0) -> Found | None:
    for layout in [manifests.find_manifest] if place.path.is_file() else LAYOUTS:
        if found := layout(place):
            return found
    # Archives often unpack into one folder, such as tiny-imagenet-200/ or MNIST/raw/.
    inner = subfolders(place.path, place.index) if depth < 2 else []
    return _recognise(replace(place, path=place.path / inner[0]), depth + 1) if inner else None


def _find(paths: DataPaths, index: Index) -> Found:
    labels = _existing("--val-labels", paths.val_labels) if paths.val_labels else None
    found: Found | None = Found("class folders", None, None)
    if paths.data and not (paths.train_dir and paths.val_dir):
        found = _recognise(Place(_existing("--data", paths.data), index, labels))
    if found is None:
        raise UsageError(
            f"--data {paths.data} holds no labelled images. Give it a folder for each class, with "
            "or without train/ and val/ above them; docs/data.md lists the other layouts."
        )
    if paths.train_dir:
        folder = _existing("--train-dir", paths.train_dir)
        read = partial(folders.class_folders, folder, index)
        found = replace(found, train=read, identity=None, needs_pack=False)
    if paths.val_dir:
        folder = _existing("--val-dir", paths.val_dir)
        read = partial(folders.validation_folder, folder, Place(folder.parent, index, labels))
        found = replace(found, val=read, identity=None)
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


def hold_out(source: Source, fraction: float) -> tuple[Source, Source]:
    """Split each class. The split ignores --seed, so that runs of other seeds are comparable."""
    shuffled = permutation((Purpose.SPLIT,), len(source))
    by_class = shuffled[np.argsort(source.labels[shuffled], kind="stable")]
    held = np.zeros(len(source), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(source.labels))[:-1]):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return source.select(np.flatnonzero(~held)), source.select(np.flatnonzero(held))


def _require_decoders(source: Source, paths: DataPaths) -> None:
    block = source.names.block.lower()
    count = block.count(b".heic\0") + block.count(b".heif\0")
    if count and "HEIF" not in readable_formats():
        raise UsageError(
            f"{paths} has {count:,} HEIC images, which need a plug-in. "
            "Add the extra heic with: pip install pillow-heif"
        )


def open_dataset(paths: DataPaths, index: Index) -> Dataset:
    with _reading(paths, index) as found:
        if found.train is None:
            raise UsageError(f"{paths} has no training images. Add train/, or pass --train-dir.")
        train, layout = found.train(), found.layout
        if found.val is None:
            train, val = hold_out(train, paths.val_fraction)
            layout += f", with {100 * paths.val_fraction:g}% of each class held out"
        else:
            val = found.val()
    if not len(train) or not len(val):
        raise UsageError(f"{paths} has too few images to train and validate on. Add some.")
    empty = sorted(set(train.classes) - set(train.used_classes()))
    if empty and not are_indices(empty) and isinstance(train.store, FileStore):
        raise UsageError(
            f"{paths} has no training images for {some(empty)}. Add some, or remove the class."
        )
    for source in (train, val):
        _require_decoders(source, paths)
    val = match_classes(val, train.classes, f"the training images in {paths} lack")
    return Dataset(layout, train, val, found.mirror, found.identity, found.needs_pack)


def open_validation(paths: DataPaths, index: Index, trained_on: str | None = None) -> Source:
    """Of data with no split: all of it, or its held-out part if its fingerprint is `trained_on`."""
    with _reading(paths, index) as found:
        read = found.val or found.train
        assert read is not None
        source = read()
    if found.val is None:
        train, val = hold_out(source, paths.val_fraction)
        source = val if Dataset("", train, val).fingerprint == trained_on else source
    _require_decoders(source, paths)
    return source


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
