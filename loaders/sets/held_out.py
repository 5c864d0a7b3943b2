"""Holds images out of the training split for validation, and finds the same images again later."""

import numpy as np

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.sets.marks import MOST_READ, UNKNOWN, marked, name_marks
from hvdarts.models.provenance import Held
from hvdarts.utils.draws import Purpose, permutation, uniform

Parts = tuple[Source, Source]  # The remaining images, and the held-out images.


def parts(source: Source, mask: np.ndarray) -> Parts:
    """Split `source` in two: the images where `mask` is false, and those where it is true."""
    return source.select(np.flatnonzero(~mask)), source.select(np.flatnonzero(mask))


def by_class(source: Source, order: np.ndarray) -> list[np.ndarray]:
    """Return the image indices of each class, in the order in which they occur in `order`."""
    grouped = order[np.argsort(source.labels[order], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(source.labels))[:-1])


def hold_out(source: Source, fraction: float, level: int = 0) -> Parts:
    """Hold out about `fraction` of the images, and return the remaining and the held-out images.

    A hash of each image's name decides, so the choice depends neither on --seed nor on which other
    images exist. The exceptions arise in tiny sets: every class keeps at least one image, and at
    least one image is held out if any class has two. Pass `level` 1 for a second, independent
    hold-out from the remaining images.
    """
    randoms = uniform((Purpose.SPLIT, level), name_marks(source), 1)[:, 0]
    held, classes = randoms < fraction, by_class(source, np.argsort(randoms, kind="stable"))
    last = [members[-1] for members in classes if len(members)]
    held[last] = False
    if not held.any():
        held[[members[0] for members in classes if len(members) > 1]] = True
    return parts(source, held)


def hold_out_by_rank(source: Source, fraction: float) -> Parts:
    """Hold out `fraction` of each class, and return the remaining and the held-out images.

    The first images of each class in a fixed shuffle are held out. The share is as exact as
    rounding allows, but adding a single image changes the whole selection.
    """
    held = np.zeros(len(source), bool)
    for members in by_class(source, permutation((Purpose.SPLIT,), len(source))):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return parts(source, held)


def hold_out_again(source: Source, held: Held, index: Index) -> Parts | None:
    """Find the images that a run held out, and return the remaining and the held-out images.

    Images are matched by name or, in a small set, by content if they were renamed or changed.
    Returns None unless more than half of the held-out images are found.
    """
    is_held = np.isin(name_marks(source), held.names)
    if held.contents is not None and len(source) <= 2 * MOST_READ:
        hashes = marked(source.select(np.flatnonzero(is_held)), "named", index, whole=True).marks
        unchanged = hashes is not None and np.isin(hashes, [*held.contents, UNKNOWN]).all()
        if not (unchanged and is_held.sum() == len(held.names)):
            hashes = marked(source, "all", index, whole=True).marks
            assert hashes is not None
            is_held = np.isin(hashes, held.contents)
    return parts(source, is_held) if 2 * is_held.sum() > len(held.names) else None
