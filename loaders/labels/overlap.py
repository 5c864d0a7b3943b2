"""Checks that no image file appears in the label files of two different splits."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.listing import without_image_suffix
from hvdarts.loaders.files.source import SPLIT_NAMES, ImageSource
from hvdarts.loaders.labels.listed_images import make_image_finder
from hvdarts.loaders.labels.spellings import normalise_name
from hvdarts.loaders.labels.tables import LabelEntry
from hvdarts.utils.errors import UsageError

# With more entries than this, files are compared by real folder and name, and not by inode. That
# saves a stat call for each file, and leaves links to single files to the check for copies.
MAX_STAT_CALLS = 100_000


class ListedSplit(NamedTuple):
    """A data split defined by a label table or list, with functions that read it on demand."""

    path: Path
    entries: Callable[[], list[LabelEntry]]
    root: Path
    read: Callable[[], ImageSource]
    extra_folders: Sequence[str] = ()


def _stem(entry: LabelEntry) -> str:
    return without_image_suffix(normalise_name(entry.name.rpartition("/")[2]))


def _file_identities(
    split: ListedSplit, entries: list[LabelEntry], index: ListingIndex, use_inodes: bool
) -> Iterator[tuple[Hashable, LabelEntry]]:
    """Yield a (file id, row) pair for each row in `entries`, the rows of a split's label table.

    Rows that name the same image file get the same id. The id is (device, inode) if `use_inodes` is
    true, and otherwise (resolved folder, file name). Rows whose image is missing are skipped.
    """
    find = make_image_finder(split.path, index, split.root, split.extra_folders)
    real_path = cache(os.path.realpath)
    for entry in entries:
        with suppress(UsageError, OSError):  # Reading that split reports it.
            path = os.path.join(split.root, find(entry))
            status = os.stat(path) if use_inodes else None
            if status and status.st_ino:
                yield (status.st_dev, status.st_ino), entry
            else:
                yield (real_path(os.path.dirname(path)), os.path.basename(path)), entry


def _require_disjoint(splits: Mapping[str, ListedSplit], index: ListingIndex) -> None:
    """Raise a UsageError if two splits list the same image file."""
    entries: dict[str, list[LabelEntry]] = {}
    for split, listed in splits.items():
        with suppress(UsageError):
            entries[split] = listed.entries()
    use_inodes = sum(map(len, entries.values())) <= MAX_STAT_CALLS
    if not use_inodes:
        stems = Counter(stem for rows in entries.values() for stem in set(map(_stem, rows)))
        entries = {s: [e for e in rows if stems[_stem(e)] > 1] for s, rows in entries.items()}
    seen: dict[Hashable, tuple[str, LabelEntry]] = {}
    shared = []
    for split, rows in entries.items():
        for file, entry in _file_identities(splits[split], rows, index, use_inodes):
            first = seen.setdefault(file, (split, entry))
            if first[0] != split:
                shared.append((*first, split, entry))
    if shared:
        first_split, first_entry, split, entry = shared[0]
        first_path, path = splits[first_split].path, splits[split].path
        where = f" of {first_path}" if first_path != path else ""
        more = f", like {len(shared) - 1:,} more" if len(shared) > 1 else ""
        raise UsageError(
            f"{path}, line {entry.line}: the {SPLIT_NAMES[split]} image {entry.name} is the "
            f"{SPLIT_NAMES[first_split]} image on line {first_entry.line}{where}{more}. "
            "Keep each file in one split."
        )


def with_overlap_check(
    splits: Mapping[str, ListedSplit], index: ListingIndex
) -> dict[str, Callable[[], ImageSource]]:
    """Return a dict from each split's name to a function that reads the split.

    The first call of any of these functions also checks all the splits for overlap. It raises a
    UsageError if two splits list the same image file.
    """
    check = cache(lambda: _require_disjoint(splits, index))

    def checked(listed: ListedSplit) -> Callable[[], ImageSource]:
        def read() -> ImageSource:
            if len(splits) > 1 and not index.lenient:
                check()
            return listed.read()

        return read

    return {split: checked(listed) for split, listed in splits.items()}
