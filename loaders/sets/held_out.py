"""Holds images out of the training split for validation, and finds the same images again later."""

import numpy as np

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.sets.hashing import (
    MAX_FULLY_HASHED,
    UNKNOWN_HASH,
    hash_names,
    with_content_hashes,
)
from hvdarts.models.provenance import HeldOutImages
from hvdarts.utils.rng import Purpose, permutation, uniform

SplitPair = tuple[ImageSource, ImageSource]  # The remaining images, and the held-out images.


def split_by_mask(source: ImageSource, mask: np.ndarray) -> SplitPair:
    """Split `source` in two: the images where `mask` is false, and those where it is true."""
    return source.select(np.flatnonzero(~mask)), source.select(np.flatnonzero(mask))


def indices_by_class(source: ImageSource, order: np.ndarray) -> list[np.ndarray]:
    """Return the image indices of each class, in the order in which they occur in `order`."""
    grouped = order[np.argsort(source.labels[order], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(source.labels))[:-1])


def hold_out_by_name(source: ImageSource, fraction: float, level: int = 0) -> SplitPair:
    """Hold out about `fraction` of the images, and return the remaining and the held-out images.

    A hash of each image's name decides, so the choice depends neither on --seed nor on which other
    images exist. The exceptions arise in tiny sets: every class keeps at least one image, and at
    least one image is held out if any class has two. Pass `level` 1 for a second, independent
    hold-out from the remaining images.
    """
    randoms = uniform((Purpose.SPLIT, level), hash_names(source), 1)[:, 0]
    held, classes = randoms < fraction, indices_by_class(source, np.argsort(randoms, kind="stable"))
    last = [members[-1] for members in classes if len(members)]
    held[last] = False
    if not held.any():
        held[[members[0] for members in classes if len(members) > 1]] = True
    return split_by_mask(source, held)


def hold_out_by_rank(source: ImageSource, fraction: float) -> SplitPair:
    """Hold out `fraction` of each class, and return the remaining and the held-out images.

    The first images of each class in a fixed shuffle are held out. The share is as exact as
    rounding allows, but adding a single image changes the whole selection.
    """
    held = np.zeros(len(source), bool)
    for members in indices_by_class(source, permutation((Purpose.SPLIT,), len(source))):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return split_by_mask(source, held)


def find_held_out(
    source: ImageSource, held: HeldOutImages, index: ListingIndex
) -> SplitPair | None:
    """Find the images that a run held out, and return the remaining and the held-out images.

    Images are matched by name or, in a small set, by content if they were renamed or changed.
    Returns None unless more than half of the held-out images are found.
    """
    is_held = np.isin(hash_names(source), held.names)
    if held.contents is not None and len(source) <= 2 * MAX_FULLY_HASHED:
        hashes = with_content_hashes(
            source.select(np.flatnonzero(is_held)), "named", index, hash_all=True
        ).content_hashes
        unchanged = hashes is not None and np.isin(hashes, [*held.contents, UNKNOWN_HASH]).all()
        if not (unchanged and is_held.sum() == len(held.names)):
            hashes = with_content_hashes(source, "all", index, hash_all=True).content_hashes
            assert hashes is not None
            is_held = np.isin(hashes, held.contents)
    return split_by_mask(source, is_held) if 2 * is_held.sum() > len(held.names) else None
