"""Keeps evaluation off the training images of old runs, which saved no hashes of their images.

Such a run's split is reconstructed from other saved facts, such as the class names and the image
count.
"""

import numpy as np

from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.hashing import hash_names
from hvdarts.loaders.sets.held_out import SplitPair, hold_out_by_rank, split_by_mask
from hvdarts.models.provenance import BY_RANK, HELD_OUT, LegacySplitRecord, UsedImages, hash_strings
from hvdarts.utils.errors import UsageError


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
