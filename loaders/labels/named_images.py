"""Images that a table or list names: finding their files, and labelling them."""

import os
import posixpath
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.listing import list_folder, split_block
from hvdarts.loaders.files.source import FileStore, Names, Source, is_number, labelled
from hvdarts.loaders.labels.spellings import merge_alike, name_key
from hvdarts.loaders.labels.tables import (
    Entry,
    bad_line,
    is_predictions,
    predictions_note,
    predictions_refused,
    read_table,
    require_classes,
    sign_of_predictions,
)
from hvdarts.utils.errors import UsageError

# Hugging Face's and Roboflow's, which lie among the images that they label.
FOLDER_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "labels.csv")


def finder(
    path: Path, index: Index, root: Path, more: Sequence[str] = ()
) -> Callable[[Entry], str]:
    """An entry's image, relative to `root`: as written, or in a usual folder or one of `more`."""

    @cache
    def images_in(folder: str) -> dict[str, str | None]:
        if not os.path.isdir(root / folder):
            return {}
        names = split_block(index.lookup(root / folder, list_folder)[0])
        stems: dict[str, str | None] = {}
        for name in names:  # An id with no extension will do, if only one image has it.
            stem = name_key(name.rpartition(".")[0])
            stems[stem] = None if stem in stems else name
        return stems | {name_key(name): name for name in names} | {name: name for name in names}

    own = path.stem
    usual = ("images", f"{own}_images", f"{own}/{own}", "Images", *more)

    def find(entry: Entry) -> str:
        for base in dict.fromkeys(("", own, entry.split, *usual)):
            folder, name = posixpath.split(posixpath.normpath(posixpath.join(base, entry.name)))
            if found := images_in(folder).get(name) or images_in(folder).get(name_key(name)):
                return posixpath.join(folder, found)
        if os.path.isfile(root / entry.name):
            return entry.name
        raise bad_line(
            path, entry.line, f"{entry.name!r} matches no single image. Paths start at {root}."
        )

    return find


def locate(
    path: Path, entries: list[Entry], index: Index, root: Path, more: Sequence[str] = ()
) -> Names:
    find = finder(path, index, root, more)
    lines: dict[str, int] = {}
    for entry in entries:
        if (first := lines.setdefault(find(entry), entry.line)) != entry.line:
            raise bad_line(path, entry.line, f"{entry.name} is on line {first} too. Keep one.")
    return Names.of(lines)


def entries_of(path: Path) -> list[Entry]:
    if not (entries := read_table(path)):
        raise UsageError(f"{path} is no table of images. Give it rows under the header path,label.")
    return entries


def table_source(
    path: Path, entries: list[Entry], index: Index, more: Sequence[str] = (), scored: bool = True
) -> Source:
    """A network's predictions will do as labels, where the images are not `scored`."""
    if not index.lenient:
        require_classes(path, entries)
        if scored and sign_of_predictions(path):
            raise predictions_refused(path)
    labels = [  # Spreadsheets write 3 as 3.0.
        e.label[:-2] if e.label.endswith(".0") and is_number(e.label[:-2]) else e.label
        for e in entries
    ]
    composed: dict[str, str] = {}  # An accent may be typed in two ways that look the same.
    labels = [composed.setdefault(name_key(label), label) for label in labels]
    names = locate(path, entries, index, path.parent, (*more, *where_predicted(path)))
    source = merge_alike(labelled(names, labels, FileStore(path.parent)), index.lenient)
    return source.noting(*predictions_note(path))


def where_predicted(path: Path) -> list[str]:
    """The paths of predictions start at the folder that they were made in."""
    here = os.path.relpath(".", os.path.realpath(path.parent))
    return [here] if sign_of_predictions(path) else []


def table_in(folder: Path, names: Sequence[str] = FOLDER_TABLES) -> Path | None:
    paths = (folder / name for name in names)
    return next((path for path in paths if path.is_file() and not is_predictions(path)), None)
