"""Images listed with their labels in a table."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from loaders.layouts.base import Found, Place, exact_split, from_splits, is_wrapper, split_of
from loaders.layouts.folders import is_flat, unwrapped
from loaders.listed import FOLDER_TABLES, entries_of, table_in, table_source
from loaders.listing import has_images, subfolders
from loaders.source import Source
from loaders.tables import Entry, bad_line, has_label_column

USUAL_NAMES = ("train.csv", "labels.csv", "manifest.csv")
_OTHER_NAMES = (*USUAL_NAMES, *FOLDER_TABLES, "train_labels.csv", "trainLabels.csv")
_VALIDATION_NAMES = ("val.csv", "valid.csv", "validation.csv")


def _by_split(path: Path, entries: list[Entry], by_folder: bool) -> dict[str, list[Entry]]:
    """By the column of splits; without one, by the folder that each path starts with."""
    splits: dict[str, list[Entry]] = {}
    if not any(entry.split for entry in entries):
        for entry in entries if by_folder else ():
            folder = entry.name.removeprefix("./").rpartition("/")[0].partition("/")[0]
            splits.setdefault(exact_split(folder) or "", []).append(entry)
        usable = len(splits) > 1 and "train" in splits and "" not in splits
        return splits if usable else {"train": entries}
    for entry in entries:
        if (split := exact_split(entry.split)) is None:
            raise bad_line(
                path, entry.line, f"the split {entry.split!r} is not train, val or test."
            )
        splits.setdefault(split, []).append(entry)
    return splits


def _whole(path: Path, place: Place) -> Source:
    return table_source(path, entries_of(path), place.index)


def read_manifest(path: Path, place: Place) -> Found | None:
    beside = path != place.path
    val = table_in(place.path, _VALIDATION_NAMES) if beside else None
    splits = _by_split(path, entries_of(path), by_folder=not (place.literal or val))
    readers = {
        split: partial(table_source, path, entries, place.index, (split, f"{split}/{split}"))
        for split, entries in splits.items()
    }
    if val:
        readers["val"] = partial(_whole, val, place)
    found = from_splits(f"the manifest {path.name}", readers)
    test = table_in(place.path, ("test.csv",)) if beside else None
    if found and test and "test" not in splits and has_label_column(test):
        return replace(found, test=partial(_whole, test, place))
    return found


def find_manifest(place: Place) -> Found | None:
    # Predictions may be trained on, if the score comes from other labels.
    scored = table_in(place.path, _VALIDATION_NAMES)
    path = place.child(*USUAL_NAMES) if scored else table_in(place.path, USUAL_NAMES)
    return read_manifest(path, place) if path and has_label_column(path) else None


def find_table_of_flat_folders(place: Place) -> Found | None:
    """Less usual tables, which count only where there are no class folders."""
    path = None if place.literal else table_in(place.path, _OTHER_NAMES)
    if path is None:
        return None
    for folder in (place.path / name for name in subfolders(place.path, place.index)):
        neutral = split_of(folder.name) or is_wrapper(folder.name)
        flat = neutral and is_flat(unwrapped(folder, place), place)
        if not (flat or place.class_folders == "none") and has_images(folder, place.index):
            return None
    return read_manifest(path, place)
