"""Finds each image's group, such as its patient, its video clip or the photo that it was made from.

The images of a group are related, so a score is true only if no group is in two splits.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from hvdarts.loaders.files.content_hashes import hash64
from hvdarts.loaders.files.source import ExtraColumns, ImageSource, is_number
from hvdarts.loaders.labels.extra_columns import heading_key, usual_group_headings
from hvdarts.loaders.labels.spellings import appearance_key, find_missing_values
from hvdarts.loaders.sets.layouts.base import exact_split, is_wrapper
from hvdarts.loaders.sets.layouts.nesting import is_group_folder, is_part_folder
from hvdarts.models.provenance import NO_GROUPS
from hvdarts.utils.errors import UsageError, join_first

NO_GROUP = 0  # The group of an image that is related to no other.
BY_FOLDER = "folder"
_UNKNOWN_GROUPS = ("unknown", "none", "na", "-1")
_ROBOFLOW_NAME = re.compile(r"([^/]+_[a-z]{3,4})\.rf\.[0-9a-z]+\.\w+$", re.IGNORECASE)


def _with_groups(source: ImageSource, names: Iterable[str], grouped_by: str) -> ImageSource:
    """Return `source` with each image that has no group yet in the group that `names` gives it.

    An empty name means no group. `grouped_by` says where the names came from.
    """
    to_hash = cache(lambda name: hash64(name.encode(errors="replace")) if name else bytes(8))
    groups = np.frombuffer(b"".join(map(to_hash, names)), "<i8")
    if source.groups is None:
        return replace(source, groups=groups, grouped_by=grouped_by) if groups.any() else source
    merged = np.where(source.groups == NO_GROUP, groups, source.groups)
    if np.array_equal(merged, source.groups):
        return source
    return replace(source, groups=merged, grouped_by=f"{source.grouped_by}, then {grouped_by}")


def _is_fully_grouped(source: ImageSource) -> bool:
    return source.groups is not None and bool(source.groups.all())


def _names(source: ImageSource) -> Iterable[str]:
    return map(source.name, range(len(source)))


def _by_column(source: ImageSource, columns: ExtraColumns, heading: str, kind: str) -> ImageSource:
    """Group by the values in one column. `kind` keeps patient 1 apart from lesion 1."""
    cells = columns.read(heading)
    missing = find_missing_values(set(cells))
    keys = {cell: appearance_key(cell) for cell in set(cells) - missing}
    group_of = {cell: f"{kind} {key}" for cell, key in keys.items() if key not in _UNKNOWN_GROUPS}
    names = (group_of.get(cells[source.row(i)], "") for i in range(len(source)))
    grouped = _with_groups(source, names, f"the column {heading}")
    is_first = source.groups is None and grouped.groups is not None
    return replace(grouped, group_column=heading) if is_first else grouped


def _by_usual_columns(source: ImageSource) -> ImageSource:
    """Group by the first column with a usual name. An empty cell falls back to the next column."""
    columns = source.columns
    for word, heading in usual_group_headings(columns.headings() if columns else []).items():
        if columns and not _is_fully_grouped(source):
            source = _by_column(source, columns, heading, word)
    return source


def _is_neutral(folder: str) -> bool:
    """Return whether a folder's name says how images are stored, and not what they show."""
    is_storage = is_wrapper(folder) or exact_split(folder) or is_part_folder(folder)
    return bool(is_storage) and not is_group_folder(folder)


def _folder_group(folders: list[str], class_key: str, class_keys: set[str], requested: bool) -> str:
    """Return the group of an image whose path has these `folders`, or "" if it has none.

    The keys are the `appearance_key` of the image's class, and of every class that has a folder.
    """
    named = [(folder, appearance_key(folder)) for folder in folders if folder]
    keys = [key for _, key in named]
    # A manifest may have corrected the label of an image that lies in another class's folder.
    class_folder = next(
        (key for key in (class_key, *keys) if key in class_keys and key in keys), None
    )
    if class_folder:
        # Archives often unpack as cat/cat/, whereas 1/1/ is the first clip of class 1.
        repeated = None if is_number(class_folder) else class_folder
        for folder, key in named[keys.index(class_folder) + 1 :]:
            if key != repeated and not _is_neutral(folder):
                return key
    others = [(folder, key) for folder, key in named if key != class_folder]
    if requested:
        return "/".join(key for folder, key in others if not _is_neutral(folder))
    return next((key for folder, key in others if is_group_folder(folder)), "")


