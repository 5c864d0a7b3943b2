"""Reads data sets stored as arrays: .npz files, SVHN, STL-10 and downsampled ImageNet."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import has_images, subfolders
from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList, source_from_labels
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.spellings import clean_text_labels
from hvdarts.loaders.sets.layouts.base import (
    DataLocation,
    DetectedLayout,
    layout_from_readers,
    name_words,
    split_in_name,
)
from hvdarts.loaders.sets.layouts.cifar import read_pickled_batch
from hvdarts.utils.errors import UsageError, join_first

_IMAGE_WORDS = {"x", "images", "image", "imgs", "data"}
_LABEL_WORDS = {"y", "labels", "label", "targets"}
_DOWNSAMPLED = re.compile(r"(?:train_data_batch_(\d{1,4})|val_data)(?:\.npz)?")


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Turn any error from parsing an array file into a UsageError that names the file."""
    try:
        yield
    except (PermissionError, FileNotFoundError, MemoryError, UsageError):
        raise
    except Exception as error:  # These readers raise many kinds of error on a damaged file.
        raise UsageError(
            f"{path} is damaged, or holds no plain arrays of images and labels ({error}). Fetch "
            "or save it again."
        ) from None


def _channels_last(images: np.ndarray, path: Path) -> np.ndarray:
    """Return the uint8 array `images` rearranged to the shape N×H×W (grey) or N×H×W×3 (colour).

    Raises a UsageError that names the file `path` for any other dtype or number of channels.
    """
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (3,)):
        raise UsageError(
            f"{path} has images of type {images.dtype} and shape {images.shape}. Save them as "
            "uint8 from 0 to 255, in the shape N×H×W or N×H×W×3."
        )
    return images


def _source_from_arrays(
    path: Path, split: str, images: np.ndarray, labels: np.ndarray, lenient: bool = False
) -> ImageSource:
    """Build a split from an array of images and an array of integer, text or one-hot labels."""
    store = ArrayStore(_channels_last(images, path))
    names = NameList.from_strings(f"{split}/{i}" for i in range(len(images)))
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        labels = labels.argmax(1) if (labels.sum(1) == 1).all() else labels
    if len(labels) != len(images) or labels.size != len(images):
        raise UsageError(
            f"{path} has {len(images):,} {split} images, but labels of shape {labels.shape}. Give "
            "each image one class."
        )
    labels = labels.ravel()
    if labels.dtype.kind == "U":
        return clean_text_labels(source_from_labels(names, labels.tolist(), store), path, lenient)
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise UsageError(
            f"{path} has {split} labels that are not class numbers. Number the classes from 0."
        )
    return ImageSource(names, numbered_classes(labels, path.parent), labels.astype(np.int32), store)


def _npz_source(path: Path, split: str, images: str, labels: str, lenient: bool) -> ImageSource:
    with _reporting_damage(path), np.load(path, allow_pickle=False) as arrays:
        return _source_from_arrays(path, split, arrays[images], arrays[labels], lenient)


def read_npz(*paths: Path, lenient: bool = False) -> DetectedLayout | None:
    """Return an object with a reader function for each data split in the given .npz files.

    An array is assigned to a split by its name, such as train_images or x_test, or else by the name
    of its file. If neither name mentions a split, the array is training data.
    """
    readers: dict[str, Callable[[], ImageSource]] = {}
    for path in paths:
        with _reporting_damage(path), np.load(path, allow_pickle=False) as arrays:
            keys = arrays.files
        images, labels = (
            {split_in_name(key): key for key in keys if wanted & set(name_words(key))}
            for wanted in (_IMAGE_WORDS, _LABEL_WORDS)
        )
        if not images.keys() & labels.keys():
            raise UsageError(
                f"{path} holds {join_first(keys)}. Name its arrays train_images, train_labels, "
                "val_images and val_labels."
            )
        for key_split in images.keys() & labels.keys():
            split = key_split or split_in_name(path.stem) or "train"
            if split in readers:
                raise UsageError(f"{path.parent} holds several .npz sets. Give one as --data.")
            readers[split] = partial(
                _npz_source, path, split, images[key_split], labels[key_split], lenient
            )
    digits = re.search("mnist|svhn|digit", paths[0].name, re.IGNORECASE)
    return layout_from_readers("NumPy arrays", readers, mirror=not digits)


