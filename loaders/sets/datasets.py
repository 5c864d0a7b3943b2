"""From the splits that were found to the images that a run trains and validates on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hvdarts.loaders.files.decode import open_image
from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import Dataset, FileStore, Source
from hvdarts.loaders.labels.classes import are_indices, match_classes
from hvdarts.loaders.sets.finding import (
    DataPaths,
    other_readings,
    reading,
    require_decoders,
    require_no_stray_split,
    training_images,
    unused_predictions,
)
from hvdarts.loaders.sets.held_out import Parts, hold_out, hold_out_again, hold_out_by_rank
from hvdarts.loaders.sets.layouts.base import Found
from hvdarts.loaders.sets.marks import MOST_READ, known, marked, name_marks
from hvdarts.loaders.sets.record import data_changes
from hvdarts.loaders.sets.subsets import known_by_its_images, with_classes, with_share
from hvdarts.loaders.sets.unseen import as_held_before, kept_apart, with_marks
from hvdarts.models.provenance import BY_NAME, BY_RANK, HELD_OUT, READING, Held, Provenance, Seen
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.text import encoded_as

LARGEST_SMALL_IMAGE = 64
Use = Callable[[Dataset], Dataset]  # Makes a task's own two parts of the training images.


@dataclass(frozen=True)
class Division:
    """How the data is divided: by a rule, or as was done before."""

    rule: int = BY_NAME
    seen: Seen = Seen()  # By the search of the cell, and the run that is fine-tuned.
    val: Held | None = None
    test: Held | None = None
    classes: list[str] | None = None
    use: Use | None = None


def _held_out(
    source: Source, share: float, level: int, held: Held | None, how: Division, index: Index
) -> Parts:
    if held and (again := hold_out_again(source, held, index)):
        return again
    if how.rule == BY_RANK:
        return hold_out_by_rank(source, share)
    return as_held_before(source, level, how.seen, "The data") or hold_out(source, share, level)


def _as_it_lies(
    found: Found, train: Source, paths: DataPaths, split: Callable[[Source, float], Parts]
) -> Dataset:
    layout, origin = found.layout, found.val_origin if found.val else HELD_OUT
    if found.val is None:
        train, val = split(train, paths.val_fraction)
        layout += f", with about {100 * paths.val_fraction:g}% held out"
    else:
        val = train if paths.training_only else found.val()
    test = "test" if found.test else ""
    return Dataset(layout, train, val, held_out=not found.val, val_origin=origin, test_origin=test)


def _divided(found: Found, train: Source, paths: DataPaths, how: Division, index: Index) -> Dataset:
    held = how.test if paths.val_from_train else how.val

    def first(source: Source, share: float) -> Parts:
        return _held_out(source, share, 0, held, how, index)

    if not paths.val_from_train:
        return _as_it_lies(found, train, paths, first)
    # A validation split that the data came with is not even listed.
    layout, origin, test = found.layout, found.val_origin, None
    if found.val is None or origin == HELD_OUT:
        usual = _as_it_lies(found, train, replace(paths, training_only=False), first)
        layout, train, origin = usual.layout, usual.train, HELD_OUT
        small = len(train) <= MOST_READ
        contents = known(marked(usual.val, "test", index, True).marks) if small else None
        test = Held(name_marks(usual.val), contents)
    train, val = _held_out(train, paths.val_from_train, int(bool(test)), how.val, how, index)
    layout = layout.replace("validating on", "testing on")
    layout += f", validating on about {100 * paths.val_from_train:g}% of the training images"
    note = "With --val-from-train, the usual validation images are the test" + (
        f", and the test split of {paths} is not used." if found.test else "."
    )
    dataset = Dataset(layout, train, val.noting(note), held_out=True, val_origin=HELD_OUT)
    return replace(dataset, test_origin=origin, held_for_test=test)


def _require_sense(found: Found, train: Source, paths: DataPaths) -> None:
    """What a new run refuses."""
    if len(train.classes) == 1:
        raise UsageError(
            f"{paths} has one class, {train.classes[0]}, so every score would be 100%. Give the "
            "folder that holds a folder for each class."
        )
    if found.val is None:
        require_no_stray_split(paths, train)
    fixed = found.pack.source.get("val_fraction") if found.pack else None
    if found.val and paths.val_fraction not in (DataPaths.val_fraction, fixed):
        fix = (
            "Pack the data again with it"
            if found.val_origin == HELD_OUT
            else "Use --val-from-train"
        )
        if not (found.pack and found.pack.rule == BY_RANK and found.val_origin == HELD_OUT):
            raise UsageError(
                f"--val-fraction is for data with no split, and that of {paths} is fixed. {fix}, "
                "or leave the flag out."
            )


def divide(paths: DataPaths, index: Index, how: Division = Division()) -> Dataset:
    """By names and labels alone. No image is read, unless some must be found again."""
    with reading(paths, index) as found:
        train = training_images(found, paths)
        if found.pack and not found.pack.content:
            how = replace(how, seen=how.seen.within(found.pack.fingerprint))
        if not index.lenient:
            _require_sense(found, train, paths)
        dataset = _divided(
            found, train.noting(*unused_predictions(paths, train)), paths, how, index
        )
    train, val = dataset.train, dataset.val
    if not len(train) or not len(val):
        raise UsageError(f"{paths} has too few images to train and validate on. Add some.")
    empty = sorted(set(train.classes) - set(train.used_classes()))
    if empty and not are_indices(empty) and isinstance(train.store, FileStore):
        raise UsageError(
            f"{paths} has no training images for {some(empty)}. Add some, or remove the class."
        )
    for source in (train, val):
        require_decoders(source, paths)
    owner = f"the training images in {paths} lack"
    dataset = replace(
        dataset,
        val=match_classes(val, train.classes, owner, order=paths.class_order),
        mirror=found.mirror,
        identity=found.identity if paths.class_order != "text" else None,
        needs_pack=found.needs_pack,
    )
    if paths.classes is not None:
        with encoded_as(paths.encoding):
            dataset = with_classes(dataset, paths.classes, how.classes)
    if paths.train_fraction < 1:
        dataset = with_share(dataset, paths.train_fraction)
    dataset = known_by_its_images(dataset) if paths.narrowed else dataset
    options = {name: getattr(paths, name) for name in READING}
    if found.pack and (fixed := found.pack.source.get("val_fraction")):
        options["val_fraction"] = fixed
    dataset = replace(how.use(dataset), all_learnt=True) if how.use else dataset
    return replace(dataset, rule=how.rule, reading=options, pack=found.pack)


def divide_as(
    run: Provenance, paths: DataPaths, index: Index, use: Use | None = None
) -> Dataset | None:
    """The very names and labels of a stored run, if some reading of the data gives them."""
    splits = run.splits
    by_rule = Division(splits.rule, classes=splits.classes, use=use)
    val, test = (held and Held(held.names) for held in (splits.val, splits.test))
    ways = [by_rule, *[replace(by_rule, val=val, test=test)] * bool(val)]
    # Since the rule of names, a run records its reading, and reads nothing leniently.
    stored: dict[str, Any] = {
        name: splits.reading.get(name) for name in ("class_folders", "encoding")
    }
    others = other_readings(paths) if splits.rule == BY_RANK else [replace(paths, **stored)]
    try:
        for own in dict.fromkeys([paths, *others]):
            for index.lenient in (False, True):
                for how in ways:
                    with suppress(UsageError):
                        if (found := divide(own, index, how)).fingerprint == run.data.fingerprint:
                            note = f"This run keeps its reading of {paths}; a new run would differ."
                            kept = [note] * (own != paths or index.lenient)
                            return replace(found, train=found.train.noting(*kept))
    finally:
        index.lenient = False
    return None


def divide_again(
    run: Provenance, paths: DataPaths, index: Index, use: Use | None = None
) -> Dataset:
    """For data that has changed. A rule that goes by ranks would hold out what has trained."""
    splits = run.splits
    how = Division(BY_NAME, run.seen, splits.val, splits.test, splits.classes, use)
    return divide(paths, index, how)


def open_dataset(
    paths: DataPaths,
    index: Index,
    run: Provenance | None = None,
    seen: Seen = Seen(),
    use: Use | None = None,
) -> Dataset:
    """For a new run, none of whose validation images may be `seen`; or as a stored `run` had it."""
    if run is None:
        dataset = divide(paths, index, Division(seen=seen, use=use))
    else:
        seen = run.seen
        dataset = divide_as(run, paths, index, use) or divide_again(run, paths, index, use)
    if dataset.needs_pack:
        return dataset
    dataset = with_marks(dataset, index)
    kept_all = run and not data_changes(run.data, dataset) and run.data.summary == dataset.summary
    return dataset if use or kept_all else kept_apart(dataset, index, seen, str(paths))


def small_image_size(source: Source) -> tuple[int, int] | None:
    """The size of the images, if a sample of them is all of one small size."""
    sizes = set()
    for i in source.spread(32):
        with suppress(Exception):  # Damaged images are reported when they are loaded.
            sizes.add(open_image(source.read(i)).size)
        if len(sizes) > 1:
            return None
    return next((size for size in sizes if max(size) <= LARGEST_SMALL_IMAGE), None)
