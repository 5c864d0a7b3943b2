"""Chooses a data set's validation and test images: its own splits, or images that are held out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.detection import (
    DataPaths,
)
from hvdarts.loaders.sets.group_hold_out import hold_out_by_group
from hvdarts.loaders.sets.groups import shares_group
from hvdarts.loaders.sets.hashing import (
    content_hashes,
    hash_names,
    is_small,
    known_hashes,
    with_copies_hashed,
    with_hashes,
)
from hvdarts.loaders.sets.held_out import (
    SplitPair,
    find_held_out,
    hold_out_by_name,
    hold_out_by_rank,
    split_by_mask,
)
from hvdarts.loaders.sets.layouts.base import DetectedLayout
from hvdarts.loaders.sets.legacy_splits import reconstruct_legacy_hold_out
from hvdarts.models.provenance import (
    BY_GROUP,
    BY_NAME,
    BY_RANK,
    HELD_OUT,
    HeldOutImages,
    UsedImages,
)

# Lets a task, such as a search, replace both splits by two parts of the training images.
TaskSplitter = Callable[[Dataset], Dataset]


@dataclass(frozen=True)
class SplitPlan:
    """How to choose the images to hold out of training: by a rule, or by copying an earlier run."""

    rule: int = BY_GROUP
    # The images used by the cell's search and by the run being fine-tuned.
    used: UsedImages = UsedImages()
    val: HeldOutImages | None = None  # The validation images that the earlier run held out.
    test: HeldOutImages | None = None  # The test images that it held out.
    classes: list[str] | None = None  # The classes that its --classes chose.
    task_splitter: TaskSplitter | None = None
    for_training: bool = False  # A new run needs the splits, and not `hvdarts pack` or `check`.


def _hold_out_by_plan(
    source: ImageSource,
    fraction: float,
    level: int,
    held: HeldOutImages | None,
    plan: SplitPlan,
    index: ListingIndex,
) -> SplitPair:
    """Split `source` into images to train on and images to hold out, and return the two parts.

    `held` has hashes of the images that an earlier run held out. If `source` contains those images,
    they are held out again. Otherwise about `fraction` of the images are held out.
    """
    restored = find_held_out(source, held, index) if held else None
    if restored:
        return _with_whole_groups(source, *restored) if plan.rule == BY_GROUP else restored
    if plan.rule == BY_RANK:
        return hold_out_by_rank(source, fraction)
    legacy = reconstruct_legacy_hold_out(source, level, plan.used, "The data")
    if legacy:
        return legacy
    if plan.rule == BY_NAME:
        return hold_out_by_name(source, fraction, level)
    return hold_out_by_group(with_copies_hashed(source, index), fraction, level)


def _with_whole_groups(source: ImageSource, rest: ImageSource, held: ImageSource) -> SplitPair:
    """Return the split of `source` into `rest` and `held`, with new images of held-out groups held.

    A run that accepts changed data would otherwise train on them.
    """
    if not shares_group(rest, held).any():
        return rest, held
    rows = np.arange(len(source)) if source.rows is None else source.rows
    return split_by_mask(source, np.isin(rows, np.asarray(held.rows)) | shares_group(source, held))


def _default_splits(
    detected: DetectedLayout,
    train: ImageSource,
    paths: DataPaths,
    split: Callable[[ImageSource, float], SplitPair],
) -> Dataset:
    """Return a Dataset that pairs the training images `train` with validation images.

    If the data on disk has a validation split, that split is used. Otherwise the function `split`
    is called to hold --val-fraction of the images out of `train`.
    """
    layout, origin = detected.layout, detected.val_origin if detected.val else HELD_OUT
    if detected.val is None:
        train, val = split(train, paths.val_fraction)
        layout += f", with about {100 * paths.val_fraction:g}% held out"
    else:
        val = train if paths.training_only else detected.val()
    test = "test" if detected.test else ""
    return Dataset(
        layout, train, val, held_out=not detected.val, val_origin=origin, test_origin=test
    )


def make_splits(
    detected: DetectedLayout,
    train: ImageSource,
    paths: DataPaths,
    plan: SplitPlan,
    index: ListingIndex,
) -> Dataset:
    """Return a Dataset with the training and validation splits.

    With --val-from-train, the validation images are taken out of the training images `train`. The
    data's usual validation images then become the test split.
    """
    held = plan.test if paths.val_from_train else plan.val

    def hold_out_first(source: ImageSource, fraction: float) -> SplitPair:
        return _hold_out_by_plan(source, fraction, 0, held, plan, index)

    if not paths.val_from_train:
        return _default_splits(detected, train, paths, hold_out_first)
    # If the data has a validation split, it is not listed until the test at the end of the run.
    layout, origin, test = detected.layout, detected.val_origin, None
    if detected.val is None or origin == HELD_OUT:
        usual = _default_splits(
            detected, train, replace(paths, training_only=False), hold_out_first
        )
        layout, train, origin = usual.layout, usual.train, HELD_OUT
        contents = None
        if is_small(train):
            contents = known_hashes(content_hashes(with_hashes(usual.val, "test", index)))
        test = HeldOutImages(hash_names(usual.val), contents)
    train, val = _hold_out_by_plan(
        train, paths.val_from_train, int(bool(test)), plan.val, plan, index
    )
    layout = layout.replace("validating on", "testing on")
    layout += f", validating on about {100 * paths.val_from_train:g}% of the training images"
    note = "With --val-from-train, the usual validation images serve as the test split"
    note += f", and the test split of {paths} is not used." if detected.test else "."
    if detected.pack and detected.pack.shrunk:
        note += (
            " The validation images are the pack's training images, which were shrunk "
            f"{detected.pack.shrunk}. To validate on the originals, pack with --original."
        )
    dataset = Dataset(layout, train, val.with_notes(note), held_out=True, val_origin=HELD_OUT)
    return replace(dataset, test_origin=origin, held_out_test=test)
