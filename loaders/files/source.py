"""What every layout becomes: images and labels by index, held as arrays.

Python lists would be copied page by page into every loader worker as it touches them.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hvdarts.models.provenance import BY_NAME, Held, Marks

Payload = bytes | np.ndarray  # An encoded image, or uint8 pixels.
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


class Names:
    """Relative file names in one block of bytes, each ended by a zero."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.ends = np.flatnonzero(np.frombuffer(block, np.uint8) == 0)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        return cls(b"".join(os.fsencode(name) + b"\0" for name in names))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, i: int) -> str:
        return os.fsdecode(self.block[self.ends[i - 1] + 1 if i else 0 : self.ends[i]])


class Store(Protocol):
    """Where the images of a source lie."""

    def read(self, row: int, name: str) -> Payload: ...


@dataclass(frozen=True)
class FileStore:
    root: Path

    def read(self, row: int, name: str) -> Payload:
        path = os.path.join(self.root, name)
        if name.startswith(("/dev/stdin", "/dev/fd/")):  # A pipe that the user means.
            return Path(path).read_bytes()
        with open(path, "rb", buffering=0, opener=_without_waiting) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("not a regular file")
            return file.readall()


def _without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


@dataclass(frozen=True)
class ArrayStore:
    pixels: np.ndarray  # Images × height × width, with or without three channels.

    def read(self, row: int, name: str) -> Payload:
        return self.pixels[row]


@dataclass(frozen=True)
class Source:
    """One split of a data set."""

    names: Names
    classes: Sequence[str]
    labels: np.ndarray
    store: Store
    rows: np.ndarray | None = None  # The rows of `names` and `store` in use; None for all.
    notes: tuple[str, ...] = ()  # Choices and doubts from reading it, for the user to see.
    marks: Marks | None = None  # Of the images' contents, where they have been read.

    def __len__(self) -> int:
        return len(self.labels)

    def row(self, i: int) -> int:
        return i if self.rows is None else int(self.rows[i])

    def name(self, i: int) -> str:
        return self.names[self.row(i)]

    def read(self, i: int) -> Payload:
        return self.store.read(self.row(i), self.name(i))

    def select(self, indices: np.ndarray) -> "Source":
        rows = indices if self.rows is None else self.rows[indices]
        marks = None if self.marks is None else self.marks[indices]
        return replace(self, labels=self.labels[indices], rows=rows, marks=marks)

    def noting(self, *notes: str) -> "Source":
        return replace(self, notes=(*self.notes, *notes))

    def used_classes(self) -> list[str]:
        return [self.classes[label] for label in np.unique(self.labels)]

    def relabel(self, classes: Sequence[str]) -> "Source":
        """Match labels to `classes` by name. It must hold every class in use."""
        places = {name: place for place, name in enumerate(classes)}
        mapping = np.array([places.get(name, -1) for name in self.classes], np.int32)
        return replace(self, classes=classes, labels=mapping[self.labels])

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices from all over the source."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int)).tolist()


@dataclass(frozen=True)
class PackFacts:
    fingerprint: str
    content: str  # Of its source. Older packs have none, and no marks.
    shrunk: str  # How its training images differ from their source's, if they do.
    copied: bool  # They have their source's bytes.
    rule: int
    source: dict[str, Any]  # The paths and options that it was made from, if it says.


@dataclass(frozen=True)
class Dataset:
    layout: str  # What was found, in words.
    train: Source
    val: Source
    mirror: bool = True  # False where a flip may change the meaning, as with digits.
    identity: str | None = None  # The fingerprint of the data that this is a copy of.
    needs_pack: bool = False  # The training images can only be read in order.
    held_out: bool = False  # We have chosen the validation images among the training images.
    val_origin: str = "val"  # What they are in the data: "val", "test" or HELD_OUT.
    test_origin: str = ""  # The same for the test images, if any. They are read only at the end.
    held_for_test: Held | None = None  # They, if they are HELD_OUT.
    held_for_val: Held | None = None  # The same for the validation images, once they are marked.
    all_learnt: bool = False  # A task learns from both splits, which are parts of the training set.
    all_classes: Sequence[str] | None = None  # Those of the data, if `classes` are some of them.
    rule: int = BY_NAME  # By which images were held out.
    reading: dict[str, Any] = field(default_factory=dict)  # The options that gave it.
    content: str = ""  # A digest of its images, once they are marked.
    pack: PackFacts | None = None

    @property
    def classes(self) -> Sequence[str]:
        return self.train.classes

    @property
    def splits(self) -> dict[str, Source]:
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
        """Identifies the data by its classes, relative file names and labels, wherever it lies."""
        digest = hashlib.sha256(Names.of(self.classes).block)
        for source in self.splits.values():
            digest.update(source.names.block)
            for numbers in (source.labels, source.rows):
                digest.update(b"" if numbers is None else numbers.astype("<i8").tobytes())
        return self.identity or digest.hexdigest()[:32]


def order_classes(names: Iterable[str]) -> list[str]:
    """Sorted by text, or by value when every name is a number."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(is_number(name) for name in ordered) else ordered


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19


def labelled(names: Names, labels: Sequence[str], store: Store) -> Source:
    classes = order_classes(labels)
    places = {name: place for place, name in enumerate(classes)}
    return Source(names, classes, np.array([places[label] for label in labels], np.int32), store)
