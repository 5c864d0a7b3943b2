"""Types and helpers shared by the functions that detect how a data set is stored."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.listing import is_clutter
from hvdarts.loaders.files.source import ImageSource, PackInfo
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
    """Return the split ("train", "val" or "test") that the word `name` means, or None.

    For example, "Training" gives "train" and "dev" gives "val", but "seg_train" gives None.
    """
    return _SPLITS.get(name.lower())


def name_words(name: str) -> list[str]:
    """Split a file or folder name into lower-case words.

    The endings "set", "data" and "images" are cut off each word. So seg_train, TrainImages,
    trainset and train2017 all yield the word "train".
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return [re.sub(r"(?<=.)(set|data|images)$", "", word.lower()) for word in words]


def split_in_name(name: str) -> str | None:
    """Return "train", "val" or "test" if a name such as seg_train mentions that split.

    Returns None if the name mentions no split, or more than one.
    """
    splits = {_SPLITS[word] for word in name_words(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def shared_depth(paths: Iterable[list[str]]) -> int:
    """Return the number of leading folders that all `paths` have in common."""
    levels = zip(*paths, strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def is_wrapper(name: str) -> bool:
    """Return whether `name` is a generic folder name, such as "images", and so not a class."""
    return name.lower() in _WRAPPERS


@dataclass(frozen=True)
class DataLocation:
    """A path to inspect for a data set, with the cache of file listings and the user's flags."""

    path: Path
    index: ListingIndex
    val_labels: Path | None = None
    class_folders: str | None = None  # --class-folders: which folders are the classes.
    group_by: str | None = None

    @property
    def is_literal(self) -> bool:
        """Return whether the user passed `--class-folders literal`.

        That flag turns off guessing from folder names. Only folders with standard names such as
        train/ and val/ count as splits, and every other folder is a class.
        """
        return self.class_folders == "literal"

    def first_existing(self, *names: str) -> Path | None:
        """Return the path of the first of `names` that exists in this folder, or None."""
        return next((self.path / name for name in names if os.path.exists(self.path / name)), None)

    def files_by_split(self, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
        """Find the files with these suffixes, and group them by the split named in their path.

        The keys are "train", "val" and "test", or "" if the path names no split. The search covers
        `self.path` and common subfolders such as data/ and train/.
        """
        inner = ("", "data", "plain_text", *(w for words in SPLIT_WORDS.values() for w in words))
        files: dict[str, list[Path]] = {}
        for folder in filter(Path.is_dir, (self.path / name for name in inner)):
            for name in sorted(os.listdir(folder)):
                if name.endswith(suffixes) and not is_clutter(name):
                    words = set(
                        re.split(r"[^a-z]+", str((folder / name).relative_to(self.path)).lower())
                    )
                    split = next(
                        (s for s, synonyms in SPLIT_WORDS.items() if words & set(synonyms)), ""
                    )
                    files.setdefault(split, []).append(folder / name)
        return files


@dataclass(frozen=True)
class DetectedLayout:
    """A data set whose storage format was recognised, with a function to read each split.

    Splits are read on demand, so that scoring a validation split need not list the training images.
    """

    layout: str  # A description for the user.
    train: Callable[[], ImageSource] | None
    val: Callable[[], ImageSource] | None
    mirror: bool = True  # False where a horizontal flip may change the class, as with digits.
    fixed_fingerprint: str | None = None  # For a pack, the fingerprint of the original data.
    needs_pack: bool = False  # The training images can only be read in order, so must be packed.
    test: Callable[[], ImageSource] | None = None  # Also None if the test split serves as `val`.
    val_origin: str = "val"  # Which split of the data `val` is: "val", "test" or HELD_OUT.
    pack: PackInfo | None = None


def layout_from_readers(
    layout: str, readers: Mapping[str, Callable[[], ImageSource]], mirror: bool = True
) -> DetectedLayout | None:
    """Bundle the functions that read each split into a `DetectedLayout`.

    `readers` maps "train", "val" or "test" to such a function. `layout` names the storage format,
    for messages. If there is no validation split, the test split is used for validation. Returns
    None if `readers` is empty.
    """
    if not readers:
        return None
    train, val, test = map(readers.get, SPLIT_WORDS)
    if test and not val:
        layout += ", validating on the test split"
        return DetectedLayout(layout, train, test, mirror, val_origin="test")
    return DetectedLayout(layout, train, val, mirror, test=test)


def layout_from_shards(
    layout: str, shards: dict[str, list[Path]], read: Callable[[list[Path]], ImageSource]
) -> DetectedLayout | None:
    """Return an object with a reader for each split, for data stored as several files per split.

    `shards` maps each split's name to its files, and `read` loads a split from its files.
    """
    # Files of no named split have the key "". They are used for training if no key is "train".
    named = {split or "train": shards[split] for split in sorted(shards)}
    return layout_from_readers(
        layout, {split: partial(read, files) for split, files in named.items()}
    )


def require_all_shards(files: list[Path]) -> None:
    """Raise a UsageError if a numbered series of files, such as train-00001.tar, is incomplete.

    If the names end in "-of-N", there must be N files. Otherwise the numbers must have no gap.
    """
    matches = [
        re.search(r"(\d{1,9})(?:-of-(\d{1,9}))?(?:-[0-9a-f]{16})?\.\w+$", f.name) for f in files
    ]
    if not all(matches):
        return
    present = {int(match[1]) for match in matches if match}
    total = max(int(match[2] or 0) for match in matches if match)
    expected = total or max(present) - min(present) + 1
    if len(present) < expected:
        raise UsageError(
            f"{files[0].parent} has only {len(present):,} of the {expected:,} shards named like "
            f"{files[0].name}. Fetch the rest."
        )
