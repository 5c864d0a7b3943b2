"""Builds a labelled data split from a file of image names and labels, by locating each image."""

import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.listing import decode_names, list_folder
from hvdarts.loaders.files.source import (
    FileStore,
    ImageSource,
    NameList,
    is_number,
    source_from_labels,
)
from hvdarts.loaders.labels.extra_columns import columns_of_rows
from hvdarts.loaders.labels.spellings import merge_look_alikes, normalise_name
from hvdarts.loaders.labels.tables import (
    LabelEntry,
    is_predictions,
    line_error,
    prediction_heading,
    predictions_error,
    predictions_note,
    read_table,
    require_valid_labels,
)
from hvdarts.utils.errors import UsageError

# The label tables that Hugging Face and Roboflow put in the same folder as the images.
FOLDER_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "labels.csv")


def make_image_finder(
    path: Path, index: ListingIndex, root: Path, extra_folders: Sequence[str] = ()
) -> Callable[[LabelEntry], str]:
    """Return a function that maps a row of the label table at `path` to the row's image file.

    The function returns the image's path relative to `root`. It looks in `root`, then in common
    subfolders such as images/, then in `extra_folders`. It raises a UsageError if the row's file
    name matches no image, or is ambiguous.
    """

    @cache
    def files_by_name(folder: str) -> dict[str, str | None]:
        if not os.path.isdir(root / folder):
            return {}
        names = decode_names(index.lookup(root / folder, list_folder)[0])
        stems: dict[str, str | None] = {}
        for name in names:  # An id with no extension will do, if only one image has it.
            stem = normalise_name(name.rpartition(".")[0])
            stems[stem] = None if stem in stems else name
        return (
            stems | {normalise_name(name): name for name in names} | {name: name for name in names}
        )

    table_name = path.stem
    usual_folders = (
        "images",
        f"{table_name}_images",
        f"{table_name}/{table_name}",
        "Images",
        *extra_folders,
    )

    def find(entry: LabelEntry) -> str:
        for base in dict.fromkeys(("", table_name, entry.split, *usual_folders)):
            folder, name = posixpath.split(posixpath.normpath(posixpath.join(base, entry.name)))
            file_name = files_by_name(folder).get(name) or files_by_name(folder).get(
                normalise_name(name)
            )
            if file_name:
                return posixpath.join(folder, file_name)
        if os.path.isfile(root / entry.name):
            return entry.name
        raise line_error(
            path, entry.line, f"{entry.name!r} matches no single image. Paths start at {root}."
        )

    return find


def locate_images(
    path: Path,
    entries: list[LabelEntry],
    index: ListingIndex,
    root: Path,
    extra_folders: Sequence[str] = (),
) -> NameList:
    """Return the image path for each row of a label table, relative to `root`.

    Raises a UsageError if an image is missing or listed twice.
    """
    find = make_image_finder(path, index, root, extra_folders)
    lines: dict[str, int] = {}
    for entry in entries:
        first = lines.setdefault(find(entry), entry.line)
        if first != entry.line:
            raise line_error(path, entry.line, f"{entry.name} is on line {first} too. Keep one.")
    return NameList.from_strings(lines)


def read_required_table(path: Path) -> list[LabelEntry]:
    """Return the rows of a label table. Raise a UsageError if it is empty or is not a table."""
    entries = read_table(path)
    if not entries:
        raise UsageError(
            f"{path} is not a table of images. Give it rows under the header path,label."
        )
    return entries


def source_from_table(
    path: Path,
    entries: list[LabelEntry],
    index: ListingIndex,
    extra_folders: Sequence[str] = (),
    scored: bool = True,
) -> ImageSource:
    """Build a labelled data split from `entries`, the rows of the label table at `path`.

    Set `scored` if accuracy will be measured on the split. A UsageError is then raised if the table
    holds a network's predictions instead of true labels.
    """
    if not index.lenient:
        require_valid_labels(path, entries)
        if scored and prediction_heading(path):
            raise predictions_error(path)
    labels = [  # Spreadsheets write 3 as 3.0.
        e.label[:-2] if e.label.endswith(".0") and is_number(e.label[:-2]) else e.label
        for e in entries
    ]
    composed: dict[str, str] = {}  # An accent may be typed in two ways that look the same.
    labels = [composed.setdefault(normalise_name(label), label) for label in labels]
    names = locate_images(
        path, entries, index, path.parent, (*extra_folders, *prediction_folders(path))
    )
    source = merge_look_alikes(
        source_from_labels(names, labels, FileStore(path.parent)), index.lenient
    )
    source = replace(source, columns=columns_of_rows(path, entries))
    return source.with_notes(*predictions_note(path))


def prediction_folders(path: Path) -> list[str]:
    """Return extra folders to search for the images named in the label table at `path`.

    If the table holds predictions, the result is the working directory, because infer.py writes
    image paths relative to the directory it runs in. For any other table the result is empty.
    """
    here = os.path.relpath(".", os.path.realpath(path.parent))
    return [here] if prediction_heading(path) else []


def find_table(folder: Path, names: Sequence[str] = FOLDER_TABLES) -> Path | None:
    """Return the path of the first label table in `folder` whose file name is in `names`, or None.

    Tables of predictions written by infer.py are skipped, since they do not hold true labels.
    """
    paths = (folder / name for name in names)
    return next((path for path in paths if path.is_file() and not is_predictions(path)), None)
