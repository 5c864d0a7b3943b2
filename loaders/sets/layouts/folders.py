"""Reads a folder of labelled images, with either a subfolder for each class or a file of labels."""

import os
import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.listing import (
    decode_names,
    has_images,
    list_images_recursively,
    special_file_warnings,
    subfolders,
)
from hvdarts.loaders.files.source import FileStore, ImageSource, NameList, sort_classes
from hvdarts.loaders.labels.extra_columns import columns_by_name, heading_key, usual_group_headings
from hvdarts.loaders.labels.flat_folder import find_label_file, label_flat_images
from hvdarts.loaders.labels.listed_images import find_table, read_required_table, source_from_table
from hvdarts.loaders.labels.spellings import appearance_key, merge_look_alikes, normalise_name
from hvdarts.loaders.labels.tables import (
    has_label_heading,
    is_label_table,
    line_error,
    read_headings,
)
from hvdarts.loaders.sets.layouts.base import (
    SCAN_THREADS,
    DataLocation,
    DetectedLayout,
    exact_split,
    is_wrapper,
    layout_from_readers,
    split_in_name,
)
from hvdarts.loaders.sets.layouts.nesting import relabel_nested
from hvdarts.utils.errors import UsageError
from hvdarts.utils.text import UndecodableFile

METADATA_FOLDERS = (
    "meta",
    "metadata",
    "annotation",
    "annotations",
    "labels",
    "docs",
    "logs",
    "runs",
)


def read_folders(root: Path, folders: dict[str, str], location: DataLocation) -> ImageSource:
    """Build a split from class folders. `folders` maps each folder below `root` to its class."""
    classes = sort_classes(folders.values())
    label_of = {name: label for label, name in enumerate(classes)}
    ordered = sorted(folders, key=lambda folder: label_of[folders[folder]])
    special_files: list[Path] = []
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        blocks = list(
            pool.map(
                lambda f: list_images_recursively(root / f, f"{f}/", location.index, special_files),
                ordered,
            )
        )
    if not any(blocks):
        raise UsageError(
            f"{root} has no class folders with images. Put each image in {root}/CLASS/; images "
            "with no labels are for prediction only (infer.py --checkpoint C FOLDER)."
        )
    folder_labels = np.array([label_of[folders[folder]] for folder in ordered], np.int32)
    labels = np.repeat(folder_labels, [block.count(0) for block in blocks])
    source = ImageSource(NameList(b"".join(blocks)), classes, labels, FileStore(root))
    return merge_look_alikes(source, location.index.lenient or location.is_literal).with_notes(
        *special_file_warnings(special_files)
    )


def skip_wrappers(root: Path, location: DataLocation) -> Path:
    """Descend from `root` through redundant folder levels, and return the folder that is reached.

    Archives often unpack with an extra level, as in train/train/ or train/images/. If there is no
    such level, `root` is returned.
    """
    for _ in range(0 if location.is_literal else 2):
        inner = subfolders(root, location.index)
        if len(inner) != 1 or find_table(root):
            break
        same_split = split_in_name(inner[0]) and split_in_name(inner[0]) == split_in_name(root.name)
        if same_split or is_wrapper(inner[0]) or inner[0] == root.name:
            root /= inner[0]
    return root


def is_flat(root: Path, location: DataLocation) -> bool:
    """Return whether `root` has no class folders: no subfolders at all, or only images/."""
    return subfolders(root, location.index) in ([], ["images"])


def _read_class_folders(root: Path, location: DataLocation) -> ImageSource:
    """Build a split in which each subfolder of `root` is a class, skipping folders of metadata."""
    names = [
        name
        for name in subfolders(root, location.index)
        if name.lower() not in METADATA_FOLDERS or has_images(root / name, location.index)
    ]
    return read_folders(root, {name: name for name in names}, location)


def _require_agreement(table: Path, source: ImageSource) -> None:
    """Raise a UsageError if the labels in the file `table` contradict the images' class folders.

    `source` holds the images, labelled by folder. The table may use other names for the classes,
    but must group the images in the same way.
    """
    choice = "Pass --class-folders none for its labels, or --class-folders outer for the folders."
    try:
        entries = read_required_table(table)
    except UsageError as error:
        raise UsageError(f"{error} Or pass --class-folders outer to use the folders.") from None
    class_of_image: dict[str, str | None] = {}
    for i, label in enumerate(source.labels.tolist()):
        name, class_name = normalise_name(source.name(i)), source.classes[label]
        last = name.rpartition("/")[2]
        for key in (name, name.rpartition(".")[0], last, last.rpartition(".")[0]):
            class_of_image[key] = (
                class_name if class_of_image.get(key, class_name) == class_name else None
            )
    key_of = cache(appearance_key)
    folders = set(map(key_of, source.classes))
    label_of_folder: dict[str, str] = {}
    folder_of_label: dict[str, str] = {}
    for entry in entries:
        folder = class_of_image.get(normalise_name(posixpath.normpath(entry.name)))
        if folder:
            folder_key, label_key = key_of(folder), key_of(entry.label)
            one_label_per_folder = label_of_folder.setdefault(folder_key, label_key) == label_key
            one_folder_per_label = folder_of_label.setdefault(label_key, folder_key) == folder_key
            names_other_folder = label_key != folder_key and label_key in folders
            if not (one_label_per_folder and one_folder_per_label) or names_other_folder:
                problem = f"the label {entry.label!r} contradicts the folder {folder}."
                raise line_error(table, entry.line, f"{problem} {choice}")


