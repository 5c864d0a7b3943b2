"""Opens a data set, and builds the training and validation splits of a run from it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hvdarts.loaders.files.content_hashes import UNKNOWN_HASH
from hvdarts.loaders.files.decode import open_image
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, FileStore, ImageSource
from hvdarts.loaders.labels.classes import are_all_numbers, match_classes
from hvdarts.loaders.sets.data_provenance import describe_data_change, hash_dataset
from hvdarts.loaders.sets.detection import (
    DataPaths,
    alternative_read_options,
    open_layout,
    read_training_split,
    require_decoders,
    require_no_stray_split,
    unused_prediction_notes,
)
from hvdarts.loaders.sets.group_hold_out import require_enough_groups
from hvdarts.loaders.sets.hashing import (
    content_hashes,
    is_among,
    with_copies_hashed,
)
from hvdarts.loaders.sets.layouts.base import DetectedLayout
from hvdarts.loaders.sets.leakage import remove_leaked_validation
from hvdarts.loaders.sets.splitting import SplitPlan, TaskSplitter, make_splits
from hvdarts.loaders.sets.subsets import (
    with_class_subset,
    with_subset_fingerprint,
    with_train_fraction,
)
from hvdarts.models.provenance import (
    BY_GROUP,
    BY_NAME,
    BY_RANK,
    HELD_OUT,
    NO_GROUPS,
    SPLIT_OPTIONS,
    HeldOutImages,
    Provenance,
    UsedImages,
)
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.text import encoded_as

MAX_SMALL_IMAGE_SIZE = 64


def _require_valid_for_new_run(
    detected: DetectedLayout, train: ImageSource, paths: DataPaths
) -> None:
    """Raise a UsageError if the data or its flags are unsuitable for a new run.

    Three cases are refused. The data has only one class. A folder is named like a validation split
    but was not read. --val-fraction is given although the data already has a validation split.
    """
    if len(train.classes) == 1:
        raise UsageError(
            f"{paths} has one class, {train.classes[0]}, so every score would be 100%. Give the "
            "folder that holds a folder for each class."
        )
    if detected.val is None:
        require_no_stray_split(paths, train)
    packed_fraction = detected.pack.source_options.get("val_fraction") if detected.pack else None
    if detected.val and paths.val_fraction not in (DataPaths.val_fraction, packed_fraction):
        fix = (
            "Pack the data again with this flag"
            if detected.val_origin == HELD_OUT
            else "Use --val-from-train"
        )
        packed_by_rank = detected.pack and detected.pack.split_rule == BY_RANK
        if not (packed_by_rank and detected.val_origin == HELD_OUT):
            raise UsageError(
                f"--val-fraction is for data with no validation split, but the split of {paths} "
                f"is fixed. {fix}, or leave the flag out."
            )


def split_dataset(paths: DataPaths, index: ListingIndex, plan: SplitPlan = SplitPlan()) -> Dataset:
    """Detect how the data at `paths` is stored, and return its training and validation splits.

    If the data has no validation split, `plan` says how to choose training images to hold out.
    """
    if plan.rule == BY_GROUP and paths.group_by == NO_GROUPS:
        plan = replace(plan, rule=BY_NAME)
    with open_layout(paths, index) as detected:
        train = read_training_split(detected, paths)
        if detected.pack and not detected.pack.partial_hash:
            plan = replace(plan, used=plan.used.for_pack(detected.pack.fingerprint))
        if not index.lenient:
            _require_valid_for_new_run(detected, train, paths)
        if detected.needs_pack and plan.for_training:  # It is refused, so read none of its images.
            plan = replace(plan, rule=BY_NAME)
        dataset = make_splits(
            detected, train.with_notes(*unused_prediction_notes(paths, train)), paths, plan, index
        )
    train, val = dataset.train, dataset.val
    checks_groups = dataset.held_out and plan.rule == BY_GROUP and not index.lenient
    if checks_groups and not (len(val) and paths.classes):
        require_enough_groups(train, val)
    if not len(train) or not len(val):
        raise UsageError(f"{paths} has too few images to train and validate on. Add some.")
    empty = sorted(set(train.classes) - set(train.used_classes()))
    if empty and not are_all_numbers(empty) and isinstance(train.store, FileStore):
        raise UsageError(
            f"{paths} has no training images for {join_first(empty)}. Add some, or remove the "
            "class."
        )
    for source in (train, val):
        require_decoders(source, paths)
    lacking_phrase = f"the training images in {paths} lack"
    dataset = replace(
        dataset,
        val=match_classes(val, train.classes, lacking_phrase, order=paths.class_order),
        mirror=detected.mirror,
        fixed_fingerprint=detected.fixed_fingerprint if paths.class_order != "text" else None,
        needs_pack=detected.needs_pack,
    )
    if paths.classes is not None:
        with encoded_as(paths.encoding):
            dataset = with_class_subset(dataset, paths.classes, plan.classes)
        if checks_groups:
            require_enough_groups(dataset.train, dataset.val)
    if paths.train_fraction < 1:
        dataset = with_train_fraction(dataset, paths.train_fraction)
    dataset = with_subset_fingerprint(dataset) if paths.is_subset else dataset
    options = {name: getattr(paths, name) for name in SPLIT_OPTIONS}
    packed_fraction = detected.pack.source_options.get("val_fraction") if detected.pack else None
    if packed_fraction:
        options["val_fraction"] = packed_fraction
    if plan.task_splitter:
        if plan.rule == BY_GROUP:
            dataset = replace(dataset, train=with_copies_hashed(dataset.train, index))
        dataset = replace(plan.task_splitter(dataset), learns_on_both_splits=True)
    return replace(dataset, split_rule=plan.rule, read_options=options, pack=detected.pack)


def reproduce_splits(
    run: Provenance,
    paths: DataPaths,
    index: ListingIndex,
    task_splitter: TaskSplitter | None = None,
) -> Dataset | None:
    """Split the data at `paths` exactly as an earlier run did, or return None if that fails.

    `run` holds a hash of the file names and labels in the earlier run's splits. This function tries
    different reading and splitting options until the hash matches.
    """
    splits, paths = run.splits, replace(paths, group_by=run.splits.group_by)
    by_rule = SplitPlan(splits.rule, classes=splits.classes, task_splitter=task_splitter)
    val, test = (held and HeldOutImages(held.names) for held in (splits.val, splits.test))
    plans = [replace(by_rule, val=val, test=test), by_rule] if val else [by_rule]
    # A run has recorded how it read the data, unless it split BY_RANK.
    stored: dict[str, Any] = {
        name: splits.reading.get(name) for name in ("class_folders", "encoding")
    }
    others = (
        alternative_read_options(paths) if splits.rule == BY_RANK else [replace(paths, **stored)]
    )
    note = f"{paths} is read as it was when this run started. A new run would read it differently."
    try:
        for candidate in dict.fromkeys([paths, *others]):
            for index.lenient in (False, True):
                for plan in plans:
                    with suppress(UsageError):
                        dataset = split_dataset(candidate, index, plan)
                        if dataset.fingerprint == run.data.fingerprint:
                            notes = [note] if candidate != paths or index.lenient else []
                            return replace(dataset, train=dataset.train.with_notes(*notes))
    finally:
        index.lenient = False
    return None


def split_changed_data(
    run: Provenance,
    paths: DataPaths,
    index: ListingIndex,
    task_splitter: TaskSplitter | None = None,
) -> Dataset:
    """Return training and validation splits for data that has changed since an earlier run.

    `run` identifies the earlier run's validation images. They are held out again if they can be
    found. Otherwise new validation images are chosen by hashing the file names.
    """
    splits = run.splits
    # On changed data, BY_RANK would hold out images that the run has trained on.
    plan = SplitPlan(
        BY_GROUP, run.used_images, splits.val, splits.test, splits.classes, task_splitter
    )
    return split_dataset(replace(paths, group_by=splits.group_by), index, plan)


def _require_same_grouping(paths: DataPaths, run: Provenance) -> None:
    """Raise a UsageError if --group-by differs from the value with which a run divided its data."""
    stored = run.splits.group_by
    if paths.group_by not in (None, stored):
        flag = f"--group-by {stored}" if stored else "no --group-by"
        raise UsageError(
            f"The run divided its data with {flag}, and keeps that split. Leave --group-by out, or "
            "choose another --save for a new run."
        )


def _with_recorded_validation(dataset: Dataset, run: Provenance) -> Dataset:
    """Return a resumed run's unchanged `dataset` without the validation images that it left out."""
    val = dataset.val
    is_kept = is_among(val, run.splits.chose) | (content_hashes(val) == UNKNOWN_HASH)
    note = f"{(~is_kept).sum():,} validation images are left out, as at the start of the run."
    val = val.select(np.flatnonzero(is_kept)).with_notes(note)
    return replace(dataset, val=val, fixed_fingerprint=dataset.fingerprint)


