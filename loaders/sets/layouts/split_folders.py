"""Reads data sets that have a folder for each split, such as train/ and val/."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.listing import subfolders
from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.labels.flat_folder import find_label_file
from hvdarts.loaders.sets.layouts.base import (
    SPLIT_WORDS,
    DataLocation,
    DetectedLayout,
    is_wrapper,
    name_words,
    split_in_name,
)
from hvdarts.loaders.sets.layouts.folders import (
    has_labels,
    is_flat,
    read_folders,
    read_labelled_folder,
    read_validation_folder,
    skip_wrappers,
    validation_label_file,
)
from hvdarts.utils.errors import UsageError, join_first

SplitFolders = dict[str, list[Path]]  # The folders of each split.


def _standard_split_folders(location: DataLocation) -> SplitFolders:
    """Return each split's folder, looking only for standard names such as train/ or Valid/."""
    folders: SplitFolders = {}
    for split, words in SPLIT_WORDS.items():
        paths = (location.path / spelled for word in words for spelled in (word, word.title()))
        folders[split] = list(filter(Path.is_dir, paths))[:1]
    return folders


def _other_words(folder: Path) -> list[str]:
    """Return the words in a folder's name, except numbers and split names such as "train".

    For example, seg_train2 gives ["seg"].
    """
    return [word for word in name_words(folder.name) if not (split_in_name(word) or word.isdigit())]


def _class_folder_names(folder: Path, location: DataLocation) -> list[str]:
    return subfolders(skip_wrappers(folder, location), location.index)


def _nonstandard_split_folders(location: DataLocation) -> SplitFolders | None:
    """Find split folders with names such as seg_train/, and return each split's folders, or None.

    A name that contains "train" is not enough, since freight_train/ could be a class. There must
    also be a validation or test folder that is named alike (seg_test/), or that shares a class with
    the training folder.
    """
    names = subfolders(location.path, location.index)
    folders = {s: [location.path / n for n in names if split_in_name(n) == s] for s in SPLIT_WORDS}
    folders["train"] = [folder for folder in folders["train"] if has_labels(folder, location)]
    if not folders["train"]:
        return None
    first, mostly_splits = folders["train"][0], 2 * sum(map(len, folders.values())) >= len(names)
    classes = set(_class_folder_names(first, location))
    for split in ("val", "test"):
        paired = [f for f in folders[split] if _other_words(f) in ([], _other_words(first))]
        sharing_classes = (
            f
            for f in folders[split]
            if mostly_splits and classes & set(_class_folder_names(f, location))
        )
        folders[split] = paired or list(sharing_classes)
    return folders if folders["val"] or folders["test"] else None


def _is_train_a_class(location: DataLocation, train: Path) -> bool:
    """Return whether the folder train/ is a class, like bus/, and not the training split."""
    others = [name for name in subfolders(location.path, location.index) if name != train.name]
    others_are_classes = others and not any(
        split_in_name(name) or is_wrapper(name) for name in others
    )
    return bool(others_are_classes) and not has_labels(train, location)


def _read_split(folders: list[Path], location: DataLocation, split: str) -> ImageSource:
    """Read the labelled images in `folders`, and return them as one split.

    Raises a UsageError if the same class occurs in more than one of the folders.
    """
    if len(folders) == 1:
        return (read_validation_folder if split == "val" else read_labelled_folder)(
            folders[0], location
        )
    inner = [
        skip_wrappers(folder, location) / name
        for folder in folders
        for name in _class_folder_names(folder, location)
    ]
    class_of_folder = {str(path.relative_to(location.path)): path.name for path in inner}
    if len(set(class_of_folder.values())) < len(class_of_folder):
        raise UsageError(
            f"{location.path} has several folders for one split: "
            f"{join_first(f.name for f in folders)}. Pick with --train-dir and --val-dir, or move "
            "their classes into one folder."
        )
    return read_folders(location.path, class_of_folder, location)


def find_split_folders(location: DataLocation) -> DetectedLayout | None:
    """Detect a data set with a folder for each split, or return None.

    If there is no val/, a labelled test/ is used for validation.
    """
    folders, layout = _standard_split_folders(location), "class folders"
    if not location.is_literal:
        others = None if folders["train"] else _nonstandard_split_folders(location)
        if others:
            folders = others | {split: paths for split, paths in folders.items() if paths}
            layout += f", training on {join_first(f'{f.name}/' for f in folders['train'])}"
        elif folders["train"] and _is_train_a_class(location, folders["train"][0]):
            return None
    train, val, test = folders.values()
    if not train and not val:
        return None
    test = [folder for folder in test if has_labels(folder, location)]
    origin = "val" if val else "test"
    if not val and test:
        val, test = test, []
        layout += f", validating on {join_first(f'{folder.name}/' for folder in val)}"
    elif val and is_flat(val[0], location):
        labels = validation_label_file(val[0], location)
        if labels:
            layout += f", with validation labels from {labels.name}"
        elif has_labels(val[0], location):
            layout = "a table of labels in each split's folder"
    return DetectedLayout(
        layout,
        partial(_read_split, train, location, "train") if train else None,
        partial(_read_split, val, location, "val") if val else None,
        test=partial(_read_split, test, location, "test") if test else None,
        val_origin=origin,
    )


def find_kaggle(location: DataLocation) -> DetectedLayout | None:
    """Detect Kaggle's copy of ImageNet, whose split folders are in ILSVRC/Data/CLS-LOC."""
    inner = location.first_existing("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
    if inner is None:
        return None
    labels = location.val_labels or find_label_file(location.path, inner, inner.parents[2])
    flat = is_flat(inner / "val", location)
    detected = find_split_folders(
        replace(location, path=inner, val_labels=labels if flat else None)
    )
    return detected and replace(detected, layout=f"Kaggle's {detected.layout}")
