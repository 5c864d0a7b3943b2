"""Checks that the label tables or lists of different splits do not name the same image file."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.listing import is_image
from hvdarts.loaders.files.source import SPLIT_NAMES, Source
from hvdarts.loaders.labels.named_images import finder
from hvdarts.loaders.labels.spellings import name_key
from hvdarts.loaders.labels.tables import Entry
from hvdarts.utils.errors import UsageError

# With more entries than this, files are compared by real folder and name, and not by inode. That
# saves a stat call for each file, but misses links to single files.
MOST_LOOKED_UP = 100_000


class Listed(NamedTuple):
    """A split that is defined by a table or list: its file, its rows, and where its images are."""

    path: Path
    entries: Callable[[], list[Entry]]
    root: Path
    read: Callable[[], Source]
    more: Sequence[str] = ()


def _stem(entry: Entry) -> str:
    name = name_key(entry.name.rpartition("/")[2])
    return name.rpartition(".")[0] if is_image(name) else name


def _files(
    split: Listed, entries: list[Entry], index: Index, use_inodes: bool
) -> Iterator[tuple[Hashable, Entry]]:
    """Yield each entry with a key that identifies its image file, skipping images that are missing.

    The key is the device and inode if `use_inodes` is true, and otherwise the real folder and file
    name.
    """
    find, real_path = finder(split.path, index, split.root, split.more), cache(os.path.realpath)
    for entry in entries:
        with suppress(UsageError, OSError):  # Reading that split reports it.
            path = os.path.join(split.root, find(entry))
            status = os.stat(path) if use_inodes else None
            if status and status.st_ino:
                yield (status.st_dev, status.st_ino), entry
            else:
                yield (real_path(os.path.dirname(path)), os.path.basename(path)), entry


def _require_apart(splits: Mapping[str, Listed], index: Index) -> None:
    """Raise a UsageError if two splits list the same image file."""
    entries: dict[str, list[Entry]] = {}
    for split, listed in splits.items():
        with suppress(UsageError):
            entries[split] = listed.entries()
    use_inodes = sum(map(len, entries.values())) <= MOST_LOOKED_UP
    if not use_inodes:
        stems = Counter(stem for rows in entries.values() for stem in set(map(_stem, rows)))
        entries = {s: [e for e in rows if stems[_stem(e)] > 1] for s, rows in entries.items()}
    seen: dict[Hashable, tuple[str, Entry]] = {}
    shared = []
    for split, rows in entries.items():
        for file, entry in _files(splits[split], rows, index, use_inodes):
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


def kept_apart(splits: Mapping[str, Listed], index: Index) -> dict[str, Callable[[], Source]]:
    """Wrap each split's reader so that the first read checks that the splits share no file."""
    check = cache(lambda: _require_apart(splits, index))

    def checked(listed: Listed) -> Callable[[], Source]:
        def read() -> Source:
            if len(splits) > 1 and not index.lenient:
                check()
            return listed.read()

        return read

    return {split: checked(listed) for split, listed in splits.items()}
