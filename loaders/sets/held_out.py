"""Holds images out of the training split for validation, and finds the same images again later."""

import numpy as np

from hvdarts.loaders.files.content_hashes import UNKNOWN_HASH
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.sets.hashing import (
    MAX_FULLY_HASHED,
    content_hashes,
    hash_names,
    is_among,
    with_hashes,
)
from hvdarts.models.provenance import HeldOutImages
from hvdarts.utils.rng import Purpose, permutation, uniform

SplitPair = tuple[ImageSource, ImageSource]  # The remaining images, and the held-out images.


def split_by_mask(source: ImageSource, mask: np.ndarray) -> SplitPair:
    """Split `source` in two: the images where `mask` is false, and those where it is true."""
    return source.select(np.flatnonzero(~mask)), source.select(np.flatnonzero(mask))


def indices_by_class(source: ImageSource, order: np.ndarray) -> list[np.ndarray]:
    """Group the images of `source` by class, and return one array of image indices for each class.

    `order` is a permutation of all the image indices. Each array keeps that order.
    """
    grouped = order[np.argsort(source.labels[order], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(source.labels))[:-1])


def hold_out_by_name(source: ImageSource, fraction: float, level: int = 0) -> SplitPair:
    """Hold out about `fraction` of the images. Return the remaining and the held-out images.

    Each image is assigned by a hash of its file name, regardless of --seed. Adding images therefore
    does not reassign the existing images, except in tiny data sets. `level` salts the hash: pass 1
    to hold out a second set from the images that remain.
    """
    randoms = uniform((Purpose.SPLIT, level), hash_names(source), 1)[:, 0]
    held, classes = randoms < fraction, indices_by_class(source, np.argsort(randoms, kind="stable"))
    # Two exceptions matter in tiny sets: every class keeps at least one image, and at least one
    # image is held out if any class has two.
    last = [members[-1] for members in classes if len(members)]
    held[last] = False
    if not held.any():
        held[[members[0] for members in classes if len(members) > 1]] = True
    return split_by_mask(source, held)


def hold_out_by_rank(source: ImageSource, fraction: float) -> SplitPair:
    """Hold out `fraction` of each class. Return the remaining and the held-out images.

    The images are shuffled with a fixed seed, and the first ones of each class are held out. The
    shuffle depends on the number of images, so adding one image changes the whole selection.
    """
    held = np.zeros(len(source), bool)
    for members in indices_by_class(source, permutation((Purpose.SPLIT,), len(source))):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return split_by_mask(source, held)


def find_held_out(
    source: ImageSource, held: HeldOutImages, index: ListingIndex
) -> SplitPair | None:
    """Split `source` as an earlier run did. Return the remaining and the held-out images.

    `held` has hashes of the images which that run held out. The images are found by file name or,
    in a small data set, by content. Returns None if half or more of them are missing from `source`.
    """
    is_held = np.isin(hash_names(source), held.names)
    if held.contents is not None and len(source) <= 2 * MAX_FULLY_HASHED:
        named = with_hashes(source.select(np.flatnonzero(is_held)), "named", index)
        unchanged = is_among(named, held.contents) | (content_hashes(named) == UNKNOWN_HASH)
        if not (unchanged.all() and len(named) == len(held.names)):
            is_held = is_among(with_hashes(source, "all", index), held.contents)
    return split_by_mask(source, is_held) if 2 * is_held.sum() > len(held.names) else None
