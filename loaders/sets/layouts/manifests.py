"""Reads data sets defined by a manifest: a CSV or JSON-lines table of image paths and labels."""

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
    """Group a manifest's rows by split, using the table's split column.

    Without that column, and if `by_folder` is true, a leading train/, val/ or test/ in each path
    decides. Otherwise all rows are for training.
    """
    splits: dict[str, list[Entry]] = {}
    if not any(entry.split for entry in entries):
        for entry in entries if by_folder else ():
            folder = entry.name.removeprefix("./").rpartition("/")[0].partition("/")[0]
            splits.setdefault(exact_split(folder) or "", []).append(entry)
        usable = len(splits) > 1 and "train" in splits and "" not in splits
        return splits if usable else {"train": entries}
    for entry in entries:
        split = exact_split(entry.split)
        if split is None:
            raise bad_line(
                path, entry.line, f"the split {entry.split!r} is not train, val or test."
            )
        splits.setdefault(split, []).append(entry)
    return splits


def _rows(path: Path, entries: list[Entry], location: Place, split: str) -> Listed:
    """Describe the split that consists of some of a manifest's rows."""
    extra_folders = (split, f"{split}/{split}")
    read = partial(
        table_source, path, entries, location.index, extra_folders, scored=split != "train"
    )
    return Listed(
        path, lambda: entries, path.parent, read, (*extra_folders, *where_predicted(path))
    )


def _whole(path: Path, location: Place) -> Listed:
    """Describe the split that consists of all the rows of a table, which is read on demand."""
    entries = cache(partial(entries_of, path))
    return Listed(path, entries, path.parent, lambda: table_source(path, entries(), location.index))


def _no_true_labels(path: Path) -> Source:
    """Raise the UsageError for validating on a table of predictions. Stands in for a split's
    reader.
    """
    raise predictions_refused(path)


def read_manifest(path: Path, location: Place) -> Found | None:
    """Return the splits that the manifest at `path` defines.

    If the manifest was found in the --data folder, a val.csv or test.csv beside it adds that split.
    """
    in_data_folder, lenient = path != location.path, location.index.lenient
    val = table_in(location.path, _VALIDATION_NAMES) if in_data_folder else None
    rows = _by_split(path, entries_of(path), by_folder=not (location.literal or val))
    if not lenient and len({entry.label for entry in rows.get("test", ())}) > 1:
        require_classes(path, rows["test"])  # Now, and not after the last epoch.
    splits = {split: _rows(path, entries, location, split) for split, entries in rows.items()}
    if val:
        splits["val"] = _whole(val, location)
    test = table_in(location.path, ("test.csv",)) if in_data_folder and "test" not in rows else None
    if test and has_label_column(test):
        splits["test"] = _whole(test, location)
    readers = kept_apart(splits, location.index)
    # A separate test.csv is never used for validation.
    test_reader = readers.pop("test", None) if test else None
    if list(readers) == ["train"] and not lenient and sign_of_predictions(path):
        readers["val"] = partial(_no_true_labels, path)  # Unless --val-dir takes its place.
    detected = from_splits(f"the manifest {path.name}", readers)
    return replace(detected, test=test_reader) if detected and test_reader else detected


def find_manifest(location: Place) -> Found | None:
    """Detect a manifest with a common name, such as train.csv or labels.csv, in the data folder."""
    # Predictions may be trained on, if the score comes from other labels.
    val_table = table_in(location.path, _VALIDATION_NAMES)
    path = location.child(*USUAL_NAMES) if val_table else table_in(location.path, USUAL_NAMES)
    return read_manifest(path, location) if path and has_label_column(path) else None


def find_table_of_flat_folders(location: Place) -> Found | None:
    """Detect a label table with a less common name, provided that the data has no class folders."""
    path = None if location.literal else table_in(location.path, _OTHER_NAMES)
    if path is None:
        return None
    for folder in (location.path / name for name in subfolders(location.path, location.index)):
        neutral = split_of(folder.name) or is_wrapper(folder.name)
        flat = neutral and is_flat(unwrapped(folder, location), location)
        if not (flat or location.class_folders == "none") and has_images(folder, location.index):
            return None
    return read_manifest(path, location)