def open_dataset(
    paths: DataPaths,
    index: ListingIndex,
    run: Provenance | None = None,
    used: UsedImages = UsedImages(),
    task_splitter: TaskSplitter | None = None,
) -> Dataset:
    """Open the data at `paths`, hash its images, and return its training and validation splits.

    `used` has hashes of images that the network or its architecture search has already learnt from.
    Those images are removed from the validation split. When resuming, pass the saved run's metadata
    as `run`, to get the same splits as before.
    """
    if run is None:
        dataset = split_dataset(
            paths, index, SplitPlan(used=used, task_splitter=task_splitter, for_training=True)
        )
    else:
        _require_same_grouping(paths, run)
        used = run.used_images
        dataset = reproduce_splits(run, paths, index, task_splitter) or split_changed_data(
            run, paths, index, task_splitter
        )
    if dataset.needs_pack:
        return dataset
    dataset = hash_dataset(dataset, index)
    if task_splitter:
        return dataset
    if run is None or describe_data_change(run.data, dataset):
        return remove_leaked_validation(dataset, index, used, str(paths))
    if run.data.summary == dataset.summary:
        return dataset
    return _with_recorded_validation(dataset, run)


def small_image_size(source: ImageSource) -> tuple[int, int] | None:
    """Return the width and height shared by the images of `source`, if both are at most 64 pixels.

    Returns None if the images are larger, or differ in size. Only 32 images are checked.
    """
    sizes = set()
    for i in source.spaced_indices(32):
        with suppress(Exception):  # Damaged images are reported when they are loaded.
            sizes.add(open_image(source.read(i)).size)
        if len(sizes) > 1:
            return None
    return next((size for size in sizes if max(size) <= MAX_SMALL_IMAGE_SIZE), None)