def _svhn_source(path: Path, split: str) -> ImageSource:
    from scipy import io as scipy_io  # Slow to import.

    with _reporting_damage(path):
        arrays = scipy_io.loadmat(path)
        labels = np.where(arrays["y"] == 10, 0, arrays["y"])  # The digit 0 is stored as 10.
        return _source_from_arrays(
            path, split, np.ascontiguousarray(np.moveaxis(arrays["X"], 3, 0)), labels
        )


def _stl_source(path: Path, split: str) -> ImageSource:
    with _reporting_damage(path):
        images = np.fromfile(path, np.uint8).reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
        labels = np.fromfile(path.with_name(f"{split}_y.bin"), np.uint8).astype(int) - 1
        return _source_from_arrays(path, split, images, labels)


def _downsampled_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the N×H×W×3 images and zero-based labels in one batch file of downsampled ImageNet."""
    with _reporting_damage(path):
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                rows, labels = arrays["data"], arrays["labels"]
        else:
            rows, labels = read_pickled_batch(path)
        side = math.isqrt(rows.shape[1] // 3)
        return rows.reshape(len(rows), 3, side, side).transpose(0, 2, 3, 1), labels.astype(int) - 1


def _downsampled_source(files: dict[int, Path], split: str) -> ImageSource:
    paths = [files[number] for number in sorted(files)]
    if len(files) < max(files):
        raise UsageError(f"{paths[-1]} lacks some of the batches before it. Fetch the rest.")
    with _reporting_damage(paths[0]):
        images, labels = map(np.concatenate, zip(*map(_downsampled_batch, paths), strict=True))
    return _source_from_arrays(paths[0], split, images, labels)


def _find_downsampled(location: DataLocation) -> DetectedLayout | None:
    """Detect downsampled ImageNet, by its files train_data_batch_N and val_data."""
    files: dict[str, dict[int, Path]] = {}
    for pattern in ("[tv]*_data*", "[Ii]mage[Nn]et*/[tv]*_data*"):
        for path in sorted(location.path.glob(pattern)):
            match = _DOWNSAMPLED.fullmatch(path.name)
            if match and path.is_file():
                batches = files.setdefault("train" if match[1] else "val", {})
                if batches.setdefault(int(match[1] or 1), path).parent != path.parent:
                    raise UsageError(
                        f"{location.path} has {path.name} twice. Keep only one image size there."
                    )
    readers = {
        split: partial(_downsampled_source, batches, split) for split, batches in files.items()
    }
    return layout_from_readers("downsampled ImageNet", readers)


def _find_known_array_files(location: DataLocation) -> DetectedLayout | None:
    """Detect SVHN, STL-10 or downsampled ImageNet by their standard file names."""
    for layout, name, read, mirror in (
        ("SVHN's .mat files", "{}_32x32.mat", _svhn_source, False),
        ("STL-10", "{}_X.bin", _stl_source, True),
    ):
        paths = {split: location.first_existing(name.format(split)) for split in ("train", "test")}
        readers = {split: partial(read, path, split) for split, path in paths.items() if path}
        if readers:
            return layout_from_readers(layout, readers, mirror=mirror)
    return _find_downsampled(location)


def find_arrays(location: DataLocation) -> DetectedLayout | None:
    """Detect a data set stored as array files, such as .npz or SVHN's .mat, or return None.

    Also returns None if the folder holds image files, so that the images are used instead.
    """
    detected = _find_known_array_files(location)
    archives = sorted(location.path.glob("[!.]*.npz"))
    # Array files are often left beside the images that were extracted from them.
    if not (detected or archives) or has_images(location.path, location.index):
        return None
    if detected or subfolders(location.path, location.index):
        return detected
    return read_npz(*archives, lenient=location.index.lenient)
