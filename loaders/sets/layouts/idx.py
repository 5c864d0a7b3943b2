"""Reads MNIST-style idx files, plain or gzipped. Class names come from classes.txt, if present."""

import gzip
import math
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.sets.layouts.base import DataLocation, DetectedLayout
from hvdarts.utils.errors import UsageError


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", raw)
    except (OSError, EOFError, zlib.error, struct.error):
        magic, shape = 0, []
    start = 4 + 4 * dimensions
    if magic != 0x800 + dimensions or len(raw) != start + math.prod(shape):
        raise UsageError(f"{path} is cut short or not an idx file of bytes. Fetch it again.")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def _find_idx_file(
    location: DataLocation, split: str, content: str, dimensions: int
) -> Path | None:
    """Return the path of an MNIST-style file such as train-images-idx3-ubyte, or None if absent.

    `content` is "images" or "labels". Gzipped files and the spelling ".idx3" are found too.
    """
    stems = (f"{split}-{content}{separator}idx{dimensions}-ubyte" for separator in "-.")
    paths = (location.path / (stem + suffix) for stem in stems for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def _read_split(location: DataLocation, split: str, images_path: Path) -> ImageSource:
    labels_path = _find_idx_file(location, split, "labels", 1)
    if labels_path is None:
        raise UsageError(f"{images_path} has no labels. Put {split}-labels-idx1-ubyte beside it.")
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise UsageError(
            f"{images_path} has {len(images):,} images but {labels_path} has {len(labels):,} "
            "labels. Use files from the same set."
        )
    classes = numbered_classes(labels, location.path)
    names = NameList.from_strings(f"{split}/{i}" for i in range(len(labels)))
    return ImageSource(names, classes, labels.astype(np.int32), ArrayStore(images))


def find_idx(location: DataLocation) -> DetectedLayout | None:
    """Detect MNIST-style idx files, and return a reader for each split, or None.

    The test files, whose names start with t10k, are used for validation.
    """
    train, val = (_find_idx_file(location, split, "images", 3) for split in ("train", "t10k"))
    if train is None and val is None:
        return None
    return DetectedLayout(
        "idx files",
        partial(_read_split, location, "train", train) if train else None,
        partial(_read_split, location, "t10k", val) if val else None,
        mirror=False,
        val_origin="test",
    )
