"""What a layout is asked, and what it answers."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.listing import is_clutter
from hvdarts.loaders.files.source import PackFacts, Source
from hvdarts.utils.errors import UsageError

SCAN_THREADS = 16  # Network file systems answer many requests at once.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLITS = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_WRAPPERS = ("images", "image", "imgs", "img", "jpg", "jpegimages", "data", "dataset")


def exact_split(name: str) -> str | None:
    return _SPLITS.get(name.lower())


def words_of(name: str) -> list[str]:
    """Those of seg_train, TrainImages, trainset and val2017 alike."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return [re.sub(r"(?<=.)(set|data|images)$", "", word.lower()) for word in words]


def split_of(name: str) -> str | None:
    """The one split that a name mentions."""
    found = {_SPLITS[word] for word in words_of(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def shared_depth(paths: Iterable[list[str]]) -> int:
    """The number of leading folders that all have in common."""
    levels = zip(*paths, strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def is_wrapper(name: str) -> bool:
    """A folder's name that says nothing about its images."""
    return name.lower() in _WRAPPERS


@dataclass(frozen=True)
class Place:
    path: Path
    index: Index
    val_labels: Path | None = None
    class_folders: str | None = None  # The user's answer to which folders are the classes.

    @property
    def literal(self) -> bool:
        """Only train/, val/ and test/ are splits, and every other folder is a class."""
        return self.class_folders == "literal"

    def child(self, *names: str) -> Path | None:
        """The first of these names that exists here."""
        return next((self.path / name for name in names if os.path.exists(self.path / name)), None)

    def files_by_split(self, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
        """Shards here or in a usual subfolder, by the split that their path names."""
        inner = ("", "data", "plain_text", *(w for words in SPLIT_WORDS.values() for w in words))
        found: dict[str, list[Path]] = {}
        for folder in filter(Path.is_dir, (self.path / name for name in inner)):
            for name in sorted(os.listdir(folder)):
                if name.endswith(suffixes) and not is_clutter(name):
                    words = set(
                        re.split(r"[^a-z]+", str((folder / name).relative_to(self.path)).lower())
                    )
                    split = next((s for s, own in SPLIT_WORDS.items() if words & set(own)), "")
                    found.setdefault(split, []).append(folder / name)
        return found


@dataclass(frozen=True)
class Found:
    """The splits are read on demand: scoring a checkpoint never lists the training images."""

    layout: str
    train: Callable[[], Source] | None
    val: Callable[[], Source] | None
    mirror: bool = True
    identity: str | None = None  # The fingerprint of the data that this is a copy of.
    needs_pack: bool = False  # The training images can only be read in order.
    test: Callable[[], Source] | None = None  # None too where it already serves as `val`.
    val_origin: str = "val"  # What `val` is in the data; see `Dataset`.
    pack: PackFacts | None = None


def from_splits(
    layout: str, readers: Mapping[str, Callable[[], Source]], mirror: bool = True
) -> Found | None:
    if not readers:
        return None
    train, val, test = map(readers.get, SPLIT_WORDS)
    if test and not val:
        layout += ", validating on the test split"
        return Found(layout, train, test, mirror, val_origin="test")
    return Found(layout, train, val, mirror, test=test)


def from_shards(
    layout: str, shards: dict[str, list[Path]], read: Callable[[list[Path]], Source]
) -> Found | None:
    """Shards that name no split are for training, unless others say that they are."""
    named = {split or "train": shards[split] for split in sorted(shards)}
    return from_splits(layout, {split: partial(read, files) for split, files in named.items()})


def require_all_shards(files: list[Path]) -> None:
    """Shards are numbered without gaps, and some say how many there are."""
    numbers = [
        re.search(r"(\d{1,9})(?:-of-(\d{1,9}))?(?:-[0-9a-f]{16})?\.\w+$", f.name) for f in files
    ]
    if not all(numbers):
        return
    present = {int(found[1]) for found in numbers if found}
    total = max(int(found[2] or 0) for found in numbers if found)
    expected = total or max(present) - min(present) + 1
    if len(present) < expected:
        raise UsageError(
            f"{files[0].parent} has only {len(present):,} of the {expected:,} shards named like "
            f"{files[0].name}. Fetch the rest."
        )
