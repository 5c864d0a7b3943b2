"""Keeps images that were used in training or in a search out of validation and test sets."""

import os
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.content_hashes import has_only_partial_hashes
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, FileStore, ImageSource
from hvdarts.loaders.sets.groups import shares_group
from hvdarts.loaders.sets.hashing import (
    PLACEHOLDER_COPIES,
    SAMPLE_ONE_IN,
    content_hashes,
    is_among,
    photo_hashes,
    possible_copies,
    sample_indices,
)
from hvdarts.loaders.sets.held_out import split_by_mask
from hvdarts.loaders.sets.legacy_splits import legacy_safe_pack_validation
from hvdarts.models.errors import WarningText
from hvdarts.models.provenance import HELD_OUT, IMAGENET, UsedImages
from hvdarts.utils.errors import UsageError, join_first

# The largest share of a split that is dropped for leakage. Beyond it, the split is refused. Public
# data sets have a few duplicates across their splits. A split that hvdarts held out may lose more.
MAX_LEAKED_SHARE, MAX_LEAKED_SHARE_HELD_OUT = 0.05, 0.34
# As n01440764_10026.JPEG, or mini-ImageNet's n0153282900000005.jpg.
_IMAGENET_TRAINING_NAME = re.compile(rb"(?:^|/)n\d{8}_?\d+\.\w+$", re.IGNORECASE)
_OTHER_IMAGES = "or give other images as --val-dir."
_SAME_FLAGS = (
    "Give the same --val-fraction, --val-from-train and --group-by as in that training or search "
    f"(to search.py too; before release 0.4.0 it was --group-by none), {_OTHER_IMAGES}"
)
_COPIES_HELD_OUT = (
    "The data has copies of these files, and they were held out one by one. Remove the copies, or "
    "start a run without --group-by none; if the data is a pack, pack it again in a new folder."
)
_GROUPS_HELD_OUT = (
    "Give the --group-by with which they were held out; if the data is a pack, pack it again in a "
    "new folder."
)
_ONE_SPLIT = (
    f"Keep each image in one split (hvdarts check lists them), {_OTHER_IMAGES} To score training "
    "images, pass --split train to infer.py."
)


class LeakageError(UsageError):
    """A score would be false, because its images are related to those that made the network."""


def is_imagenet_size(classes: int, training_images: int) -> bool:
    """Return whether these are the counts of ImageNet's official training split.

    Papers score all of ImageNet's validation images, so its few duplicates are not looked for.
    """
    return (classes, training_images) == (1000, 1_281_167)


def _examples(source: ImageSource, mask: np.ndarray) -> str:
    return join_first([source.name(i) for i in np.flatnonzero(mask)[:1000].tolist()], 3)


def _leakage_error(description: str, source: ImageSource, mask: np.ndarray, fix: str) -> UsageError:
    """Return the error that says the images in `mask` were used in training or a search."""
    return LeakageError(
        f"The {description} include some that trained this network or guided its search "
        f"({_examples(source, mask)}), so their score would be false. {fix}"
    )


def _require_not_from_imagenet(source: ImageSource, description: str) -> None:
    """Raise a UsageError if `source` has files that are named like ImageNet's training images."""
    names = source.encoded_names()
    mask = np.array([bool(_IMAGENET_TRAINING_NAME.search(name)) for name in names])
    if mask.any():
        raise LeakageError(
            f"The {description} include ImageNet's training images ({_examples(source, mask)}), "
            "which this network's pretrained weights have learnt, so their score would be false. "
            "Give other images as --val-dir, such as ImageNet's own validation images, or train "
            "without pretrained weights."
        )


def _require_few_sampled(source: ImageSource, used: UsedImages, description: str, fix: str) -> None:
    """Raise a UsageError if `source` overlaps widely with a set of which only a sample is known."""
    leaked = is_among(source, used.sample)
    if not leaked.any():
        return
    # A copy with the same file name is in the sample of `source` too. A renamed copy is not.
    same_names = leaked[sample_indices(source)]
    max_renamed = max(MAX_LEAKED_SHARE_HELD_OUT * len(source) / SAMPLE_ONE_IN, 2)
    if same_names.sum() > MAX_LEAKED_SHARE * len(same_names) or leaked.sum() > max_renamed:
        raise _leakage_error(description, source, leaked, fix)


def _copies_of_training_images(
    source: ImageSource, train: ImageSource | None, index: ListingIndex
) -> np.ndarray:
    """Return whether each image of the hashed split `source` has the bytes of one in `train`."""
    if train is None or is_imagenet_size(len(train.classes), len(train)):
        return np.zeros(len(source), bool)
    return np.isin(content_hashes(source), photo_hashes(possible_copies(train, source, index)))


