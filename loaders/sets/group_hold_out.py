"""Holds related images out together: those of one group, and copies of one file.

A set of images that must stay together is called a unit here. An unrelated image is its own unit.
"""

from dataclasses import dataclass

import numpy as np

from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.groups import NO_GROUP, count_groups
from hvdarts.loaders.sets.hashing import content_hashes, hash_names, photo_hashes, repeated_hashes
from hvdarts.loaders.sets.held_out import (
    SplitPair,
    hold_out_by_name,
    hold_out_by_rank,
    split_by_mask,
)
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.rng import Purpose, uniform


def _copied_images(source: ImageSource) -> np.ndarray:
    """Return the indices of the images that have a copy in `source`, or none if it is unhashed."""
    if source.hashes is None:
        return np.zeros(0, np.int64)
    hashes = content_hashes(source)
    repeated = np.flatnonzero(np.isin(hashes, repeated_hashes(hashes)))
    return repeated[np.isin(hashes[repeated], photo_hashes(source.select(repeated)))]


def without_copies(source: ImageSource) -> ImageSource:
    """Return `source` with only the first of each set of identical files, if it is hashed."""
    copied = _copied_images(source)
    if not len(copied):
        return source
    first = np.unique(content_hashes(source)[copied], return_index=True)[1]
    return source.select(np.delete(np.arange(len(source)), np.delete(copied, first)))


def _unit_keys(source: ImageSource) -> np.ndarray | None:
    """Return a number for each image that is equal within a unit, or None if no two are related.

    The number is a hash of a group or of a file name, so it does not depend on unrelated images.
    """
    copied = _copied_images(source)
    if source.groups is None and not len(copied):
        return None
    keys = hash_names(source)
    if source.groups is not None:
        keys = np.where(source.groups == NO_GROUP, keys, source.groups)
    if not len(copied):
        return keys
    from scipy.sparse import coo_array  # It takes half a second to import.
    from scipy.sparse.csgraph import connected_components

    # Copies may link several groups. Each set of linked keys takes the smallest of them.
    distinct, nodes = np.unique(keys, return_inverse=True)
    _, first, file_of = np.unique(
        content_hashes(source)[copied], return_index=True, return_inverse=True
    )
    links = nodes[copied], nodes[copied[first[file_of]]]
    graph = coo_array((np.ones(len(copied)), links), (len(distinct), len(distinct)))
    components = connected_components(graph, directed=False)[1]
    smallest = np.unique(components, return_index=True)[1]
    return distinct[smallest[components[nodes]]]


@dataclass(frozen=True)
class _Units:
    """The units of a split, with the number of images that each has in each class."""

    of_image: np.ndarray  # Each image's unit.
    randoms: np.ndarray  # A number from 0 to 1 for each unit, which decides whether it is held out.
    # These three have an entry for each class of each unit, sorted by unit.
    units: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, source: ImageSource, keys: np.ndarray, level: int) -> "_Units":
        distinct, of_image = np.unique(keys, return_inverse=True)
        class_count = len(source.classes)
        pairs, counts = np.unique(of_image * class_count + source.labels, return_counts=True)
        randoms = uniform((Purpose.SPLIT, level), distinct, 1)[:, 0]
        return cls(of_image, randoms, pairs // class_count, pairs % class_count, counts)

    def dominant(self) -> np.ndarray:
        """Return whether each unit has more than half of the images of some class."""
        has_most = 2 * self.counts > np.bincount(self.classes, self.counts)[self.classes]
        return np.bincount(self.units, has_most) > 0

    def by_class(self) -> list[np.ndarray]:
        """Return the units of each class, in the order in which they are held out."""
        order = np.lexsort((self.randoms[self.units], self.dominant()[self.units], self.classes))
        return np.split(self.units[order], np.cumsum(np.bincount(self.classes))[:-1])

    def classes_of(self, unit: int) -> np.ndarray:
        return self.classes[slice(*np.searchsorted(self.units, [unit, unit + 1]))]


def _with_each_class_on_both_sides(units: _Units, held: np.ndarray, always: bool) -> np.ndarray:
    """Return the mask of held-out units `held`, changed so that every class keeps a unit.

    If `always` is true or nothing is held out, every class that can spare a unit also gives one.
    """
    held, by_class = held.copy(), units.by_class()
    for members in by_class:
        if len(members) and held[members].all():
            held[members[-1]] = False
    if held.any() and not always:
        return held

    def can_spare(unit: int) -> bool:
        return all((~held[by_class[label]]).sum() > 1 for label in units.classes_of(unit))

    for members in by_class:
        spare = None if held[members].any() else next(filter(can_spare, members.tolist()), None)
        if spare is not None:
            held[spare] = True
    return held


def hold_out_by_group(source: ImageSource, fraction: float, level: int = 0) -> SplitPair:
    """Hold out about `fraction` of the units. Return the remaining and the held-out images.

    As in `hold_out_by_name`, a hash decides for each unit, and `level` salts that hash. Copies are
    found only if `source` is hashed.
    """
    keys = _unit_keys(source)
    if keys is None:
        return hold_out_by_name(source, fraction, level)
    units = _Units.of(source, keys, level)
    held = (units.randoms < fraction) & ~units.dominant()
    held = _with_each_class_on_both_sides(units, held, always=source.groups is not None)
    return split_by_mask(source, held[units.of_image])


def divide_by_group(source: ImageSource, fraction: float) -> SplitPair:
    """Hold out whole units, to come close to `fraction` of each class, as a search's parts need.

    Return the remaining and the held-out images. Copies are found only if `source` is hashed.
    """
    keys = _unit_keys(source)
    if keys is None:
        return hold_out_by_rank(source, fraction)
    units = _Units.of(source, keys, level=2)
    sizes = np.bincount(units.of_image)
    held, is_decided = np.zeros(len(sizes), bool), np.zeros(len(sizes), bool)
    for members in units.by_class():
        members = members[~is_decided[members]]  # A unit with several classes goes with the first.
        midpoints = np.cumsum(sizes[members]) - sizes[members] / 2
        held[members], is_decided[members] = midpoints < fraction * sizes[members].sum(), True
    held = _with_each_class_on_both_sides(units, held, always=True)
    return split_by_mask(source, held[units.of_image])


def require_enough_groups(rest: ImageSource, held: ImageSource) -> None:
    """Raise a UsageError if a class has no held-out images because it has too few groups."""
    if rest.groups is None:
        return
    grouped = np.bincount(rest.labels[rest.groups != NO_GROUP], minlength=len(rest.classes))
    held_out = np.bincount(held.labels, minlength=len(rest.classes))
    labels = np.flatnonzero((grouped > 1) & (held_out == 0)).tolist()
    lacking = [rest.classes[label] for label in labels]
    if lacking:
        raise UsageError(
            f"Related images are held out together, here grouped by {rest.grouped_by}, and these "
            f"classes have too few groups to divide: {join_first(lacking)}. Add images of other "
            "groups, or name finer groups with --group-by. If the images of a group are not "
            "related, pass --group-by none."
        )


def describe_groups(dataset: Dataset) -> list[str]:
    """Return a line for the plan that says how images are grouped, or [] if they are not."""
    train, val = dataset.train, dataset.val
    if train.groups is None:
        return []
    uses = ("the weights", "α") if dataset.learns_on_both_splits else ("training", "validation")
    line = (
        f"Groups: {count_groups(train):,} for {uses[0]} and {count_groups(val):,} for {uses[1]}, "
        f"by {train.grouped_by}"
    )
    alone = int(np.sum(train.groups == NO_GROUP))
    return [f"{line}; {alone:,} training images are in no group" if alone else line]
