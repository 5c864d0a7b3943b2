"""Selects subsets of a data set for --classes and --train-fraction, independently of --seed."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import Dataset, ImageSource, NameList, is_number
from hvdarts.loaders.labels.class_lists import read_class_list
from hvdarts.loaders.sets.hashing import hash_names
from hvdarts.loaders.sets.held_out import indices_by_class
from hvdarts.models.errors import WarningText
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.rng import Purpose, permutation


def choose_classes(wanted: str, source: ImageSource) -> list[str]:
    """Return the classes of `source` that --classes selects, in their original order.

    `wanted` is the flag's value: the path of a file of class names, or a number N. A number selects
    the first N classes after a shuffle with a fixed seed, so raising N only adds classes.
    """
    classes, used = source.classes, set(source.used_classes())
    if is_number(wanted):
        if not 2 <= int(wanted) <= len(used):
            raise UsageError(
                f"--classes {wanted} must be from 2 to {len(used):,}, the number of classes in "
                "the data."
            )
        shuffled = (classes[i] for i in permutation((Purpose.CLASSES,), len(classes)))
        chosen = set([name for name in shuffled if name in used][: int(wanted)])
    elif not os.path.exists(wanted):
        raise UsageError(
            f"--classes {wanted} is not a whole number, and no such file exists. Give a number "
            "of classes, or a file with a class on each line."
        )
    else:
        chosen = read_class_list(Path(wanted), classes)
        if len(chosen) < 2:
            raise UsageError(
                f"--classes {wanted} lists fewer than 2 classes. Put one on each line."
            )
    return [name for name in classes if name in chosen]


def select_classes(source: ImageSource, classes: Sequence[str]) -> ImageSource:
    """Return only the images of `classes`, relabelled so that their labels index into `classes`."""
    source = source.relabel(classes)
    return source.select(np.flatnonzero(source.labels >= 0))


def select_fraction(source: ImageSource, fraction: float) -> ImageSource:
    """Return `fraction` of the images of each class, and at least one image of each.

    The images for a smaller fraction are a subset of those for a larger fraction.
    """
    groups = indices_by_class(source, np.argsort(hash_names(source), kind="stable"))
    kept = [members[: max(1, round(fraction * len(members)))] for members in groups]
    return source.select(np.sort(np.concatenate(kept)))


def _select_stored_classes(train: ImageSource, wanted: str, stored: Sequence[str]) -> ImageSource:
    """Return the images of `train` whose class is in `stored`, the class list of a resumed run.

    `wanted` is the value of --classes. If it names a file that now lists other classes, the result
    carries a warning for the user.
    """
    with suppress(UsageError):
        if not is_number(wanted) and choose_classes(wanted, train) != list(stored):
            train = train.with_notes(
                WarningText(
                    f"--classes {wanted} now lists other classes. The run keeps the classes that "
                    "it started with."
                )
            )
    return select_classes(train, stored)


def with_class_subset(dataset: Dataset, wanted: str, stored: Sequence[str] | None) -> Dataset:
    """Return `dataset` with both splits restricted to the classes that --classes selects.

    `wanted` is the flag's value: a number of classes, or a file that lists them. For a resumed run,
    `stored` has the classes that the run started with. They override `wanted`, because the file may
    have changed.
    """
    if stored:
        train = _select_stored_classes(dataset.train, wanted, stored)
    else:
        train = select_classes(dataset.train, choose_classes(wanted, dataset.train))
    empty = sorted(set(train.classes) - set(train.used_classes()))
    if empty:
        raise UsageError(
            f"--classes {wanted} includes {join_first(empty)}, for which the data has no training "
            "images. Add some, or start a run with other classes."
        )
    val = select_classes(dataset.val, train.classes)
    if not len(val):
        raise UsageError(f"--classes {wanted} leaves no validation images. Choose other classes.")
    layout = f"{dataset.layout}, {len(train.classes):,} of its {len(dataset.classes):,} classes"
    return replace(dataset, layout=layout, train=train, val=val, all_classes=dataset.classes)


def with_train_fraction(dataset: Dataset, fraction: float) -> Dataset:
    """Restrict the training split to `fraction` of each class, as --train-fraction asks."""
    layout = f"{dataset.layout}, training on {100 * fraction:g}% of each class"
    return replace(dataset, layout=layout, train=select_fraction(dataset.train, fraction))


def with_subset_fingerprint(dataset: Dataset) -> Dataset:
    """Return `dataset` with a new fingerprint: a hash of its classes, file names and labels.

    Only the images that remain after --classes or --train-fraction are hashed.
    """
    # A subset thus has the same hash whether it comes from the original files or from a pack.
    hasher = hashlib.sha256(NameList.from_strings(dataset.classes).block)
    for source in dataset.splits.values():
        hasher.update(NameList.from_strings(map(source.name, range(len(source)))).block)
        hasher.update(source.labels.astype("<i8").tobytes())
    return replace(dataset, fixed_fingerprint=hasher.hexdigest()[:32])
