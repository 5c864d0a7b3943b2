"""Reads the columns of a table that are neither the image nor its label, such as patient_id."""

import posixpath
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from hvdarts.loaders.files.listing import is_image
from hvdarts.loaders.files.source import ExtraColumns, NameList
from hvdarts.loaders.labels.spellings import normalise_name
from hvdarts.loaders.labels.tables import LabelEntry, read_column, read_headings


def columns_of_rows(path: Path, entries: Sequence[LabelEntry]) -> ExtraColumns:
    """Return the columns of the table at `path`, for the images that its rows `entries` list."""

    def read(heading: str) -> list[str]:
        value_on_line = {cell.line: cell.label for cell in read_column(path, heading)}
        return [value_on_line.get(entry.line, "") for entry in entries]

    return ExtraColumns(path, partial(read_headings, path), read)


def _without_suffix(name: str) -> str:
    name = normalise_name(posixpath.normpath(name))
    return name.rpartition(".")[0] if is_image(name) else name


def columns_by_name(path: Path, names: NameList, folder: Path) -> ExtraColumns:
    """Return the columns of the table at `path`, for the images `names` in the class folders.

    `folder` holds the class folders. A row may name its image by a path that starts at the table or
    at `folder`, or by the file name alone.
    """
    prefix = folder.relative_to(path.parent).as_posix()

    @cache
    def read(heading: str) -> list[str]:
        value_of = {_without_suffix(cell.name): cell.label for cell in read_column(path, heading)}
        values = []
        for name in (names[row] for row in range(len(names))):
            spellings = (f"{prefix}/{name}", name, posixpath.basename(name))
            found = (value_of.get(_without_suffix(spelling)) for spelling in spellings)
            values.append(next(filter(None, found), ""))
        return values

    return ExtraColumns(path, partial(read_headings, path), read)
