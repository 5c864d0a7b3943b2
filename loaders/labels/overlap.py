"""The tables or lists of a data set's splits never name one file twice."""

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

MOST_LOOKED_UP = 100_000  # Beyond that, a link to a file is known only if it has the file's name.


class Listed(NamedTuple):
    """One split, with what `finder` needs."""

    path: Path
    entries: Callable[[], list[Entry]]
    root: Path
    read: Callable[[], Source]
    more: Sequence[str] = ()


def _stem(entry: Entry) -> str:
    name = name_key(entry.name.rpartition("/")[2])
    return name.rpartition(".")[0] if is_image(name) else name


def _files(
    listed: Listed, entries: list[Entry], index: Index, look_up: bool
) -> Iterator[tuple[Hashable, Entry]]:
    find, real = finder(listed.path, index, listed.root, listed.more), cache(os.path.realpath)
    for entry in entries:
        with suppress(UsageError, OSError):  # Reading that split reports it.
            path = os.path.join(listed.root, find(entry))
            if look_up and (status := os.stat(path)).st_ino:
                yield (status.st_dev, status.st_ino), entry
            else:
                yield (real(os.path.dirname(path)), os.path.basename(path)), entry


def _require_apart(splits: Mapping[str, Listed], index: Index) -> None:
    entries: dict[str, list[Entry]] = {}
    for split, listed in splits.items():
        with suppress(UsageError):
            entries[split] = listed.entries()
    if not (look_up := sum(map(len, entries.values())) <= MOST_LOOKED_UP):
        stems = Counter(stem for own in entries.values() for stem in set(map(_stem, own)))
        entries = {s: [e for e in own if stems[_stem(e)] > 1] for s, own in entries.items()}
    seen: dict[Hashable, tuple[str, Entry]] = {}
    shared = []
    for split, own in entries.items():
        for file, entry in _files(splits[split], own, index, look_up):
            if (first := seen.setdefault(file, (split, entry)))[0] != split:
                shared.append((*first, split, entry))
    if shared:
        one, earlier, other, entry = shared[0]
        where = f" of {splits[one].path}" * (splits[one].path != splits[other].path)
        more = f", like {len(shared) - 1:,} more" * (len(shared) > 1)
        raise UsageError(
            f"{splits[other].path}, line {entry.line}: the {SPLIT_NAMES[other]} image "
            f"{entry.name} is the {SPLIT_NAMES[one]} image on line {earlier.line}{where}{more}. "
            "Keep each file in one split."
        )


def kept_apart(splits: Mapping[str, Listed], index: Index) -> dict[str, Callable[[], Source]]:
    """A reader for each split. Whichever is called first checks them all."""
    check = cache(lambda: _require_apart(splits, index))

    def checked(listed: Listed) -> Callable[[], Source]:
        def read() -> Source:
            if len(splits) > 1 and not index.lenient:
                check()
            return listed.read()

        return read

    return {split: checked(listed) for split, listed in splits.items()}
