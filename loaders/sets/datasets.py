"""From what the user points at to a data set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from loaders.files.decode import open_image, readable_formats
from loaders.files.index import Entries, Index
from loaders.files.listing import is_clutter, subfolders
from loaders.files.source import HELD_OUT, Dataset, FileStore, Source
from loaders.labels.classes import are_indices, match_classes
from loaders.labels.tables import is_predictions
from loaders.sets.held_out import hold_out, hold_out_again, marks
from loaders.sets.layouts import (
    arrays,
    cifar,
    folders,
    idx,
    lists,
    manifests,
    official,
    pack,
    parquet,
    splits,
    webdataset,
    zips,
)
from loaders.sets.layouts.base import Found, Place, split_of
from loaders.sets.subsets import known_by_its_images, with_classes, with_share
from utils.errors import UsageError, first_line, some
from utils.text import encoded_as

SAMPLE = Path(__file__).parents[1] / "sample"
LARGEST_SMALL_IMAGE = 64
# The more particular a layout's files, the earlier it is tried.
LAYOUTS = (
    pack.find_pack,
    idx.find_idx,
    cifar.find_cifar,
    official.find_official_tars,
    splits.find_kaggle,
    webdataset.find_webdataset,
    parquet.find_parquet,
    lists.find_lists,
    manifests.find_manifest,
    manifests.find_table_of_flat_folders,
    arrays.find_arrays,
    splits.find_split_folders,
    lists.find_lists_beside_images,
    folders.find_unsplit_folders,
)
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")


@dataclass(frozen=True)
class DataPaths:
    data: str | None = None
    train_dir: str | None = None
    val_dir: str | None = None
    val_labels: str | None = None
    val_fraction: float = 0.1
    class_folders: str | None = None
    class_order: str | None = None
    classes: str | None = None
    train_fraction: float = 1.0
    val_from_train: float | None = None
    encoding: str | None = None
    training_only: bool = False  # A validation split is not even opened.
    remember: bool = True  # Keep the listing for the next start.

    @property
    def narrowed(self) -> bool:
        """Some of the training or validation images are left out."""
        return self.classes is not None or self.train_fraction < 1 or bool(self.val_from_train)

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.data, self.train_dir, self.val_dir)))

    def index(self, shared: Entries | None = None) -> Index:
        paths = filter(None, (self.data, self.train_dir, self.val_dir))
        return Index("\0".join(map(os.path.abspath, paths)), shared)


@dataclass(frozen=True)
class TrainedOn:
    """What a stored run knows of its data."""

    fingerprint: str
    train_images: int
    val_images: int
    held_out: np.ndarray | None  # The `marks` of the images that it held out, if it recorded them.
    held_for_test: np.ndarray | None = None  # The same for its test images.
    classes: list[str] | None = None  # Those that --classes chose,
    all_classes: list[str] | None = None  # and those that it chose from.


def _existing(flag: str, text: str) -> Path:
    if not os.path.exists(text):
        raise UsageError(f"{flag} {text} does not exist. Check the path, and that it is mounted.")
    return Path(text)


def _recognise_file(place: Place) -> Found | None:
    suffix = place.path.suffix.lower()
    if suffix == ".zip":
        return zips.read_zip(place)
    if suffix == ".npz":
        return arrays.read_npz(place.path)
    if suffix == ".parquet":
        return parquet.find_parquet(place)
    if suffix in ARCHIVES:
        raise UsageError(
            f"--data {place.path} is an archive. Unpack it; for shards or idx files, give their "
            "folder."
        )
    if suffix in (".mat", ".bin"):
        raise UsageError(f"--data {place.path} is one file of a set. Give its folder.")
    return manifests.read_manifest(place.path, place)


def _recognise(place: Place, depth: int = 0) -> Found | None:
    for layout in [_recognise_file] if place.path.is_file() else LAYOUTS:
        if found := layout(place):
            return found
    # Archives often unpack into one folder, such as tiny-imagenet-200/ or MNIST/raw/.
    inner = folders.image_folder(place) if depth < 3 else None
    found = _recognise(replace(place, path=place.path / inner), depth + 1) if inner else None
    if found and len(subfolders(place.path, place.index)) > 1:
        return replace(found, layout=f"{found.layout}, from {inner}/ only")
    return found


def _names_in(data: str | None) -> list[str]:
    names = os.listdir(data) if data and os.path.isdir(data) else []
    return sorted(name for name in names if not is_clutter(name))


def _predictions_in(data: str | None) -> list[Path]:
    paths = (Path(data, name) for name in manifests.USUAL_NAMES) if data else ()
    return [path for path in paths if path.is_file() and is_predictions(path)]


def _no_images(data: str | None) -> UsageError:
    hint = "docs/data.md lists the other layouts."
    if guesses := _predictions_in(data):
        hint = f"{guesses[0]} holds predictions, which are used only if that file is the --data."
    elif archives := [name for name in _names_in(data) if name.endswith(ARCHIVES)]:
        hint = f"if the images are in {some(archives)}, unpack that."
    return UsageError(
        f"--data {data} holds no labelled images. Give it a folder for each class, with or "
        f"without train/ and val/ above them; {hint}"
    )


def _find(paths: DataPaths, index: Index) -> Found:
    labels = _existing("--val-labels", paths.val_labels) if paths.val_labels else None
    place = partial(Place, index=index, val_labels=labels, class_folders=paths.class_folders)
    found: Found | None = Found("class folders", None, None)
    if paths.data and not (paths.train_dir and paths.val_dir):
        found = _recognise(place(_existing("--data", paths.data)))
    if found is None:
        raise _no_images(paths.data)
    if paths.train_dir:
        folder = _existing("--train-dir", paths.train_dir)
        read = partial(folders.labelled_folder, folder, place(folder.parent))
        found = replace(found, train=read, identity=None, needs_pack=False)
    if paths.val_dir:
        folder = _existing("--val-dir", paths.val_dir)
        read = partial(folders.validation_folder, folder, place(folder.parent))
        origin = "test" if split_of(folder.name) == "test" else "val"
        if (found.val_origin, origin) == ("test", "val"):  # The test split is free again.
            found = replace(found, test=found.val)
        found = replace(found, val=read, identity=None, val_origin=origin)
    return found


@contextmanager
def _reading(paths: DataPaths, index: Index) -> Iterator[Found]:
    try:
        with encoded_as(paths.encoding):
            yield _find(paths, index)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or paths}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None
    if paths.remember:
        index.save()


def _require_decoders(source: Source, paths: DataPaths) -> None:
    block = source.names.block.lower()
    count = block.count(b".heic\0") + block.count(b".heif\0")
    if count and "HEIF" not in readable_formats():
        raise UsageError(
            f"{paths} has {count:,} HEIC images, which need a plug-in. "
            "Add the extra heic with: pip install pillow-heif"
        )


def _doubts(paths: DataPaths, train: Source, held_out: bool) -> Iterator[str]:
    if len(train.classes) == 1:
        yield f"warning: {paths} has one class, {train.classes[0]}, so every score is 100%."
    for path in _predictions_in(paths.data):
        if not any(str(path) in note for note in train.notes):
            yield f"{path} holds predictions, so it is not read as labels."
    classes = set(train.classes)
    unused = [n for n in _names_in(paths.data) if split_of(n) == "val" and n not in classes]
    if held_out and unused:
        yield (
            f"warning: {some(unused)} in {paths.data} is not used, and training images are held "
            "out in its place. To validate on a folder, pass --val-dir."
        )


def _training_images(found: Found, paths: DataPaths) -> Source:
    if found.train is None:
        raise UsageError(f"{paths} has no training images. Add train/, or pass --train-dir.")
    source = found.train()
    return source.relabel(sorted(source.classes)) if paths.class_order == "text" else source


def other_readings(paths: DataPaths) -> list[DataPaths]:
    """What the same flags may have meant to a stored run."""
    literal = replace(paths, class_folders="literal")
    tables = [replace(literal, data=str(path)) for path in _predictions_in(paths.data)]
    return [other for other in (literal, *tables) if other != paths]


def open_dataset(paths: DataPaths, index: Index, trained_on: TrainedOn | None = None) -> Dataset:
    """If some reading of the data is what a run was `trained_on`, that one is taken."""
    if trained_on is None:
        return _open_dataset(paths, index)
    usual, as_new = None, replace(trained_on, held_out=None, held_for_test=None)
    with suppress(UsageError):
        usual = _open_dataset(paths, index, as_new)
    for other in (
        [] if usual and usual.fingerprint == trained_on.fingerprint else other_readings(paths)
    ):
        with suppress(UsageError):
            dataset = _open_dataset(other, index, as_new)
            if dataset.fingerprint == trained_on.fingerprint:
                note = f"warning: this run keeps its reading of {paths}; a new run would differ."
                return replace(dataset, train=dataset.train.noting(note))
    if usual and usual.fingerprint == trained_on.fingerprint:
        return usual
    return _open_dataset(paths, index, trained_on)


def _held(source: Source, fraction: float, before: np.ndarray | None) -> tuple[Source, Source]:
    as_before = None if before is None else hold_out_again(source, before)
    return as_before or hold_out(source, fraction)


def _as_it_lies(found: Found, train: Source, paths: DataPaths, held: np.ndarray | None) -> Dataset:
    layout, origin = found.layout, found.val_origin if found.val else HELD_OUT
    if found.val is None:
        train, val = _held(train, paths.val_fraction, held)
        layout += f", with {100 * paths.val_fraction:g}% of each class held out"
    else:
        val = train if paths.training_only else found.val()
    test = "test" if found.test else ""
    return Dataset(layout, train, val, held_out=not found.val, val_origin=origin, test_origin=test)


def _with_val_as_test(
    found: Found, train: Source, paths: DataPaths, fraction: float, run: TrainedOn | None
) -> Dataset:
    """A validation split that the data came with is not even listed."""
    layout, origin, test = found.layout, found.val_origin, None
    if found.val is None or origin == HELD_OUT:
        usual = _as_it_lies(found, train, paths, run.held_for_test if run else None)
        layout, train, origin, test = usual.layout, usual.train, HELD_OUT, marks(usual.val)
    train, val = _held(train, fraction, run.held_out if run else None)
    layout = layout.replace("validating on", "testing on")
    layout += f", validating on {100 * fraction:g}% of the training images"
    note = "With --val-from-train, the usual validation images are the test" + (
        f", and the test split of {paths} is not used." if found.test else "."
    )
    dataset = Dataset(layout, train, val.noting(note), held_out=True, val_origin=HELD_OUT)
    return replace(dataset, test_origin=origin, held_for_test=test)


def _open_dataset(paths: DataPaths, index: Index, run: TrainedOn | None = None) -> Dataset:
    with _reading(paths, index) as found:
        train = _training_images(found, paths)
        train = train.noting(*_doubts(paths, train, held_out=found.val is None))
        if paths.val_from_train:
            dataset = _with_val_as_test(found, train, paths, paths.val_from_train, run)
        else:
            dataset = _as_it_lies(found, train, paths, run.held_out if run else None)
    train, val = dataset.train, dataset.val
    if not len(train) or not len(val):
        raise UsageError(f"{paths} has too few images to train and validate on. Add some.")
    empty = sorted(set(train.classes) - set(train.used_classes()))
    if empty and not are_indices(empty) and isinstance(train.store, FileStore):
        raise UsageError(
            f"{paths} has no training images for {some(empty)}. Add some, or remove the class."
        )
    for source in (train, val):
        _require_decoders(source, paths)
    val = match_classes(val, train.classes, f"the training images in {paths} lack")
    identity = found.identity if paths.class_order != "text" else None
    dataset = replace(
        dataset, val=val, mirror=found.mirror, identity=identity, needs_pack=found.needs_pack
    )
    if paths.classes is not None:
        with encoded_as(paths.encoding):
            dataset = with_classes(dataset, paths.classes, run.classes if run else None)
    if paths.train_fraction < 1:
        dataset = with_share(dataset, paths.train_fraction)
    return known_by_its_images(dataset) if paths.narrowed else dataset


def _held_out_otherwise(paths: DataPaths, index: Index, trained_on: TrainedOn) -> Source | None:
    """What a run held out, if it read as one folder what is read here as several splits."""
    for other in other_readings(paths):
        with suppress(UsageError), _reading(other, index) as found:
            if found.val is None:
                train, val = hold_out(_training_images(found, other), paths.val_fraction)
                if Dataset("", train, val).fingerprint == trained_on.fingerprint:
                    return val
    return None


def _never_trained_on(source: Source, paths: DataPaths, run: TrainedOn) -> tuple[Source, bool]:
    """Of data with no split: what is safe to score, and whether it may be the run's, changed."""
    train, val = hold_out(source, paths.val_fraction)
    if Dataset("", train, val).fingerprint == run.fingerprint:
        return val, False
    # A separate test set may well repeat the file names, but seldom the size too.
    alike = 2 * len(source) > run.train_images + run.val_images
    if run.held_out is not None:
        if not (alike and (parts := hold_out_again(source, run.held_out))):
            return source, False
        return parts[1].noting(
            f"warning: {paths} has changed since the run. Only the {len(parts[1]):,} images that "
            "the run held out are scored; if it is other data, pass it as --val-dir."
        ), True
    if not alike or len(source) == run.val_images:
        return source, False
    return source.noting(
        f"warning: {paths} has no split, and is not the data of the run as it was. All its images "
        "are scored, so the score is false if any were trained on. If none were, pass it as "
        "--val-dir."
    ), True


