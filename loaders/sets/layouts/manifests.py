"""Reads data sets defined by a manifest: a CSV or JSON-lines table of image paths and labels."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hvdarts.loaders.files.listing import has_images, subfolders
from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.labels.listed_images import (
    FOLDER_TABLES,
    find_table,
    prediction_folders,
    read_required_table,
    source_from_table,
)
from hvdarts.loaders.labels.overlap import ListedSplit, with_overlap_check
from hvdarts.loaders.labels.tables import (
    LabelEntry,
    has_label_column,
    line_error,
    prediction_heading,
    predictions_error,
    require_valid_labels,
)
from hvdarts.loaders.sets.layouts.base import (
    DataLocation,
    DetectedLayout,
    exact_split,
    is_wrapper,
    layout_from_readers,
    split_in_name,
)
from hvdarts.loaders.sets.layouts.folders import is_flat, skip_wrappers

MANIFEST_NAMES = ("train.csv", "labels.csv", "manifest.csv")
_OTHER_NAMES = (*MANIFEST_NAMES, *FOLDER_TABLES, "train_labels.csv", "trainLabels.csv")
_VALIDATION_NAMES = ("val.csv", "valid.csv", "validation.csv")


def _group_by_split(
    path: Path, entries: list[LabelEntry], by_folder: bool
) -> dict[str, list[LabelEntry]]:
    """Group the rows of a label table into "train", "val" and "test", by the table's split column.

    If the table has no such column and `by_folder` is true, rows are grouped by the first folder of
    their image path, such as val/. If neither method applies, all rows go to "train".
    """
    splits: dict[str, list[LabelEntry]] = {}
    if not any(entry.split for entry in entries):
        for entry in entries if by_folder else ():
            folder = entry.name.removeprefix("./").rpartition("/")[0].partition("/")[0]
            splits.setdefault(exact_split(folder) or "", []).append(entry)
        usable = len(splits) > 1 and "train" in splits and "" not in splits
        return splits if usable else {"train": entries}
    for entry in entries:
        split = exact_split(entry.split)
        if split is None:
            raise line_error(
                path, entry.line, f"the split {entry.split!r} is not train, val or test."
            )
        splits.setdefault(split, []).append(entry)
    return splits


def _split_from_rows(
    path: Path, entries: list[LabelEntry], location: DataLocation, split: str
) -> ListedSplit:
    """Return an object that lazily builds one split from `entries`, rows of a label table."""
    extra_folders = (split, f"{split}/{split}")
    read = partial(
        source_from_table, path, entries, location.index, extra_folders, scored=split != "train"
    )
    return ListedSplit(
        path, lambda: entries, path.parent, read, (*extra_folders, *prediction_folders(path))
    )


def _split_from_table(path: Path, location: DataLocation) -> ListedSplit:
    """Return an object that reads the whole label table at `path` as one split, on demand."""
    entries = cache(partial(read_required_table, path))
    return ListedSplit(
        path, entries, path.parent, lambda: source_from_table(path, entries(), location.index)
    )


def _refuse_predictions(path: Path) -> ImageSource:
    """Raise a UsageError, because the table at `path` holds predictions and not true labels."""
    raise predictions_error(path)


def read_manifest(path: Path, location: DataLocation) -> DetectedLayout | None:
    """Read the table of image paths and labels at `path`, and return a reader for each split.

    If the user gave the table's folder as --data, that folder is also searched for a val.csv and a
    test.csv, to use as the validation and test splits.
    """
    in_data_folder, lenient = path != location.path, location.index.lenient
    val = find_table(location.path, _VALIDATION_NAMES) if in_data_folder else None
    rows = _group_by_split(
        path, read_required_table(path), by_folder=not (location.is_literal or val)
    )
    if not lenient and len({entry.label for entry in rows.get("test", ())}) > 1:
        require_valid_labels(path, rows["test"])  # Now, and not after the last epoch.
    splits = {
        split: _split_from_rows(path, entries, location, split) for split, entries in rows.items()
    }
    if val:
        splits["val"] = _split_from_table(val, location)
    test = (
        find_table(location.path, ("test.csv",)) if in_data_folder and "test" not in rows else None
    )
    if test and has_label_column(test):
        splits["test"] = _split_from_table(test, location)
    readers = with_overlap_check(splits, location.index)
    # A separate test.csv is never used for validation.
    test_reader = readers.pop("test", None) if test else None
    if list(readers) == ["train"] and not lenient and prediction_heading(path):
        # The error comes only if this split is read, so --val-dir can still take its place.
        readers["val"] = partial(_refuse_predictions, path)
    detected = layout_from_readers(f"the manifest {path.name}", readers)
    return replace(detected, test=test_reader) if detected and test_reader else detected


def find_manifest(location: DataLocation) -> DetectedLayout | None:
    """Detect a label table with a common name, such as train.csv or labels.csv, in --data."""
    # Predictions may be trained on, if the score comes from other labels.
    val_table = find_table(location.path, _VALIDATION_NAMES)
    path = (
        location.first_existing(*MANIFEST_NAMES)
        if val_table
        else find_table(location.path, MANIFEST_NAMES)
    )
    return read_manifest(path, location) if path and has_label_column(path) else None


def find_table_of_flat_folders(location: DataLocation) -> DetectedLayout | None:
    """Detect a label table such as metadata.csv, provided that the data has no class folders."""
    path = None if location.is_literal else find_table(location.path, _OTHER_NAMES)
    if path is None:
        return None
    for folder in (location.path / name for name in subfolders(location.path, location.index)):
        neutral = split_in_name(folder.name) or is_wrapper(folder.name)
        flat = neutral and is_flat(skip_wrappers(folder, location), location)
        if not (flat or location.class_folders == "none") and has_images(folder, location.index):
            return None
    return read_manifest(path, location)