def _has_only_groups(table: Path, location: DataLocation) -> bool:
    """Return whether a table has a group, such as a patient, where a label would be expected."""
    headings = read_headings(table)
    if len(headings) < 2 or has_label_heading(headings):
        return False
    is_requested = location.group_by and heading_key(headings[1]) == heading_key(location.group_by)
    return bool(is_requested or usual_group_headings(headings[1:2]))


def read_labelled_folder(root: Path, location: DataLocation) -> ImageSource:
    """Read the images in `root` as one split, labelled by class folders or by a label table."""
    root = skip_wrappers(root, location)
    table = None if location.is_literal else find_table(root)
    if table and (is_flat(root, location) or location.class_folders == "none"):
        return source_from_table(table, read_required_table(table), location.index)
    source = relabel_nested(_read_class_folders(root, location), location, root)
    is_checked = not (location.class_folders or location.index.lenient)
    if table and is_checked and is_label_table(table) and not _has_only_groups(table, location):
        _require_agreement(table, source)
    return source


def has_labels(root: Path, location: DataLocation) -> bool:
    """Return whether `root` has class folders, or a label table such as metadata.csv."""
    root = skip_wrappers(root, location)
    if not is_flat(root, location):
        return True
    try:
        table = None if location.is_literal else find_table(root)
        return bool(table and read_required_table(table))
    except UsageError as error:
        # A table in an unknown encoding counts, so that reading the split reports the problem.
        return isinstance(error, UndecodableFile)


def validation_label_file(root: Path, location: DataLocation) -> Path | None:
    """Return the file that labels the validation images in `root`, or None.

    --val-labels is used if given. Otherwise, if `root` has no class folders, a file with a
    well-known name such as val_annotations.txt is looked for.
    """
    flat = is_flat(root, location) or is_flat(skip_wrappers(root, location), location)
    return location.val_labels or (find_label_file(root, location.path) if flat else None)


def read_validation_folder(root: Path, location: DataLocation) -> ImageSource:
    """Read a folder of validation images as one split.

    The labels come from its class folders, from a table inside it, or from a separate label file.
    """
    labels, inner = validation_label_file(root, location), skip_wrappers(root, location)
    if labels is None and (find_table(inner) or not is_flat(inner, location)):
        return read_labelled_folder(root, location)
    special_files: list[Path] = []
    names = NameList(list_images_recursively(root, "", location.index, special_files))
    source = label_flat_images(names, FileStore(root), root, labels, location.index.lenient)
    if labels and labels.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        source = replace(source, columns=columns_by_name(labels, names, root, must_match=False))
    return source.with_notes(*special_file_warnings(special_files))


def _find_splits_in_classes(location: DataLocation, classes: list[str]) -> DetectedLayout | None:
    """Detect data stored as CLASS/SPLIT/, such as cat/train/ and cat/val/.

    Returns a reader for each split, or None if the data is not stored in this way.
    """
    present: set[str | None] = set()
    for name in classes:
        inner_splits = set(map(exact_split, subfolders(location.path / name, location.index)))
        if "train" not in inner_splits or None in inner_splits:
            return None
        present |= inner_splits
    all_images = cache(partial(_read_class_folders, location.path, location))

    def read(split: str) -> ImageSource:
        names = decode_names(all_images().names.block)
        in_split = [(exact_split(name.split("/")[1]) or "train") == split for name in names]
        return all_images().select(np.flatnonzero(in_split))

    readers = {split: partial(read, split) for split in present if split}
    return (
        layout_from_readers("class folders that hold the splits", readers)
        if len(readers) > 1
        else None
    )


def find_data_subfolder(location: DataLocation) -> str | None:
    """Return the name of the subfolder of `location` that holds the whole data set, or None.

    For example, a folder that contains images/cat/, images/dog/ and docs/ gives "images".
    """
    folders = subfolders(location.path, location.index)
    if location.is_literal or len(folders) < 2:
        return folders[0] if len(folders) == 1 else None
    with_images = (name for name in folders if has_images(location.path / name, location.index))
    named = [name for name in folders if name.lower() == "images"]
    candidate = named[0] if named else next(with_images, None)
    if candidate is None or len(subfolders(location.path / candidate, location.index)) < 2:
        return None
    # An empty folder stands for a class that has no images here.
    is_only_one = named or (
        next(with_images, None) is None and all(os.listdir(location.path / f) for f in folders)
    )
    return candidate if is_only_one else None


def find_unsplit_folders(location: DataLocation) -> DetectedLayout | None:
    """Detect class folders directly in the data folder, with no train/ or val/ above them."""
    folders = subfolders(location.path, location.index)
    if len(folders) < 2 or find_data_subfolder(location):
        return None
    detected = None if location.is_literal else _find_splits_in_classes(location, folders)
    return detected or DetectedLayout(
        "class folders", partial(read_labelled_folder, location.path, location), None
    )
