"""Some of a data set's classes, and a share of its training images. --seed plays no part."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import Dataset, Names, Source, is_number
from hvdarts.loaders.labels.class_lists import listed_classes
from hvdarts.loaders.sets.held_out import by_class
from hvdarts.loaders.sets.marks import name_marks
from hvdarts.models.errors import Caution
from hvdarts.utils.draws import Purpose, permutation
from hvdarts.utils.errors import UsageError, some


def choose_classes(wanted: str, source: Source) -> list[str]:
    """Those that --classes means, in the data's order. A lower number gives some of a higher's."""
    classes, used = source.classes, set(source.used_classes())
    if is_number(wanted):
        if not 2 <= int(wanted) <= len(used):
            raise UsageError(
                f"--classes {wanted} must be from 2 to {len(used):,}, the number of classes in "
                "the data."
            )
        drawn = (classes[i] for i in permutation((Purpose.CLASSES,), len(classes)))
        chosen = set([name for name in drawn if name in used][: int(wanted)])
    elif not os.path.exists(wanted):
        raise UsageError(
            f"--classes {wanted} is no whole number, and no such file exists. Give a number of "
            "classes, or a file with a class on each line."
        )
    elif len(chosen := listed_classes(Path(wanted), classes)) < 2:
        raise UsageError(f"--classes {wanted} lists fewer than 2 classes. Put one on each line.")
    return [name for name in classes if name in chosen]


def of_classes(source: Source, classes: Sequence[str]) -> Source:
    source = source.relabel(classes)
    return source.select(np.flatnonzero(source.labels >= 0))


def share_of(source: Source, fraction: float) -> Source:
    """Of each class, and at least one image. A lower share gives some of a higher's images."""
    groups = by_class(source, np.argsort(name_marks(source), kind="stable"))
    kept = [members[: max(1, round(fraction * len(members)))] for members in groups]
    return source.select(np.sort(np.concatenate(kept)))


def _as_in_the_run(train: Source, wanted: str, stored: Sequence[str]) -> Source:
    with suppress(UsageError):
        if not is_number(wanted) and choose_classes(wanted, train) != list(stored):
            train = train.noting(
                Caution(f"--classes {wanted} now lists other classes. The run keeps its own.")
            )
    return of_classes(train, stored)


def with_classes(dataset: Dataset, wanted: str, stored: Sequence[str] | None) -> Dataset:
    """The classes that a run has `stored` stay, whatever has become of its file."""
    if stored:
        train = _as_in_the_run(dataset.train, wanted, stored)
    else:
        train = of_classes(dataset.train, choose_classes(wanted, dataset.train))
    if empty := sorted(set(train.classes) - set(train.used_classes())):
        raise UsageError(
            f"--classes {wanted} takes {some(empty)}, of which the data has no training images. "
            "Add some, or start a run with other classes."
        )
    if not len(val := of_classes(dataset.val, train.classes)):
        raise UsageError(f"--classes {wanted} leaves no validation images. Choose other classes.")
    layout = f"{dataset.layout}, {len(train.classes):,} of its {len(dataset.classes):,} classes"
    return replace(dataset, layout=layout, train=train, val=val, all_classes=dataset.classes)


def with_share(dataset: Dataset, fraction: float) -> Dataset:
    layout = f"{dataset.layout}, training on {100 * fraction:g}% of each class"
    return replace(dataset, layout=layout, train=share_of(dataset.train, fraction))


def known_by_its_images(dataset: Dataset) -> Dataset:
    """With a fingerprint of the images in use alone, which a pack of the whole data gives too."""
    digest = hashlib.sha256(Names.of(dataset.classes).block)
    for source in dataset.splits.values():
        digest.update(Names.of(map(source.name, range(len(source)))).block)
        digest.update(source.labels.astype("<i8").tobytes())
    return replace(dataset, identity=digest.hexdigest()[:32])
