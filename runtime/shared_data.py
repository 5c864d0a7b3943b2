"""Opens the data set on every rank, and checks that all ranks see the same data."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import TypeVar, cast

from hvdarts.config.options import DataOptions, SharedOptions, TrainOptions
from hvdarts.config.resolve import DataTraits
from hvdarts.exchange.world import World
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.labels.classes import is_imagenet
from hvdarts.loaders.sets.datasets import TaskSplitter, open_dataset, small_image_size
from hvdarts.loaders.sets.detection import SAMPLE_DATA, DataPaths
from hvdarts.loaders.sets.hashing import spot_check_hash
from hvdarts.models.provenance import Provenance, UsedImages
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.rank_errors import synchronised_errors
from hvdarts.utils.options import flag_name, format_value

T = TypeVar("T")


def data_paths(options: DataOptions) -> DataPaths:
    """Return the data set paths in `options`, or the path of the bundled sample if none is set."""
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
        options.group_by,
        save_index=getattr(options, "dry_run", None) is None,
    )
    if str(paths):
        return paths
    return replace(paths, data=str(SAMPLE_DATA), val_labels=None, class_order=None)


def data_flags(options: SharedOptions) -> list[str]:
    """Return the command-line arguments that make another hvdarts command read the same data.

    An example is ["--data", "/imagenet"]. The --operations flag is included too, if it is set.
    """
    names = [field.name for field in fields(DataPaths) if hasattr(options, field.name)]
    chosen = {name: getattr(options, name) for name in (*names, "operations")}
    changed = {
        name: value for name, value in chosen.items() if value != getattr(TrainOptions, name)
    }
    return [
        argument
        for name, value in changed.items()
        for argument in (flag_name(name), format_value(value))
    ]


def open_on_all_ranks(
    world: World, paths: DataPaths, read: Callable[[DataPaths, ListingIndex], T]
) -> T:
    """Open the data at `paths` by calling `read` on every rank, and return this rank's result.

    Rank 0 goes first and shares its file listing, so that the other ranks need not scan every
    folder.
    """
    index = paths.index() if world.is_main else None
    with synchronised_errors(world):
        main_result = index and read(paths, index)
    entries = world.broadcast(index.entries if index else None)
    with synchronised_errors(world):
        return cast(T, main_result) if world.is_main else read(paths, paths.index(entries))


def require_same_data(world: World, paths: DataPaths, dataset: Dataset, summary: str) -> None:
    """Raise an error on every rank if the ranks see different file names, labels or pixels."""
    pixel_hash = world.size > 1 and not dataset.needs_pack and spot_check_hash(dataset.train)
    ranks = world.gather(((dataset.fingerprint, pixel_hash), summary))
    main_hashes, main_summary = ranks[0]
    for rank, (hashes, rank_summary) in enumerate(ranks):
        if hashes != main_hashes:
            raise SharedError(
                f"{paths} differs between ranks in its file names, labels or pixels: rank 0 sees "
                f"{main_summary}, rank {rank} sees {rank_summary}. "
                "Copy the same data to every machine."
            )


def open_shared_dataset(
    world: World,
    options: DataOptions,
    run: Provenance | None = None,
    seen: UsedImages = UsedImages(),
    use: TaskSplitter | None = None,
) -> Dataset:
    """Open and return the data set, and check that every rank sees the same images.

    All ranks must call this with the same arguments.

    - `run` is the saved training/validation split of a run that is being resumed.
    - `seen` identifies images to keep out of validation, because earlier runs trained on them.
    - `use` divides the training images into the two sets that an architecture search needs.
    """
    paths = replace(data_paths(options), training_only=use is not None)
    dataset = open_on_all_ranks(
        world, paths, partial(open_dataset, run=run, used=seen, task_splitter=use)
    )
    require_same_data(world, paths, dataset, dataset.summary)
    return dataset


def dataset_traits(dataset: Dataset) -> DataTraits:
    """Return the properties of a data set that option defaults depend on, such as image size."""
    size, imagenet = small_image_size(dataset.train), is_imagenet(dataset.val)
    classes, all_classes = len(dataset.classes), len(dataset.all_classes or dataset.classes)
    small_size, images = size and max(size), len(dataset.train)
    return DataTraits(small_size, dataset.mirror, imagenet, classes, all_classes, images)
