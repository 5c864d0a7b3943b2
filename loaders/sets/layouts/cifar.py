"""Reads CIFAR-10 and CIFAR-100, in both their Python (pickle) and binary formats."""

import io
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.loaders.sets.layouts.base import DataLocation, DetectedLayout
from hvdarts.utils.errors import UsageError

IMAGE_BYTES = 3 * 32 * 32
FOLDERS = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary")


class _RawArray:
    """Stands in for NumPy's arrays while unpickling a CIFAR file, and keeps only their bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.data = arguments[0] if arguments else b""
        self.by_column = arguments[3:] == ("F",)

    def __setstate__(self, state: Any) -> None:
        self.by_column, self.data = state[-2] is True, state[-1]


class _SafeUnpickler(pickle.Unpickler):
    """An unpickler that builds only plain data, so that a malicious file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _RawArray
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _unpickle(path: Path) -> dict[str, Any]:
    table = _SafeUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in table.items()}


def read_pickled_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened uint8 images and the labels in a pickled CIFAR-style batch file."""
    table = _unpickle(path)
    data, labels = table["data"].data, table.get("fine_labels") or table["labels"]
    pixels = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, np.uint8)
    rows = pixels.reshape(len(labels), -1, order="F" if table["data"].by_column else "C")
    return rows, np.array(labels, np.uint16)


def _cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    rows, labels = read_pickled_batch(path)
    return rows.reshape(len(labels), IMAGE_BYTES), labels


def _binary_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened images and the labels in a binary CIFAR batch file.

    Each CIFAR-100 record has a coarse label before the fine label. Only the fine label is used.
    """
    label_bytes = 1 if "batch" in path.name else 2
    rows = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
    return rows[:, label_bytes:], rows[:, label_bytes - 1]


def _class_names(path: Path | None) -> list[str]:
    if path is None or path.suffix == ".txt":
        return [name for _, name in numbered_lines(path)] if path else []
    meta = _unpickle(path)
    names = meta.get("fine_label_names") or meta["label_names"]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _read_checked(read: Any, path: Path | None) -> Any:
    """Return `read(path)`, turning any parsing error into a UsageError that names the file."""
    try:
        return read(path)
    except (OSError, UsageError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UsageError(
            f"{path} is damaged or not a CIFAR file ({error}). Fetch it again."
        ) from None


def _read_split(location: DataLocation, split: str, files: list[str]) -> ImageSource:
    read = _binary_batch if files[0].endswith(".bin") else _cifar_batch
    batches = [_read_checked(read, location.path / file) for file in files]
    pixels, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
    meta = location.first_existing(
        "batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt"
    )
    classes = _read_checked(_class_names, meta)
    if len(set(classes)) < len(classes) or len(classes) <= labels.max(initial=0):
        classes = numbered_classes(labels, location.path)
    images = np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    names = NameList.from_strings(f"{split}/{i}" for i in range(len(labels)))
    return ImageSource(names, classes, labels.astype(np.int32), ArrayStore(images))


def find_cifar(location: DataLocation) -> DetectedLayout | None:
    """Detect CIFAR-10 or CIFAR-100, and return a reader for each split, or None.

    The files may be in the given folder, or in a standard subfolder such as cifar-10-batches-py.
    """
    inner = [name for name in FOLDERS if location.first_existing(name)]
    if len({name[:9] for name in inner}) > 1:
        raise UsageError(
            f"{location.path} holds both CIFAR sets. Point --data at one: {', '.join(inner)}."
        )
    location = DataLocation(location.path / inner[0], location.index) if inner else location
    batches = [f"data_batch_{number}" for number in range(1, 6)]
    for layout, train, test in (
        ("CIFAR-10", batches, "test_batch"),
        ("CIFAR-10, binary", [f"{name}.bin" for name in batches], "test_batch.bin"),
        ("CIFAR-100", ["train"], "test"),
        ("CIFAR-100, binary", ["train.bin"], "test.bin"),
    ):
        if (location.path / test).is_file():
            read = partial(_read_split, location)
            readers = partial(read, "train", train), partial(read, "test", [test])
            return DetectedLayout(layout, *readers, val_origin="test")
    return None
