"""Opening the same data on every rank."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import TypeVar, cast

from config.options import DataOptions, Options, SharedOptions
from config.resolve import DataTraits
from config.search import SearchOptions
from exchange.world import World
from loaders.files.index import Index
from loaders.files.source import Dataset
from loaders.labels.classes import is_imagenet
from loaders.sets.datasets import SAMPLE, DataPaths, TrainedOn, open_dataset, small_image_size
from runtime.exits import SharedError
from runtime.together import on_every_rank
from utils.options import flag_name, shown

T = TypeVar("T")


def data_paths(options: DataOptions) -> DataPaths:
    paths = DataPaths(
        options.data,
        options.train_dir,
        options.val_dir,
        options.val_labels,
        options.val_fraction,
        options.class_folders,
        options.class_order,
        options.classes,
        options.train_fraction,
        options.val_from_train,
        options.encoding,
        training_only=isinstance(options, SearchOptions),
        remember=getattr(options, "dry_run", None) is None,
    )
    return (
        paths if str(paths) else replace(paths, data=str(SAMPLE), val_labels=None, class_order=None)
    )


def data_flags(options: SharedOptions) -> list[str]:
    """The words with which another command reads the same images, with the same operations."""
    names = [field.name for field in fields(DataPaths) if hasattr(options, field.name)]
    chosen = {name: getattr(options, name) for name in (*names, "operations")}
    changed = {name: value for name, value in chosen.items() if value != getattr(Options, name)}
    return [word for name, value in changed.items() for word in (flag_name(name), shown(value))]


def open_everywhere(world: World, paths: DataPaths, read: Callable[[DataPaths, Index], T]) -> T:
    """Rank 0 scans. The others reuse its listing wherever their own folders match it."""
    index = paths.index() if world.leads else None
    with on_every_rank(world):
        first = index and read(paths, index)
    entries = world.broadcast(index.entries if index else None)
    with on_every_rank(world):
        return cast(T, first) if world.leads else read(paths, paths.index(entries))


def require_same(world: World, paths: DataPaths, fingerprint: str, summary: str) -> None:
    found = world.gather((fingerprint, summary))
    for rank, (other, other_summary) in enumerate(found):
        if other != found[0][0]:
            raise SharedError(
                f"{paths} differs between ranks in its file names or labels: rank 0 sees "
                f"{found[0][1]}, rank {rank} sees {other_summary}. "
                "Copy the same data to every machine."
            )


def open_shared_dataset(
    world: World, options: DataOptions, trained_on: TrainedOn | None = None
) -> Dataset:
    """`trained_on` is the data of the run that is resumed, the same on every rank."""
    paths = data_paths(options)
    dataset = open_everywhere(world, paths, partial(open_dataset, trained_on=trained_on))
    require_same(world, paths, dataset.fingerprint, dataset.summary)
    return dataset


def traits_of(dataset: Dataset) -> DataTraits:
    side = small_image_size(dataset.train)
    return DataTraits(side, dataset.mirror, is_imagenet(dataset.val), len(dataset.classes))
