"""The classes that represent a data set in memory: its splits, image names and labels.

Names and labels are held in arrays, not Python lists. Reading a list's items writes to their
reference counts, so copy-on-write would duplicate the list in every forked DataLoader worker.
"""

import hashlib
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hvdarts.models.provenance import BY_GROUP, HeldOutImages

ImagePayload = bytes | np.ndarray  # An encoded image, or uint8 pixels.
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


class NameList:
    """A compact list of relative file names, stored zero-terminated in a single bytes object."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.ends = np.flatnonzero(np.frombuffer(block, np.uint8) == 0)

    @classmethod
    def from_strings(cls, names: Iterable[str]) -> "NameList":
        return cls(b"".join(os.fsencode(name) + b"\0" for name in names))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, i: int) -> str:
        return os.fsdecode(self.block[self.ends[i - 1] + 1 if i else 0 : self.ends[i]])

    @cached_property
    def base_name_crcs(self) -> np.ndarray:
        """The CRC of each name without its folder."""
        crcs = (zlib.crc32(name.rpartition(b"/")[2]) for name in self.block.split(b"\0"))
        return np.fromiter(crcs, np.uint32, len(self))


class ImageStore(Protocol):
    """The interface for reading one image by index or name, from files, archives or arrays."""

    def read(self, row: int, name: str) -> ImagePayload: ...


@dataclass(frozen=True)
class FileStore:
    """Reads images that are stored as separate files below `root`."""

    root: Path

    def read(self, row: int, name: str) -> ImagePayload:
        path = os.path.join(self.root, name)
        if name.startswith(("/dev/stdin", "/dev/fd/")):  # The user passed a pipe on purpose.
            return Path(path).read_bytes()
        with open(path, "rb", buffering=0, opener=_open_nonblocking) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("not a regular file")
            return file.readall()


def _open_nonblocking(path: str, flags: int) -> int:
    """Open a file in non-blocking mode, so that a named pipe does not wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


@dataclass(frozen=True)
class ArrayStore:
    """Reads images from one uint8 array in memory, indexed along its first axis."""

    pixels: np.ndarray  # Images × height × width, with or without three channels.

    def read(self, row: int, name: str) -> ImagePayload:
        return self.pixels[row]


@dataclass(frozen=True)
class ExtraColumns:
    """The columns of the table that describes a split's images, read only if they are needed."""

    path: Path
    headings: Callable[[], list[str]]
    read: Callable[[str], Sequence[str]]  # Returns a column's text for each row of the store.


