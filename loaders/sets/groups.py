"""Finds each image's group, such as its patient, its video clip or the photo that it was made from.

The images of a group are related, so a score is true only if no group is in two splits.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from hvdarts.loaders.files.content_hashes import hash64
from hvdarts.loaders.files.source import ExtraColumns, ImageSource, is_number
from hvdarts.loaders.labels.spellings import appearance_key, find_missing_values
from hvdarts.loaders.sets.layouts.base import GROUP_WORDS, exact_split, is_wrapper
from hvdarts.loaders.sets.layouts.nesting import is_part_folder
from hvdarts.models.provenance import NO_GROUPS
from hvdarts.utils.errors import UsageError, join_first

NO_GROUP = 0  # The group of an image that is related to no other.
BY_FOLDER = "folder"
_ID_SUFFIXES = ("", "id", "uid", "no", "nr", "number", "name")
_UNKNOWN_GROUPS = ("unknown", "none", "na", "-1")
_ROBOFLOW_NAME = re.compile(r"([^/]+_[a-z]{3,4})\.rf\.[0-9a-z]+\.\w+$", re.IGNORECASE)


def _heading_key(heading: str) -> str:
    """Return a heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading.casefold())


def column_description(heading: str) -> str:
    return f"the column {heading}"


def _with_groups(source: ImageSource, names: Iterable[str], grouped_by: str) -> ImageSource:
    """Return `source` with a group for each of `names`. An empty name means no group."""
    to_hash = cache(lambda name: hash64(name.encode(errors="replace")) if name else bytes(8))
    groups = np.frombuffer(b"".join(map(to_hash, names)), "<i8")
    return replace(source, groups=groups, grouped_by=grouped_by) if groups.any() else source


def _names(source: ImageSource) -> Iterable[str]:
    return map(source.name, range(len(source)))


def _column_values(source: ImageSource, columns: ExtraColumns, heading: str) -> list[str]:
    """Return each image's value in a column, spelled in one way, or "" where it is missing."""
    cells = columns.read(heading)
    missing = find_missing_values(set(cells))
    keys = {cell: "" if cell in missing else appearance_key(cell) for cell in set(cells)}
    keys = {cell: "" if key in _UNKNOWN_GROUPS else key for cell, key in keys.items()}
    return [keys[cells[source.row(i)]] for i in range(len(source))]


def _by_usual_columns(source: ImageSource) -> ImageSource:
    """Group by the first column with a usual name. An empty cell falls back to the next column."""
    if source.columns is None:
        return source
    headings = {_heading_key(heading): heading for heading in source.columns.headings()}
    names, used = [""] * len(source), []
    for word in GROUP_WORDS:
        heading = next((headings[word + end] for end in _ID_SUFFIXES if word + end in headings), "")
        if heading and not all(names):
            values = _column_values(source, source.columns, heading)
            pairs = zip(names, values, strict=True)
            names = [name or (value and f"{word} {value}") for name, value in pairs]
            used += [heading] if any(values) else []
    return _with_groups(source, names, column_description(", then ".join(used)))


def _is_neutral(folder: str) -> bool:
    """Return whether a folder's name says how images are stored, and not what they show."""
    return bool(is_wrapper(folder) or exact_split(folder) or is_part_folder(folder))


def _folders_below_class(folder: str, class_name: str) -> list[str] | None:
    """Return the folders in the path `folder` that follow the class's, or None if it has none."""
    parts, class_key = folder.split("/"), appearance_key(class_name.rpartition("/")[2])
    keys = list(map(appearance_key, parts))
    if class_key not in keys:
        return None
    start = keys.index(class_key) + 1
    # Archives often unpack as cat/cat/, whereas 1/1/ is the first clip of class 1.
    repeated = None if is_number(class_key) else class_key
    below = zip(parts[start:], keys[start:], strict=True)
    return [key for part, key in below if key != repeated and not _is_neutral(part)]


def _by_folder(source: ImageSource, requested: bool) -> ImageSource:
    """Group by the folder between each image's class folder and the image.

    If --group-by folder was `requested`, an image with no such folder is grouped by the other
    folders of its path, as in patient7/cat/1.jpg.
    """
    if not requested and source.names.block.count(b"/") <= len(source.names):
        return source

    @cache
    def group_of(folder: str, label: int) -> str | None:
        class_name = source.classes[label]
        below = _folders_below_class(folder, class_name)
        if below:
            return below[0]
        if not requested:
            return None if below is None else ""
        parts = [part for part in folder.split("/") if not _is_neutral(part)]
        if below is not None and parts and appearance_key(parts[-1]) == appearance_key(class_name):
            parts.pop()
        return "/".join(parts)

    names = []
    for name, label in zip(_names(source), source.labels.tolist(), strict=True):
        group = group_of(name.rpartition("/")[0], label)
        if group is None:  # These are not class folders.
            return source
        names.append(group)
    return _with_groups(source, names, "their folders")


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
        is_other_spelling = is_plain_word and _heading_key(heading) == _heading_key(group_by)
        if source.columns and (heading == group_by or is_other_spelling):
            values = _column_values(source, source.columns, heading)
            return _with_groups(source, values, column_description(heading))
    return source if is_plain_word else _by_pattern(source, group_by)


def _no_groups_error(source: ImageSource, group_by: str) -> UsageError:
    """Return the UsageError that says --group-by found no group among the training images."""
    problem = f"It is no column, and it matches no path as a pattern (one is {source.name(0)})"
    if group_by.lower() == BY_FOLDER:
        problem = f"They lie directly in their class folders, as {source.name(0)} does"
    elif source.columns:
        headings = join_first(source.columns.headings(), 20)
        problem = (
            f"It is no filled column of {source.columns.path} ({headings}), and it matches no path "
            "as a pattern"
        )
    elif source.groups_are_recorded:
        problem = "A pack has only the groups that hvdarts pack --group-by recorded"
    return UsageError(
        f"--group-by {group_by} puts none of the training images in a group. {problem}. Correct "
        "the flag, or leave it out."
    )


def _by_default(source: ImageSource, is_training: bool) -> ImageSource:
    """Group by a column with a usual name, or else by folder, or else by Roboflow's file names."""
    grouped = _by_usual_columns(source)
    if grouped.groups is not None:
        return grouped
    grouped = _by_folder(source, requested=False)
    # One folder name for all training images, as in cat/photos/ and dog/photos/, is no grouping.
    if grouped.groups is not None and not (is_training and len(np.unique(grouped.groups)) == 1):
        return grouped
    return _by_roboflow_name(source)


def assign_groups(source: ImageSource, group_by: str | None, is_training: bool) -> ImageSource:
    """Return `source` with the group of each image, as the value of --group-by says.

    Raises a UsageError if that value finds no group in a training split.
    """
    ungrouped = replace(source, groups=None, grouped_by="")
    if group_by == NO_GROUPS or not len(source):
        grouped = ungrouped
    elif group_by is None:
        grouped = source if source.groups_are_recorded else _by_default(source, is_training)
    elif _heading_key(source.grouped_by) == _heading_key(column_description(group_by)):
        grouped = source  # A pack has recorded this column.
    else:
        grouped = _by_request(ungrouped, group_by)
        if is_training and grouped.groups is None:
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
