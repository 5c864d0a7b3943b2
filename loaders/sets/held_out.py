"""Holding images out of the training split, and finding them again later."""

import numpy as np

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.sets.marks import MOST_READ, UNKNOWN, marked, name_marks
from hvdarts.models.provenance import Held
from hvdarts.utils.draws import Purpose, permutation, uniform

Parts = tuple[Source, Source]  # The rest, and those that are held out.


def parts(source: Source, held: np.ndarray) -> Parts:
    return source.select(np.flatnonzero(~held)), source.select(np.flatnonzero(held))


def by_class(source: Source, order: np.ndarray) -> list[np.ndarray]:
    """The indices of each class, as they come in `order`."""
    grouped = order[np.argsort(source.labels[order], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(source.labels))[:-1])


def hold_out(source: Source, fraction: float, level: int = 0) -> Parts:
    """Each image's own name decides, so no other's coming or going moves it, and no --seed.

    Only in a tiny set do neighbours count: a class keeps an image, and some image is held out.
    `level` is 1 for a second share, out of the rest of the first.
    """
    draws = uniform((Purpose.SPLIT, level), name_marks(source), 1)[:, 0]
    held, classes = draws < fraction, by_class(source, np.argsort(draws, kind="stable"))
    last = [members[-1] for members in classes if len(members)]
    held[last] = False
    if not held.any():
        held[[members[0] for members in classes if len(members) > 1]] = True
    return parts(source, held)


def hold_out_by_rank(source: Source, fraction: float) -> Parts:
    """Just that share of each class. One more image draws all anew."""
    held = np.zeros(len(source), bool)
    for members in by_class(source, permutation((Purpose.SPLIT,), len(source))):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return parts(source, held)


def hold_out_again(source: Source, held: Held, index: Index) -> Parts | None:
    """The images that a run held out, even if renamed. None if most are not there."""
    found = np.isin(name_marks(source), held.names)
    if held.contents is not None and len(source) <= 2 * MOST_READ:
        named = marked(source.select(np.flatnonzero(found)), "named", index, whole=True).marks
        same = named is not None and np.isin(named, [*held.contents, UNKNOWN]).all()
        if not (same and found.sum() == len(held.names)):
            found = np.isin(marked(source, "all", index, whole=True).marks, held.contents)  # type: ignore[arg-type]
    return parts(source, found) if 2 * found.sum() > len(held.names) else None
