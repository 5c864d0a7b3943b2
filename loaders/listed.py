"""Images that a table or list names: finding their files, and labelling them."""

import os
import posixpath
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from loaders.index import Index
from loaders.listing import list_folder, split_block
from loaders.source import FileStore, Names, Source, is_number, labelled
from loaders.tables import Entry, bad_line, is_predictions, name_key, read_table, table_notes
from utils.errors import UsageError

# Hugging Face's and Roboflow's, which lie among the images that they label.
FOLDER_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "labels.csv")


def locate(
    path: Path, entries: list[Entry], index: Index, root: Path, more: Sequence[str] = ()
) -> Names:
    """Each entry's image, relative to `root`: as written, or in a usual folder or one of `more`."""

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
    path: Path, entries: list[Entry], index: Index, more: Sequence[str] = ()
) -> Source:
    spellings: dict[str, str] = {}
    for entry in entries:  # Spreadsheets capitalise a word, or write 3 as 3.0, in some rows only.
        key = entry.label.lower().removesuffix(".0").lstrip("0")
        if len(entry.label) > 1 and spellings.setdefault(key, entry.label) != entry.label:
            problem = (
                f"the label {entry.label!r} is also spelled {spellings[key]!r}. Use one spelling."
            )
            raise bad_line(path, entry.line, problem)
    labels = [
        e.label[:-2] if e.label.endswith(".0") and is_number(e.label[:-2]) else e.label
        for e in entries
    ]
    composed: dict[str, str] = {}  # An accent may be typed in two ways that look the same.
    labels = [composed.setdefault(name_key(label), label) for label in labels]
    if notes := table_notes(path):  # infer.py's paths start at the folder that it ran in.
        more = (*more, os.path.relpath(".", os.path.realpath(path.parent)))
    names = locate(path, entries, index, path.parent, more)
    return labelled(names, labels, FileStore(path.parent)).noting(*notes)


def table_in(folder: Path, names: Sequence[str] = FOLDER_TABLES) -> Path | None:
    paths = (folder / name for name in names)
    return next((path for path in paths if path.is_file() and not is_predictions(path)), None)
