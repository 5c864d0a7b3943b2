"""Which images a checkpoint is scored on: a split, as its run divided and narrowed the data."""

from contextlib import suppress

import numpy as np

from loaders.files.index import Index
from loaders.files.source import SPLIT_NAMES, Source
from loaders.labels.classes import are_indices, match_classes
from loaders.sets.datasets import (
    DataPaths,
    TrainedOn,
    open_dataset,
    open_test,
    open_training,
    open_validation,
)
from loaders.sets.held_out import marks
from loaders.sets.subsets import of_classes
from utils.errors import UsageError

Scored = tuple[Source, bool]  # With whether it comes from the run's own data, since changed.


def _training(paths: DataPaths, index: Index, run: TrainedOn | None) -> Scored:
    if run is None and not paths.narrowed:
        return open_training(paths, index), False
    dataset = open_dataset(paths, index, run)
    if run is None or dataset.fingerprint == run.fingerprint:
        return dataset.train, False
    note = f"warning: {paths} is not the data of the run as it was, so it trained on other images."
    return dataset.train.noting(note), True


def _validation(paths: DataPaths, index: Index, run: TrainedOn | None) -> Scored:
    if run is None and paths.val_from_train:
        return open_dataset(paths, index).val, False
    if run is None or run.held_out is None or not paths.narrowed:
        return open_validation(paths, index, run)
    with suppress(UsageError):  # Other data need have no training images.
        dataset = open_dataset(paths, index, run)
        if dataset.fingerprint == run.fingerprint:
            return dataset.val, False
        if dataset.held_out and np.isin(marks(dataset.val), run.held_out).all():
            return dataset.val.noting(
                f"warning: {paths} has changed since the run. Only the {len(dataset.val):,} "
                "images that the run held out are scored."
            ), True
    source, changed = open_validation(paths, index, run)
    note = f"The run validated on held-out training images, which {paths} lacks; these are others."
    return source.noting(*[note] * bool(paths.val_from_train)), changed


def _of_the_run(source: Source, split: str, paths: DataPaths, run: TrainedOn) -> Source:
    if not (run.classes and run.all_classes):
        return source
    # Numbers count the classes of the whole data, unless there are just as many as the run has.
    numbered = are_indices(source.classes) and not are_indices(run.all_classes)
    if list(source.classes) == run.classes or (
        numbered and len(source.classes) == len(run.classes)
    ):
        return source
    whole = match_classes(source, run.all_classes, "the run's data lacked", SPLIT_NAMES[split])
    if not len(kept := of_classes(whole, run.classes)):
        raise UsageError(f"{paths} has no images of the run's classes. Give data that has some.")
    return kept


def open_split(split: str, paths: DataPaths, index: Index, run: TrainedOn | None) -> Scored:
    read = {"train": _training, "val": _validation, "test": open_test}[split]
    source, changed = read(paths, index, run)
    return _of_the_run(source, split, paths, run) if run else source, changed
