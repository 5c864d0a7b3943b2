"""Holding images out of data that has no validation split, and knowing them again later."""

import hashlib
import os

import numpy as np

from loaders.files.source import Source
from utils.draws import Purpose, permutation


def _parts(source: Source, held: np.ndarray) -> tuple[Source, Source]:
    return source.select(np.flatnonzero(~held)), source.select(np.flatnonzero(held))


def by_class(source: Source, order: np.ndarray) -> list[np.ndarray]:
    """The indices of each class, as they come in `order`."""
    grouped = order[np.argsort(source.labels[order], kind="stable")]
    return np.split(grouped, np.cumsum(np.bincount(source.labels))[:-1])


def hold_out(source: Source, fraction: float) -> tuple[Source, Source]:
    """Split each class. The split ignores --seed, so that runs of other seeds are comparable."""
    held = np.zeros(len(source), bool)
    for members in by_class(source, permutation((Purpose.SPLIT,), len(source))):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return _parts(source, held)


def marks(source: Source) -> np.ndarray:
    """A number for each image's name, which no other image's coming or going changes."""
    names = (os.fsencode(source.name(i)) for i in range(len(source)))
    digests = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<i8").copy()


def hold_out_again(source: Source, held_marks: np.ndarray) -> tuple[Source, Source] | None:
    """Hold out the images that a run did. None if most are not there: this is other data."""
    held = np.isin(marks(source), held_marks)
    return _parts(source, held) if 2 * held.sum() > len(held_marks) else None