def remove_leaked(
    source: ImageSource,
    used: UsedImages,
    train: ImageSource | None,
    index: ListingIndex,
    held_out: bool,
    description: str,
) -> ImageSource:
    """Return the hashed split `source` without the images that the network has learnt from.

    Those are the images in `train`, the images whose hashes earlier runs recorded in `used`, and
    the other images of their groups. Raises a UsageError if over 5% of `source` would be removed.
    The limit is 34% if `held_out` is true, meaning that `source` was split off the training data.
    `description` names `source` in messages.
    """
    fix = _SAME_FLAGS if held_out else _ONE_SPLIT
    if IMAGENET in used.public_sets:
        _require_not_from_imagenet(source, description)
    _require_few_sampled(source, used, description, fix)
    seen_before = is_among(source, used.contents)
    copies = seen_before | _copies_of_training_images(source, train, index)
    leaked = copies | shares_group(source, train, source.select(np.flatnonzero(seen_before)))
    if not leaked.any():
        return source
    max_share = MAX_LEAKED_SHARE_HELD_OUT if held_out else MAX_LEAKED_SHARE
    always_allowed = 0 if leaked.all() else 1  # One image is only dropped, if any other remains.
    allowed = max(max_share * len(source), always_allowed)
    if copies.sum() > allowed:
        if held_out and seen_before.sum() <= allowed:
            fix = _COPIES_HELD_OUT
        raise _leakage_error(description, source, copies, fix)
    if leaked.sum() > allowed:
        fix = _GROUPS_HELD_OUT if held_out else "Keep each group in one split (see hvdarts check)."
        raise LeakageError(
            f"{leaked.sum():,} of the {len(source):,} {description} are in the same groups as "
            f"training images, by {source.grouped_by} ({_examples(source, leaked)}), so their "
            f"score would be false. {fix} If the images of a group are not related, pass "
            "--group-by none to a new run, or to infer.py."
        )
    relation = "their copies" if (leaked == copies).all() else "their copies or groups"
    return split_by_mask(source, leaked)[0].with_notes(
        WarningText(
            f"{leaked.sum():,} of the {description} are left out, as they or {relation} trained "
            f"this network or guided its search: {_examples(source, leaked)}."
        )
    )


def _require_distinct_files(train: ImageSource, val: ImageSource, description: str) -> None:
    """Raise a UsageError if a validation image is the very same file as a training image.

    This can happen through links, through overlapping image lists, or if the folder of one split is
    inside the folder of the other.
    """
    if not (isinstance(train.store, FileStore) and isinstance(val.store, FileStore)):
        return
    train_hashes, val_hashes = content_hashes(train), content_hashes(val)
    for content_hash in np.intersect1d(val_hashes, photo_hashes(train))[:1000]:
        val_path = os.path.join(
            val.store.root, val.name(int(np.argmax(val_hashes == content_hash)))
        )
        for j in np.flatnonzero(train_hashes == content_hash)[:PLACEHOLDER_COPIES].tolist():
            train_path = os.path.join(train.store.root, train.name(j))
            with suppress(OSError):
                if os.path.samefile(val_path, train_path):
                    raise UsageError(
                        f"The splits of {description} share files: {val_path} is the training "
                        f"image {train_path}. Keep each file in one split."
                    )


def _require_comparable_hashes(dataset: Dataset, used: UsedImages, description: str) -> None:
    """Raise a UsageError if validation images from an old pack cannot be compared with `used`.

    Such a pack has neither the bytes nor the content hashes of the training images that it shrank.
    A run on that same pack has recorded the partial hashes, which can be compared.
    """
    is_shrunk = dataset.held_out and dataset.pack and not dataset.pack.is_exact_copy
    is_unknown = is_shrunk and has_only_partial_hashes(dataset.val) and len(used.contents)
    if is_unknown and not is_among(dataset.train, used.contents).any():
        raise UsageError(
            f"The pack {description} is too old to tell whether the images that --val-from-train "
            "holds out trained this network or guided its search. Run the same hvdarts pack "
            "command again, which adds the missing hashes."
        )


def remove_leaked_validation(
    dataset: Dataset, index: ListingIndex, used: UsedImages, description: str
) -> Dataset:
    """Return `dataset` without the validation images that the network will have learnt from.

    Validation images are compared with the training split of `dataset`, and with `used`, the hashes
    of images that earlier runs learnt from. If many match, a UsageError is raised instead.
    `dataset` must already be hashed.
    """
    _require_distinct_files(dataset.train, dataset.val, description)
    _require_comparable_hashes(dataset, used, description)
    split_here = dataset.held_out or not dataset.pack
    val = dataset.val if split_here else legacy_safe_pack_validation(dataset, used, description)
    held_out = dataset.val_origin == HELD_OUT
    val = remove_leaked(
        val, used, dataset.train, index, held_out, f"validation images of {description}"
    )
    return replace(dataset, val=val, fixed_fingerprint=dataset.fingerprint)