@dataclass(frozen=True)
class ImageSource:
    """One split of a data set: its image names, its labels and an object that reads the images."""

    names: NameList
    classes: Sequence[str]
    labels: np.ndarray
    store: ImageStore
    rows: np.ndarray | None = None  # The rows of `names` and `store` in use; None for all.
    notes: tuple[str, ...] = ()  # Notes and warnings from reading the split, shown to the user.
    has_merged_labels: bool = False  # Labels that look alike were read as one class.
    # A row for each image, with its partial hash and its content hash. 0 means unknown.
    hashes: np.ndarray | None = None
    columns: ExtraColumns | None = None  # Dropped once the groups have been read from them.
    groups: np.ndarray | None = None  # A hash of each image's group, such as its patient, or 0.
    grouped_by: str = ""  # Where the groups came from, as in "the column patient_id".
    group_column: str = ""  # The heading of that column, if they came from one.
    groups_are_recorded: bool = False  # A pack has recorded the groups, or that there are none.

    def __len__(self) -> int:
        return len(self.labels)

    def row(self, i: int) -> int:
        """Return the position of this split's image `i` in `self.names` and `self.store`.

        The position differs from `i` if the split uses only a subset of the stored images.
        """
        return i if self.rows is None else int(self.rows[i])

    def name(self, i: int) -> str:
        return self.names[self.row(i)]

    def encoded_names(self) -> list[bytes]:
        """Return the file name of every image, as bytes."""
        if self.rows is None:
            return self.names.block.split(b"\0")[:-1]
        ends = self.names.ends
        starts = np.where(self.rows > 0, ends[self.rows - 1] + 1, 0)
        spans = zip(starts.tolist(), ends[self.rows].tolist(), strict=True)
        return [self.names.block[start:end] for start, end in spans]

    def read(self, i: int) -> ImagePayload:
        return self.store.read(self.row(i), self.name(i))

    def select(self, indices: np.ndarray) -> "ImageSource":
        """Return a split that has only the images at `indices`."""
        rows = indices if self.rows is None else self.rows[indices]
        hashes = None if self.hashes is None else self.hashes[indices]
        groups = None if self.groups is None else self.groups[indices]
        return replace(self, labels=self.labels[indices], rows=rows, hashes=hashes, groups=groups)

    def with_notes(self, *notes: str) -> "ImageSource":
        """Return a copy of this split with `notes` (messages to show the user) attached."""
        return replace(self, notes=(*self.notes, *notes))

    def used_classes(self) -> list[str]:
        """Return the names of the classes that have at least one image in this split."""
        return [self.classes[label] for label in np.unique(self.labels)]

    def relabel(self, classes: Sequence[str]) -> "ImageSource":
        """Return a copy whose labels index into `classes`, matching the classes by name.

        An image whose class is not in `classes` gets the label -1.
        """
        label_of = {name: label for label, name in enumerate(classes)}
        mapping = np.array([label_of.get(name, -1) for name in self.classes], np.int32)
        return replace(self, classes=classes, labels=mapping[self.labels])

    def spaced_indices(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced image indices, from the first image to the last."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int)).tolist()


@dataclass(frozen=True)
class PackInfo:
    """Facts about the original data set from which `hvdarts pack` made a packed copy."""

    fingerprint: str  # The hash of the original data's classes, file names and labels.
    partial_hash: str  # One hash of the original images' partial hashes. Empty if unknown.
    shrunk: str  # How the training images were shrunk, in words. Empty if they were not.
    is_exact_copy: bool  # Whether the training images have exactly the bytes of the originals.
    split_rule: int  # The rule by which images were held out, such as BY_GROUP.
    # The paths and options that the pack was made with. Empty if unknown.
    source_options: dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """The training and validation splits of a data set, with details of how they were made."""

    layout: str  # A description of the detected layout, for the user.
    train: ImageSource
    val: ImageSource
    mirror: bool = True  # False where a horizontal flip may change the class, as with digits.
    fixed_fingerprint: str | None = (
        None  # Replaces the computed fingerprint. A pack has its original's.
    )
    needs_pack: bool = False  # The training images can only be read in order, so must be packed.
    held_out: bool = False  # `val` was held out of the training images while opening the data.
    val_origin: str = "val"  # Which split of the data `val` is: "val", "test" or HELD_OUT.
    test_origin: str = ""  # The same for the test images, if any. They are read only at the end.
    held_out_test: HeldOutImages | None = None  # Hashes of the test images, if those are HELD_OUT.
    held_out_val: HeldOutImages | None = (
        None  # The same for the validation images, once they are hashed.
    )
    # True if both splits are parts of the training set, and a task learns on both.
    learns_on_both_splits: bool = False
    all_classes: Sequence[str] | None = None  # All the data's classes, if --classes chose some.
    split_rule: int = BY_GROUP  # The rule by which images were held out.
    read_options: dict[str, Any] = field(default_factory=dict)  # The options that it was read with.
    # One hash of the images' partial hashes, and one of their content hashes. Empty if unknown.
    partial_hash: str = ""
    content_hash: str = ""
    pack: PackInfo | None = None

    @property
    def classes(self) -> Sequence[str]:
        return self.train.classes

    @property
    def splits(self) -> dict[str, ImageSource]:
        return {"train": self.train, "val": self.val}

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self.train.notes + self.val.notes))

    @property
    def summary(self) -> str:
        return (
            f"{len(self.classes):,} classes, {len(self.train):,} training and "
            f"{len(self.val):,} validation images"
        )

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that identifies the data set by its classes, file names and labels.

        The hash ignores the pixels, and the folder in which the data set is stored.
        """
        hasher = hashlib.sha256(NameList.from_strings(self.classes).block)
        for source in self.splits.values():
            hasher.update(source.names.block)
            for numbers in (source.labels, source.rows):
                hasher.update(b"" if numbers is None else numbers.astype("<i8").tobytes())
        return self.fixed_fingerprint or hasher.hexdigest()[:32]


def sort_classes(names: Iterable[str]) -> list[str]:
    """Return the distinct class names, sorted by value if all are numbers and otherwise as text."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(is_number(name) for name in ordered) else ordered


def is_number(name: str) -> bool:
    """Return whether `name` consists of ASCII digits, and is short enough to fit in an int64."""
    return name.isascii() and name.isdigit() and len(name) < 19


def source_from_labels(names: NameList, labels: Sequence[str], store: ImageStore) -> ImageSource:
    """Build a data split from image file names and, in `labels`, each image's class name.

    The classes are numbered in sorted order. `store` is the object that reads the images.
    """
    classes = sort_classes(labels)
    index_of = {name: index for index, name in enumerate(classes)}
    return ImageSource(
        names, classes, np.array([index_of[label] for label in labels], np.int32), store
    )