def open_validation(
    paths: DataPaths, index: Index, trained_on: TrainedOn | None = None
) -> tuple[Source, bool]:
    """The images to score, and whether they come from a run's own data, since changed."""
    with _reading(paths, index) as found:
        source, changed = found.val() if found.val else _training_images(found, paths), False
    if trained_on and found.val is None:
        source, changed = _never_trained_on(source, paths, trained_on)
    elif trained_on:
        source = _held_out_otherwise(paths, index, trained_on) or source
        if trained_on.held_out is not None and found.identity not in (None, trained_on.fingerprint):
            held = np.isin(marks(source), trained_on.held_out)
            if changed := bool(held.any()):
                source = source.select(np.flatnonzero(held)).noting(
                    f"warning: {paths} is a pack of data that has changed since the run. Only the "
                    f"{held.sum():,} images that both held out are scored."
                )
    _require_decoders(source, paths)
    return source, changed


def open_training(paths: DataPaths, index: Index) -> Source:
    """All the training images, with none held out."""
    with _reading(paths, index) as found:
        source = _training_images(found, paths)
    _require_decoders(source, paths)
    return source


def _test_images(found: Found, paths: DataPaths, run: TrainedOn | None) -> tuple[Source, bool]:
    if run and run.held_for_test is not None:
        source = found.val() if found.val else _training_images(found, paths)
        if parts := hold_out_again(source, run.held_for_test):
            changed = len(parts[1]) != len(run.held_for_test)
            note = f"warning: {paths} has changed, and lacks some of the run's test images."
            return parts[1].noting(*[note] * changed), changed
    elif paths.val_from_train:
        if found.val:
            return found.val(), False
        if run is None:
            return hold_out(_training_images(found, paths), paths.val_fraction)[1], False
    elif found.test:
        return found.test(), False
    elif found.val and found.val_origin == "test":
        note = f"The test split of {paths} is its validation set too, on which an epoch is chosen."
        return found.val().noting(note), False
    lack = "lacks the run's test images" if paths.val_from_train else "has no labelled test split"
    raise UsageError(f"{paths} {lack}. To score a folder of labelled images, pass it as --val-dir.")


