"""Class folders that hold folders: which level is the class."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from itertools import groupby
from pathlib import Path

from hvdarts.loaders.files.listing import split_block
from hvdarts.loaders.files.source import Source, labelled
from hvdarts.loaders.labels.spellings import merge_alike
from hvdarts.loaders.sets.layouts.base import Place, is_wrapper, split_of
from hvdarts.utils.errors import UsageError, some

Levels = tuple[str, ...]  # The folders above an image, from the outermost.
_PART = re.compile(
    r"(.*[^a-z])?(part|fold|batch|shard|chunk|split|subset|dis[ck]|images)[^a-z]?\d+", re.IGNORECASE
)
_NO_CLASS = re.compile(r"masks?|annotations?|labels|segmentations?|thumbnails", re.IGNORECASE)
_CLASS_OF: dict[str, Callable[[Levels], str]] = {
    "inner": lambda levels: levels[:2][-1],
    "both": lambda levels: "/".join(levels[:2]),
    "letters": lambda levels: "/".join(levels[1:]),  # As Places365's a/attic and a/arena/hockey.
}


def levels_of(folder: str) -> Levels:
    """Without the levels that say nothing, as in cat/cat and cat/images."""
    first, *rest = (name for name, _ in groupby(folder.split("/")))
    return (first, *(name for name in rest if not is_wrapper(name)))


def by_letter(folders: Collection[Levels]) -> bool:
    return all(
        len(f) > 1 and len(f[0]) == 1 and f[1][0].lower() == f[0].lower() for f in folders
    ) and 2 * sum(f[1][:3].isalpha() for f in folders) > len(folders)


def _in_parts(folders: Collection[Levels]) -> bool:
    return all(len(f) > 1 and _PART.fullmatch(f[0]) and not _PART.fullmatch(f[1]) for f in folders)


def _require_one_level(folders: Collection[Levels], root: Path) -> None:
    outer, direct = {f[0] for f in folders}, {f[0] for f in folders if len(f) == 1}
    pairs = sorted({f[:2] for f in folders if len(f) > 1})
    groups = [name for name, count in Counter(p[0] for p in pairs).items() if count > 1]
    copies = [pair for pair in pairs if pair[1] in outer]
    if copies or (groups and 2 * len(direct) <= len(outer)):
        first = (copies or pairs)[0]
        raise UsageError(
            f"The folders in {root} ({some(sorted(outer))}) hold folders, such as "
            f"{'/'.join(first)}. Say which is the class with --class-folders: outer ({first[0]}), "
            f"inner ({first[1]}) or both ({'/'.join(first)})."
        )


def _require_class_names(classes: Collection[str], root: Path) -> None:
    settle = "If they are classes, pass --class-folders outer."
    if missing := [name for name in classes if name.lower() in ("nan", "<na>", "null")]:
        raise UsageError(
            f"{root / missing[0]} seems to hold the images whose label was missing. Move them to "
            f"their classes, or remove the folder. {settle}"
        )
    faces = sum("mask" in name.lower() for name in classes) > 1  # As mask/ and no_mask/.
    odd = [
        name
        for name in classes
        if split_of(name)
        or is_wrapper(name)
        or _PART.fullmatch(name)
        or (_NO_CLASS.fullmatch(name) and not faces)
    ]
    if 2 * len(odd) >= len(classes):
        raise UsageError(
            f"{some(odd)} in {root} sound like splits or parts of a data set, not classes. If "
            f"they are, give --train-dir and --val-dir, or a table of labels as --data. {settle}"
        )


def regroup(source: Source, place: Place, root: Path, skipped: int = 0) -> Source:
    """`source` is labelled by its outer folders, which follow `skipped` others in its names."""
    reading, lenient = place.class_folders, place.index.lenient
    if reading in ("outer", "literal"):
        return source
    if source.names.block.count(b"/") == (1 + skipped) * len(source):
        if not (reading or lenient):
            _require_class_names(source.classes, root)
        return source
    above = [name.rpartition("/")[0] for name in split_block(source.names.block)]
    levels = {folder: levels_of(folder.split("/", skipped)[-1]) for folder in set(above)}
    folders = set(levels.values())
    sure = "letters" if by_letter(folders) else "inner" if _in_parts(folders) else None
    chosen = sure if reading is None or (reading, sure) == ("inner", "letters") else reading
    if chosen not in _CLASS_OF:
        if not lenient:
            _require_one_level(folders, root)
            _require_class_names(source.classes, root)
        return source
    classes = {folder: _CLASS_OF[chosen](own) for folder, own in levels.items()}
    found = labelled(source.names, [classes[folder] for folder in above], source.store)
    note = (
        f"The folders in {root} ({some(source.classes)}) only group the classes. If they are the "
        "classes, pass --class-folders outer."
    )
    return merge_alike(found, lenient).noting(*source.notes, *[note] * (reading is None))
