"""Reads the columns of a table that are neither the image nor its label, such as patient_id."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.listing import without_image_suffix
from hvdarts.loaders.files.source import ExtraColumns, NameList
from hvdarts.loaders.labels.spellings import normalise_name
from hvdarts.loaders.labels.tables import LabelEntry, read_column, read_headings
from hvdarts.utils.errors import UsageError

# What images are often grouped by, with the larger kinds of group first.
GROUP_WORDS = ("patient", "subject", "participant", "case", "lesion", "video", "clip", "group")
_ID_SUFFIXES = ("id", "uid", "no", "nr", "number", "name", "")


def heading_key(heading: str) -> str:
    """Return a heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading.casefold())


def usual_group_headings(headings: Sequence[str]) -> dict[str, str]:
    """Return the headings that usually name a group, by their word, as in {"case": "Case ID"}."""
    by_key = {heading_key(heading): heading for heading in headings}
    found: dict[str, str] = {}
    for word in GROUP_WORDS:
        for suffix in _ID_SUFFIXES:
            if word + suffix in by_key:
                found.setdefault(word, by_key[word + suffix])
    return found


def columns_of_rows(path: Path, entries: Sequence[LabelEntry]) -> ExtraColumns:
    """Return the columns of the table at `path`, for the images that its rows `entries` list."""

    def read(heading: str) -> list[str]:
        value_on_line = {cell.line: cell.label for cell in read_column(path, heading)}
        return [value_on_line.get(entry.line, "") for entry in entries]

    return ExtraColumns(path, partial(read_headings, path), read)


def _without_suffix(name: str) -> str:
    return without_image_suffix(normalise_name(posixpath.normpath(name)))


def columns_by_name(path: Path, names: NameList, root: Path, must_match: bool) -> ExtraColumns:
    """Return the columns of the table at `path`, for the image files `names` below `root`.

    A row may name its image by its path, or by a file name that no other row has. If `must_match`
    is true, reading a column raises a UsageError unless some row names one of the images.
    """
    prefix = os.path.relpath(root, path.parent)

    def read(heading: str) -> list[str]:
        value_of = {_without_suffix(cell.name): cell.label for cell in read_column(path, heading)}
        by_base_name: dict[str, str | None] = {}
        for name, value in value_of.items():
            base_name = posixpath.basename(name)
            by_base_name[base_name] = value if by_base_name.get(base_name, value) == value else None

        def value_for(name: str) -> str | None:
            by_path = value_of.get(_without_suffix(f"{prefix}/{name}"))
            name = _without_suffix(name)
            return by_path or value_of.get(name) or by_base_name.get(posixpath.basename(name))

        values = [value_for(names[row]) or "" for row in range(len(names))]
        if must_match and any(value_of.values()) and not any(values):
            raise UsageError(
                f"{path} has the column {heading}, but its rows name none of the images, such as "
                f"{names[0]}. Give it a column path with their paths, or pass --group-by none."
            )
        return values

    return ExtraColumns(path, partial(read_headings, path), read)
