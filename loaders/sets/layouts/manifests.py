"""Images listed with their labels in a table."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hvdarts.loaders.files.listing import has_images, subfolders
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.labels.named_images import (
    FOLDER_TABLES,
    entries_of,
    table_in,
    table_source,
    where_predicted,
)
from hvdarts.loaders.labels.overlap import Listed, kept_apart
from hvdarts.loaders.labels.tables import (
    Entry,
    bad_line,
    has_label_column,
    predictions_refused,
    require_classes,
    sign_of_predictions,
)
from hvdarts.loaders.sets.layouts.base import (
    Found,
    Place,
    exact_split,
    from_splits,
    is_wrapper,
    split_of,
)
from hvdarts.loaders.sets.layouts.folders import is_flat, unwrapped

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


def _rows(path: Path, entries: list[Entry], place: Place, split: str) -> Listed:
    more = (split, f"{split}/{split}")
    read = partial(table_source, path, entries, place.index, more, scored=split != "train")
    return Listed(path, lambda: entries, path.parent, read, (*more, *where_predicted(path)))


def _whole(path: Path, place: Place) -> Listed:
    entries = cache(partial(entries_of, path))
    return Listed(path, entries, path.parent, lambda: table_source(path, entries(), place.index))


def _no_true_labels(path: Path) -> Source:
    raise predictions_refused(path)


def read_manifest(path: Path, place: Place) -> Found | None:
    beside, lenient = path != place.path, place.index.lenient
    val = table_in(place.path, _VALIDATION_NAMES) if beside else None
    rows = _by_split(path, entries_of(path), by_folder=not (place.literal or val))
    if not lenient and len({entry.label for entry in rows.get("test", ())}) > 1:
        require_classes(path, rows["test"])  # Now, and not after the last epoch.
    splits = {split: _rows(path, entries, place, split) for split, entries in rows.items()}
    if val:
        splits["val"] = _whole(val, place)
    test = table_in(place.path, ("test.csv",)) if beside and "test" not in rows else None
    if test and has_label_column(test):
        splits["test"] = _whole(test, place)
    readers = kept_apart(splits, place.index)
    apart = readers.pop("test", None) if test else None  # It never stands in for validation.
    if list(readers) == ["train"] and not lenient and sign_of_predictions(path):
        readers["val"] = partial(_no_true_labels, path)  # Unless --val-dir takes its place.
    found = from_splits(f"the manifest {path.name}", readers)
    return replace(found, test=apart) if found and apart else found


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
