"""Keeps images that were used in training or architecture search out of validation and test sets.

Images are compared by a hash of their bytes. Runs made by earlier hvdarts versions saved no such
hashes. Their data split is reconstructed from other saved facts, such as the class names and the
image count.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, FileStore, ImageSource
from hvdarts.loaders.sets.hashing import (
    MAX_FULLY_HASHED,
    SAMPLE_ONE_IN,
    hash_names,
    known_hashes,
    sample_indices,
    with_content_hashes,
)
from hvdarts.loaders.sets.held_out import SplitPair, hold_out_by_rank, split_by_mask
from hvdarts.models.errors import WarningText
from hvdarts.models.provenance import (
    BY_RANK,
    HELD_OUT,
    HeldOutImages,
    LegacySplitRecord,
    UsedImages,
    hash_strings,
)
from hvdarts.utils.errors import UsageError, join_first

# The largest share of a split that is dropped for leakage. Beyond it, the split is refused. Public
# data sets have a few duplicates across their splits. A split that hvdarts held out may lose more.
MAX_LEAKED_SHARE, MAX_LEAKED_SHARE_HELD_OUT = 0.05, 0.34
PLACEHOLDER_COPIES = 5  # So many copies of an image, in several classes, make it a placeholder.


def used_images_of(*sources: ImageSource, hash_all: bool) -> UsedImages:
    """Return the hashes of the images in `sources`, so that evaluation can exclude these images.

    Pass `hash_all=False` if only a sample of the images was hashed.
    """
    sources = tuple(source for source in sources if source.content_hashes is not None)
    if not sources:
        return UsedImages()
    hashes = np.concatenate([source.content_hashes for source in sources])  # type: ignore[misc]
    labels = np.concatenate([source.labels for source in sources])[hashes != 0]
    values, inverse, counts = np.unique(
        hashes[hashes != 0], return_inverse=True, return_counts=True
    )
    one_label = np.zeros(len(values), labels.dtype)
    one_label[inverse] = labels
    mixed = np.bincount(inverse, labels != one_label[inverse], len(values)) > 0
    # Omit any image that has many copies in several classes, such as a "not found" picture.
    values = values[~(mixed & (counts >= PLACEHOLDER_COPIES))]
    return UsedImages(contents=values) if hash_all else UsedImages(sample=values)


def _leakage_error(
    description: str, source: ImageSource, indices: list[int], held_out: bool
) -> UsageError:
    """Return the UsageError that says the images at `indices` were used in training or search."""
    fix = (
        "Give the same --val-fraction and --val-from-train as in that training or search (to "
        "search.py too), or give other images as --val-dir."
        if held_out
        else "Keep each image in one split (hvdarts check lists them), or give other images as "
        "--val-dir. To score training images, pass --split train to infer.py."
    )
    examples = join_first([source.name(i) for i in indices[:1000]], 3)
    return UsageError(
        f"The {description} include some that trained this network or guided its search "
        f"({examples}), so their score would be false. {fix}"
    )


def remove_leaked(
    source: ImageSource, used: UsedImages, held_out: bool, description: str
) -> ImageSource:
    """Return `source` without the images that an earlier training or search learnt from.

    `used` has the hashes of those images, and `source` must already be hashed. Raises a UsageError
    if over 5% of `source` would be removed. The limit is 34% if `held_out` is true, meaning that
    `source` was split off the training data. `description` names `source` in messages.
    """
    assert source.content_hashes is not None
    # Where `used` is only a sample of a large set, matches are counted but not removed.
    sample = sample_indices(source) if len(used.sample) else []
    if sample:
        leaked = [i for i in sample if source.content_hashes[i] in used.sample]
        if len(leaked) > MAX_LEAKED_SHARE * len(sample):
            raise _leakage_error(description, source, leaked, held_out)
    # Renamed copies are not in the sample, so compare all the hashes too.
    leaked = np.flatnonzero(np.isin(source.content_hashes, used.sample)).tolist()
    if len(leaked) > max(MAX_LEAKED_SHARE_HELD_OUT * len(source) / SAMPLE_ONE_IN, 2):
        raise _leakage_error(description, source, leaked, held_out)
    mask = np.isin(source.content_hashes, used.contents)
    rest, copies = split_by_mask(source, mask)
    if not len(copies):
        return source
    max_share = MAX_LEAKED_SHARE_HELD_OUT if held_out else MAX_LEAKED_SHARE
    always_allowed = 1 if len(rest) else 0  # One copy is only dropped, if any image remains.
    if len(copies) > max(max_share * len(source), always_allowed):
        raise _leakage_error(description, source, np.flatnonzero(mask).tolist(), held_out)
    return rest.with_notes(
        WarningText(
            f"{len(copies):,} of the {description} are left out, as they or their copies trained "
            "this network or guided its search: "
            f"{join_first(map(copies.name, range(len(copies))), 3)}."
        )
    )


def require_not_legacy_data(source: ImageSource, used: UsedImages, description: str) -> None:
    """Raise a UsageError if an earlier run that saved no image hashes may have trained on `source`.

    `used` holds the class names and image count of each such run. They are compared with those of
    `source`.
    """
    if any(
        _may_be_same_data(record, hash_strings(source.classes), len(source))
        for record in used.unmarked
    ):
        raise _unknown_split_error(description)


def _may_be_same_data(earlier: LegacySplitRecord, classes_hash: str, image_count: int) -> bool:
    """Return whether a data set resembles the data of the past run that `earlier` describes.

    It must have the same classes, and more than half as many images.
    """
    # The size check rules out a test set, which has the same classes but is usually much smaller.
    return earlier.classes == classes_hash and 2 * image_count > earlier.images


def _unknown_split_error(description: str) -> UsageError:
    """Return a UsageError saying that the data may include images that the network trained on.

    The cause is a checkpoint or search result from an hvdarts version that saved no image hashes.
    """
    return UsageError(
        f"{description} may hold images that trained this network or guided its search, and the "
        "file of that network or search is too old to record which. Give the same data and "
        "--val-fraction as before, or other images as --val-dir. For an old export, give the run's "
        "checkpoint."
    )


def reconstruct_legacy_hold_out(
    source: ImageSource, level: int, used: UsedImages, description: str
) -> SplitPair | None:
    """Repeat the train/validation split of a past run that saved no hashes of image contents.

    `used` describes such runs, for example by their classes and image counts. Returns `source` as
    (remaining images, held-out images), or None if none of the runs used this data. Raises a
    UsageError if a run may have used this data but its split is unknown.
    """
    for earlier in used.unmarked:
        if earlier.held[level:]:
            is_held = np.isin(hash_names(source), earlier.held[level])
            if 2 * is_held.sum() > len(earlier.held[level]) and 2 * len(source) > earlier.images:
                return split_by_mask(source, is_held)
        if not _may_be_same_data(earlier, hash_strings(source.classes), len(source)):
            continue
        if earlier.val_fraction and not (level or earlier.held):
            rest, held = hold_out_by_rank(source, earlier.val_fraction)
            if earlier.fingerprint == Dataset("", rest, held).fingerprint:
                return rest, held
            if not earlier.fingerprint and len(rest) == earlier.images:
                return rest, held
        raise _unknown_split_error(description)
    return None


def legacy_safe_pack_validation(pack: Dataset, used: UsedImages, description: str) -> ImageSource:
    """Return the validation images of `pack`, without those that a past run may have trained on.

    `pack` is a data set written by `hvdarts pack`. `used` describes the past runs. Only runs from
    hvdarts versions that saved no image hashes are checked. Raises a UsageError if such a run may
    have used the same data with an unknown split.
    """
    assert pack.pack
    val, by_rank = pack.val, pack.pack.split_rule == BY_RANK
    for earlier in used.unmarked:
        same_hold_out = (
            by_rank and not earlier.fingerprint and earlier.images in (0, len(pack.train))
        )
        if same_hold_out or earlier.fingerprint in (pack.fingerprint, pack.pack.fingerprint):
            continue
        is_held = np.isin(hash_names(val), earlier.held[0] if earlier.held else [])
        similar = _may_be_same_data(earlier, hash_strings(pack.classes), len(pack.train) + len(val))
        if 2 * is_held.sum() > len(val):
            # The run split the same data differently. Keep only the images that it held out too.
            val = val.select(np.flatnonzero(is_held))
        elif similar and pack.val_origin == HELD_OUT:
            raise _unknown_split_error(description)
    return val


def _require_distinct_files(train: ImageSource, val: ImageSource, description: str) -> None:
    """Raise a UsageError if a validation image is the very same file as a training image.

    This can happen through links, through overlapping image lists, or if the folder of one split is
    inside the folder of the other.
    """
    if not (isinstance(train.store, FileStore) and isinstance(val.store, FileStore)):
        return
    assert train.content_hashes is not None and val.content_hashes is not None
    shared = np.intersect1d(
        known_hashes(val.content_hashes), used_images_of(train, hash_all=True).contents
    )
    for content_hash in shared[:1000]:
        for j in np.flatnonzero(train.content_hashes == content_hash)[:PLACEHOLDER_COPIES].tolist():
            val_path = os.path.join(
                val.store.root, val.name(int(np.argmax(val.content_hashes == content_hash)))
            )
            train_path = os.path.join(train.store.root, train.name(j))
            with suppress(OSError):
                if os.path.samefile(val_path, train_path):
                    raise UsageError(
                        f"The splits of {description} share files: {val_path} is the training "
                        f"image {train_path}. Keep each file in one split."
                    )


def is_small(dataset: Dataset) -> bool:
    """Return whether the training split is small enough to hash every image at start-up."""
    return len(dataset.train) <= MAX_FULLY_HASHED


def hash_dataset(dataset: Dataset, index: ListingIndex) -> Dataset:
    """Return `dataset` with a hash of each image's bytes, and one combined hash of them all.

    In a large data set, only a sample of the images is hashed.
    """
    whole, pack = is_small(dataset), dataset.pack
    train, val = (
        with_content_hashes(source, role, index, whole) for role, source in dataset.splits.items()
    )
    hashes = np.concatenate([train.content_hashes, val.content_hashes])  # type: ignore[list-item]
    combined = hashlib.sha256(hashes[hashes != 0].tobytes()).hexdigest()[:32]
    is_held_out = dataset.val_origin == HELD_OUT and not dataset.learns_on_both_splits
    if pack and not (pack.content_hash or pack.is_exact_copy):
        combined = ""  # The pack has neither the hashes nor the bytes of its original images.
    held_out_val = None
    if is_held_out:
        held_out_val = HeldOutImages(
            hash_names(val), known_hashes(val.content_hashes) if whole else None
        )
    return replace(dataset, train=train, val=val, content_hash=combined, held_out_val=held_out_val)


def remove_leaked_validation(
    dataset: Dataset, index: ListingIndex, used: UsedImages, description: str
) -> Dataset:
    """Return `dataset` without the validation images that are copies of training images.

    Validation images are compared with the training split of `dataset`, and with `used`, the hashes
    of images that earlier runs learnt from. If many match, a UsageError is raised instead.
    `dataset` must already be hashed.
    """
    if len(used.contents) and not is_small(dataset):
        dataset = replace(
            dataset, val=with_content_hashes(dataset.val, "val", index, hash_all=True)
        )
    _require_distinct_files(dataset.train, dataset.val, description)
    split_here = dataset.held_out or not dataset.pack
    val = dataset.val if split_here else legacy_safe_pack_validation(dataset, used, description)
    used |= used_images_of(dataset.train, hash_all=is_small(dataset))
    val = remove_leaked(
        val, used, dataset.val_origin == HELD_OUT, f"validation images of {description}"
    )
    return replace(dataset, val=val, fixed_fingerprint=dataset.fingerprint)