def open_test(paths: DataPaths, index: Index, run: TrainedOn | None = None) -> tuple[Source, bool]:
    """As `open_validation`. Whatever is wrong with the split is a UsageError."""
    try:
        with _reading(paths, index) as found:
            source, changed = _test_images(found, paths, run)
    except UsageError:
        raise
    except Exception as error:  # Libraries raise many kinds of error on bad bytes.
        raise UsageError(
            f"The test split of {paths} is damaged ({first_line(error)}). Fetch it again."
        ) from None
    if len(source.used_classes()) < 2:  # As in test/unknown/, or in a list with every label 0.
        raise UsageError(
            f"The test split of {paths} has fewer than 2 classes, so it counts as unlabelled. If "
            "its labels are true, pass it to infer.py as --val-dir."
        )
    _require_decoders(source, paths)
    return source, changed


def small_image_size(source: Source) -> int | None:
    """The side of the images, if a sample of them is all of one small, square size."""
    sizes = set()
    for i in source.spread(32):
        with suppress(Exception):  # Damaged images are reported when they are loaded.
            sizes.add(open_image(source.read(i)).size)
        if len(sizes) > 1:
            return None
    width, height = sizes.pop() if sizes else (0, 0)
    return width if 0 < width == height <= LARGEST_SMALL_IMAGE else None
