"""Decides which level of folders gives the class, when class folders have subfolders."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from itertools import groupby
from pathlib import Path

from hvdarts.loaders.files.listing import decode_names
from hvdarts.loaders.files.source import ImageSource, source_from_labels
from hvdarts.loaders.labels.extra_columns import GROUP_WORDS
from hvdarts.loaders.labels.spellings import merge_look_alikes
from hvdarts.loaders.sets.layouts.base import DataLocation, is_wrapper, split_in_name
from hvdarts.utils.errors import UsageError, join_first

FolderLevels = tuple[str, ...]  # The folders above an image, from the outermost.
_PART = re.compile(
    r"(.*[^a-z])?(part|fold|batch|shard|chunk|split|subset|dis[ck]|images)[^a-z]?\d+", re.IGNORECASE
)
_GROUP = re.compile(rf"({'|'.join(GROUP_WORDS)})[\W_]?\d\w*", re.IGNORECASE)
_NO_CLASS = re.compile(r"masks?|annotations?|labels|segmentations?|thumbnails", re.IGNORECASE)
_CLASS_OF: dict[str, Callable[[FolderLevels], str]] = {
    "inner": lambda levels: levels[:2][-1],
    "both": lambda levels: "/".join(levels[:2]),
    "letters": lambda levels: "/".join(levels[1:]),  # As Places365's a/attic and a/arena/hockey.
}


def folder_levels(folder: str) -> FolderLevels:
    """Split a folder path into folder names, dropping repeated names and generic inner folders.

    For example, both cat/cat and cat/images give ("cat",).
    """
    first, *rest = (name for name, _ in groupby(folder.split("/")))
    return (first, *(name for name in rest if not is_wrapper(name)))


def is_part_folder(name: str) -> bool:
    """Return whether a folder is named like a numbered part of a data set, such as part1."""
    return bool(_PART.fullmatch(name))


def is_group_folder(name: str) -> bool:
    """Return whether a folder is named like a numbered group of images, such as patient_7."""
    return bool(_GROUP.fullmatch(name))


def is_grouped_by_letter(folders: Collection[FolderLevels]) -> bool:
    """Return whether class folders are grouped by their first letter, as in Places365's a/attic."""
    return all(
        len(f) > 1 and len(f[0]) == 1 and f[1][0].lower() == f[0].lower() for f in folders
    ) and 2 * sum(f[1][:3].isalpha() for f in folders) > len(folders)


def _is_grouped_in_parts(folders: Collection[FolderLevels]) -> bool:
    """Return whether all paths look like part1/cat, with a numbered part above the class folder."""
    return all(len(f) > 1 and _PART.fullmatch(f[0]) and not _PART.fullmatch(f[1]) for f in folders)


def _require_one_level(folders: Collection[FolderLevels], root: Path) -> None:
    """Raise a UsageError if it is unclear which level of nested folders names the classes.

    For example, with animals/cat/ and animals/dog/, the class could be "animals" or "cat".
    """
    outer, direct = {f[0] for f in folders}, {f[0] for f in folders if len(f) == 1}
    pairs = sorted({f[:2] for f in folders if len(f) > 1})
    groups = [name for name, count in Counter(p[0] for p in pairs).items() if count > 1]
    if all(is_group_folder(inner) for _, inner in pairs):  # As in benign/patient_07/.
        return
    copies = [pair for pair in pairs if pair[1] in outer]
    if copies or (groups and 2 * len(direct) <= len(outer)):
        first = (copies or pairs)[0]
        raise UsageError(
            f"The folders in {root} ({join_first(sorted(outer))}) hold folders, such as "
            f"{'/'.join(first)}. Say which is the class with --class-folders: outer ({first[0]}), "
            f"inner ({first[1]}) or both ({'/'.join(first)}). With outer, the images of each inner "
            "folder are held out together, unless you add --group-by none. With inner, add "
            "--group-by folder if each outer folder holds related images, such as a patient's."
        )


def _require_class_names(classes: Collection[str], root: Path) -> None:
    """Raise a UsageError if class folders have names that suggest they are not classes.

    Examples are seg_train/, part1/, masks/ and nan/.
    """
    hint = "If they are classes, pass --class-folders outer."
    missing = [name for name in classes if name.lower() in ("nan", "<na>", "null")]
    if missing:
        raise UsageError(
            f"{root / missing[0]} seems to hold the images whose label was missing. Move them to "
            f"their classes, or remove the folder. {hint}"
        )
    # With both mask/ and no_mask/, the folders are classes and not segmentation masks.
    masks_are_classes = sum("mask" in name.lower() for name in classes) > 1
    suspicious = [
        name
        for name in classes
        if split_in_name(name)
        or is_wrapper(name)
        or _PART.fullmatch(name)
        or (_NO_CLASS.fullmatch(name) and not masks_are_classes)
    ]
    if 2 * len(suspicious) >= len(classes):
        raise UsageError(
            f"{join_first(suspicious)} in {root} sound like splits or parts of a data set, not "
            "classes. If they are, give --train-dir and --val-dir, or a table of labels as --data. "
            f"{hint}"
        )


def relabel_nested(
    source: ImageSource, location: DataLocation, root: Path, skipped: int = 0
) -> ImageSource:
    """Choose which level of nested folders names the class, and return `source` relabelled.

    For animals/cat/1.jpg, --class-folders chooses between "animals", "cat" and "animals/cat".
    Without that flag the level is guessed, and an ambiguous case raises a UsageError. The first
    `skipped` folders of each path are ignored.
    """
    requested, lenient = location.class_folders, location.index.lenient
    # `source` arrives labelled by the outermost folder that is not skipped.
    if requested in ("outer", "literal"):
        return source
    if source.names.block.count(b"/") == (1 + skipped) * len(source):
        if not (requested or lenient):
            _require_class_names(source.classes, root)
        return source
    parents = [name.rpartition("/")[0] for name in decode_names(source.names.block)]
    levels = {folder: folder_levels(folder.split("/", skipped)[-1]) for folder in set(parents)}
    folders = set(levels.values())
    evident = None
    if is_grouped_by_letter(folders):
        evident = "letters"
    elif _is_grouped_in_parts(folders):
        evident = "inner"
    chosen = (
        evident if requested is None or (requested, evident) == ("inner", "letters") else requested
    )
    if chosen not in _CLASS_OF:
        if not lenient:
            _require_one_level(folders, root)
            _require_class_names(source.classes, root)
        return source
    classes = {folder: _CLASS_OF[chosen](path_parts) for folder, path_parts in levels.items()}
    relabelled = source_from_labels(
        source.names, [classes[folder] for folder in parents], source.store
    )
    note = (
        f"The folders in {root} ({join_first(source.classes)}) only group the classes. If they are "
        "the classes, pass --class-folders outer."
    )
    notes = (*source.notes, note) if requested is None else source.notes
    return merge_look_alikes(relabelled, lenient).with_notes(*notes)