def _by_folder(source: ImageSource, requested: bool) -> ImageSource:
    """Group by the folder between each image's class folder and the image.

    Failing that, a folder with a name such as patient_7 is the group. If --group-by folder was
    `requested`, any other folders of the path are.
    """
    is_shallow = source.names.block.count(b"/") <= len(source.names)
    if is_shallow and not (requested or is_group_folder(source.name(0).partition("/")[0])):
        return source
    parents = (name.rpartition("/")[0] for name in _names(source))
    places = list(zip(parents, source.labels.tolist(), strict=True))
    keys = [appearance_key(name.rpartition("/")[2]) for name in source.classes]
    counts = Counter(places)
    in_class_folder = sum(
        count
        for (parent, label), count in counts.items()
        if keys[label] in map(appearance_key, parent.split("/"))
    )
    # Where labels are numbers, a few folders may have a label's name by chance.
    class_keys = set(keys) if 2 * in_class_folder > len(source) else set()
    group_of = {
        (parent, label): _folder_group(parent.split("/"), keys[label], class_keys, requested)
        for parent, label in counts
    }
    return _with_groups(source, map(group_of.__getitem__, places), "their folders")


def _by_roboflow_name(source: ImageSource) -> ImageSource:
    """Group the augmented copies that Roboflow writes of a photo, as NAME_jpg.rf.HASH.jpg."""
    if b".rf." not in source.names.block:
        return source
    matches = zip(map(_ROBOFLOW_NAME.search, _names(source)), source.labels.tolist(), strict=True)
    # Different photos in different classes often had one name, such as 1.jpg.
    names = (f"{source.classes[label]}/{match[1]}" if match else "" for match, label in matches)
    return _with_groups(source, names, "the source photo in Roboflow's file names")


def _by_pattern(source: ImageSource, pattern: str) -> ImageSource:
    """Group by what a regular expression finds in each path: its captures, or else its match."""
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(
            f"--group-by {pattern} is neither a column nor a regular expression ({error}). Correct "
            r"it, as in --group-by 'patient\d+'."
        ) from None
    matches = map(expression.search, _names(source))
    names = ("/".join(filter(None, m.groups() or [m[0]])) if m else "" for m in matches)
    return _with_groups(source, names, f"the pattern {pattern}")


def _by_request(source: ImageSource, group_by: str) -> ImageSource:
    """Group as --group-by says: by folder, by a column or by a pattern."""
    if group_by.lower() == BY_FOLDER:
        return _by_folder(source, requested=True)
    is_plain_word = re.fullmatch(r"[\w -]+", group_by)
    for heading in source.columns.headings() if source.columns else ():
        is_other_spelling = is_plain_word and heading_key(heading) == heading_key(group_by)
        if source.columns and (heading == group_by or is_other_spelling):
            kind = next(iter(usual_group_headings([heading])), "")
            return _by_column(source, source.columns, heading, kind)
    return source if is_plain_word else _by_pattern(source, group_by)


def _no_groups_error(source: ImageSource, group_by: str) -> UsageError:
    """Return the UsageError that says --group-by found no group among the training images."""
    problem = "The data has no table with such a column"
    if source.columns:
        problem = (
            f"The columns of {source.columns.path} are {join_first(source.columns.headings(), 20)}"
        )
    elif source.groups_are_recorded:
        problem = "A pack has only the column that hvdarts pack --group-by recorded"
    return UsageError(
        f"--group-by {group_by} puts none of the training images in a group. {problem}, and the "
        f"images have paths like {source.name(0)}. Correct the flag, or leave it out."
    )


def _by_default(source: ImageSource, is_training: bool) -> ImageSource:
    """Group each image by a column with a usual name, or else by its folder or Roboflow name."""
    source = _by_usual_columns(source)
    if not _is_fully_grouped(source):
        by_folder = _by_folder(source, requested=False)
        # One folder name for all training images, as in cat/photos/ and dog/photos/, is no group.
        is_one_name = _is_fully_grouped(by_folder) and count_groups(by_folder) == 1
        source = source if is_training and is_one_name else by_folder
    return source if _is_fully_grouped(source) else _by_roboflow_name(source)


def assign_groups(
    source: ImageSource, group_by: str | None, is_training: bool, must_match: bool
) -> ImageSource:
    """Return `source` with the group of each image, as the value of --group-by says.

    If `must_match` is true, raises a UsageError if that value finds no group.
    """
    ungrouped = replace(source, groups=None, grouped_by="", group_column="")
    if group_by == NO_GROUPS or not len(source):
        grouped = ungrouped
    elif group_by is None:
        grouped = source if source.groups_are_recorded else _by_default(source, is_training)
    elif source.group_column and heading_key(source.group_column) == heading_key(group_by):
        grouped = source  # A pack has recorded this column.
    else:
        grouped = _by_request(ungrouped, group_by)
        if must_match and grouped.groups is None:
            raise _no_groups_error(source, group_by)
    return replace(grouped, columns=None)


def count_groups(source: ImageSource) -> int:
    """Return the number of groups in a split."""
    return 0 if source.groups is None else len(np.unique(source.groups[source.groups != NO_GROUP]))


def shares_group(source: ImageSource, *others: ImageSource | None) -> np.ndarray:
    """Return whether each image of `source` is in a group that also has an image in `others`."""
    other_groups = [other.groups for other in others if other and other.groups is not None]
    if source.groups is None or not other_groups:
        return np.zeros(len(source), bool)
    return np.isin(source.groups, np.concatenate(other_groups)) & (source.groups != NO_GROUP)
