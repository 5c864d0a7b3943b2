"""Detects how the data given by --data, --train-dir and --val-dir is stored, and opens it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.decode import readable_formats
from hvdarts.loaders.files.index import IndexEntries, ListingIndex
from hvdarts.loaders.files.listing import is_clutter, subfolders
from hvdarts.loaders.files.source import FileStore, ImageSource
from hvdarts.loaders.labels.extra_columns import columns_by_name
from hvdarts.loaders.labels.listed_images import find_table
from hvdarts.loaders.labels.tables import is_predictions
from hvdarts.loaders.sets.groups import assign_groups
from hvdarts.loaders.sets.layouts import (
    arrays,
    cifar,
    folders,
    idx,
    imagenet_tars,
    lists,
    manifests,
    pack,
    parquet,
    split_folders,
    webdataset,
    zips,
)
from hvdarts.loaders.sets.layouts.base import DataLocation, DetectedLayout, split_in_name
from hvdarts.models.provenance import NO_GROUPS
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.text import encoded_as

SplitReader = Callable[[], ImageSource]
SAMPLE_DATA = Path(__file__).parents[1] / "sample"
# The layout detectors, in the order in which they are tried: the most specific first.
LAYOUT_DETECTORS = (
    pack.find_pack,
    idx.find_idx,
    cifar.find_cifar,
    imagenet_tars.find_official_tars,
    split_folders.find_kaggle,
    webdataset.find_webdataset,
    parquet.find_parquet,
    lists.find_lists,
    manifests.find_manifest,
    manifests.find_table_of_flat_folders,
    arrays.find_arrays,
    split_folders.find_split_folders,
    lists.find_lists_beside_images,
    folders.find_unsplit_folders,
)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")


@dataclass(frozen=True)
class DataPaths:
    """Where a data set is, and the options that say how to read and split it."""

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
    group_by: str | None = None
    training_only: bool = False  # Do not open the data's validation split.
    for_scoring: bool = False  # The data need not have the groups that the run's data had.
    save_index: bool = True  # Save the listing index for the next launch.

    def __post_init__(self) -> None:
        if self.group_by is not None and self.group_by.lower() == NO_GROUPS:
            object.__setattr__(self, "group_by", NO_GROUPS)

    @property
    def is_subset(self) -> bool:
        """Return whether the options leave out some of the training or validation images."""
        return self.classes is not None or self.train_fraction < 1 or bool(self.val_from_train)

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.data, self.train_dir, self.val_dir)))

    def index(self, shared: IndexEntries | None = None) -> ListingIndex:
        """Load the on-disk cache of the file names in this data set's folders and archives.

        `shared` holds listings received from another rank, so that this rank need not list the same
        folders.
        """
        paths = filter(None, (self.data, self.train_dir, self.val_dir))
        return ListingIndex("\0".join(map(os.path.abspath, paths)), shared, self.save_index)


def _existing_path(flag: str, text: str) -> Path:
    """Return `text` as a path, or raise a UsageError that names `flag` if it does not exist."""
    if not os.path.exists(text):
        raise UsageError(f"{flag} {text} does not exist. Check the path, and that it is mounted.")
    return Path(text)


def _detect_file_layout(location: DataLocation) -> DetectedLayout | None:
    """Detect the data's format when --data is one file: a zip, .npz, parquet or label table."""
    suffix = location.path.suffix.lower()
    if suffix == ".zip":
        return zips.read_zip(location)
    if suffix == ".npz":
        return arrays.read_npz(location.path)
    if suffix == ".parquet":
        return parquet.find_parquet(location)
    if suffix in ARCHIVE_SUFFIXES:
        raise UsageError(
            f"--data {location.path} is an archive. Unpack it; for shards or idx files, give their "
            "folder."
        )
    if suffix in (".mat", ".bin"):
        raise UsageError(f"--data {location.path} is one file of a set. Give its folder.")
    return manifests.read_manifest(location.path, location)


def _detect_layout(location: DataLocation, depth: int = 0) -> DetectedLayout | None:
    """Detect how the data at `location` is stored, and return a reader for each split, or None.

    If no known format fits the folder and just one of its subfolders holds data, detection is
    repeated in that subfolder, up to three levels down.
    """
    for detect in [_detect_file_layout] if location.path.is_file() else LAYOUT_DETECTORS:
        detected = detect(location)
        if detected:
            return detected
    # Archives often unpack into one folder, such as tiny-imagenet-200/ or MNIST/raw/.
    inner = folders.find_data_subfolder(location) if depth < 3 else None
    detected = (
        _detect_layout(replace(location, path=location.path / inner), depth + 1) if inner else None
    )
    if detected and len(subfolders(location.path, location.index)) > 1:
        return replace(detected, layout=f"{detected.layout}, from {inner}/ only")
    return detected


def _list_names(data: str | None) -> list[str]:
    names = os.listdir(data) if data and os.path.isdir(data) else []
    return sorted(name for name in names if not is_clutter(name))


def _prediction_tables(data: str | None) -> list[Path]:
    """Return the files in the folder `data` that look like label tables but hold predictions.

    An example is a labels.csv that infer.py wrote.
    """
    paths = (Path(data, name) for name in manifests.MANIFEST_NAMES) if data else ()
    return [path for path in paths if path.is_file() and is_predictions(path)]


def _no_images_error(data: str | None) -> UsageError:
    """Return a UsageError saying that `data` holds no labelled images, with a likely fix."""
    hint = "docs/data.md lists the other layouts."
    predictions = _prediction_tables(data)
    if predictions:
        hint = f"{predictions[0]} holds predictions, which are used only if you pass it as --data."
    else:
        archives = [name for name in _list_names(data) if name.endswith(ARCHIVE_SUFFIXES)]
        if archives:
            hint = f"if the images are in {join_first(archives)}, unpack that."
    return UsageError(
        f"--data {data} holds no labelled images. Give it a folder for each class, with or "
        f"without train/ and val/ above them; {hint}"
    )


def _find_splits(paths: DataPaths, index: ListingIndex) -> DetectedLayout:
    """Detect how --data is stored, and return an object with a reader function for each split.

    --train-dir replaces the training split of --data, and --val-dir replaces the validation split.
    """
    labels = _existing_path("--val-labels", paths.val_labels) if paths.val_labels else None
    location_of = partial(
        DataLocation,
        index=index,
        val_labels=labels,
        class_folders=paths.class_folders,
        group_by=paths.group_by,
    )
    detected: DetectedLayout | None = DetectedLayout("class folders", None, None)
    if paths.data and not (paths.train_dir and paths.val_dir):
        detected = _detect_layout(location_of(_existing_path("--data", paths.data)))
    if detected is None:
        raise _no_images_error(paths.data)
    if paths.train_dir:
        folder = _existing_path("--train-dir", paths.train_dir)
        read = partial(folders.read_labelled_folder, folder, location_of(folder.parent))
        detected = replace(
            detected, train=read, fixed_fingerprint=None, needs_pack=False, pack=None
        )
    if paths.val_dir:
        folder = _existing_path("--val-dir", paths.val_dir)
        read = partial(folders.read_validation_folder, folder, location_of(folder.parent))
        origin = "test" if split_in_name(folder.name) == "test" else "val"
        # The test split is not needed to validate.
        if (detected.val_origin, origin) == (
            "test",
            "val",
        ):
            detected = replace(detected, test=detected.val)
        detected = replace(detected, val=read, fixed_fingerprint=None, val_origin=origin)
    return detected


def _with_side_table(source: ImageSource, paths: DataPaths, must_match: bool) -> ImageSource:
    """Return `source` with the columns of a table such as metadata.csv, if one lies beside it.

    The folders give the classes, but such a table may still say which images are related. It is
    looked for from the images' folder up to the --data folder, or else up to the folder above.
    """
    if source.columns or not isinstance(source.store, FileStore):
        return source
    root = source.store.root
    top = Path(paths.data) if paths.data and root.is_relative_to(paths.data) else root.parent
    folders = (folder for folder in (root, *root.parents) if folder.is_relative_to(top))
    table = next(filter(None, map(find_table, folders)), None)
    if table is None:
        return source
    return replace(source, columns=columns_by_name(table, source.names, root, must_match))


def _with_groups(detected: DetectedLayout, paths: DataPaths) -> DetectedLayout:
    """Return `detected` with readers that also find each image's group, as --group-by says."""

    def read_grouped(read: SplitReader, is_training: bool) -> ImageSource:
        must_match = is_training and not paths.for_scoring
        source = _with_side_table(read(), paths, must_match)
        return assign_groups(source, paths.group_by, is_training, must_match)

    train, val, test = (
        partial(read_grouped, read, split == "train") if read else None
        for split, read in (
            ("train", detected.train),
            ("val", detected.val),
            ("test", detected.test),
        )
    )
    return replace(detected, train=train, val=val, test=test)


@contextmanager
def open_layout(paths: DataPaths, index: ListingIndex) -> Iterator[DetectedLayout]:
    """Detect how the data is stored, and yield an object with a reader for each split.

    Inside the `with` block, text files are read with --encoding, and an OSError becomes a
    UsageError. The cache of file listings is saved when the block ends.
    """
    try:
        with encoded_as(paths.encoding):
            yield _with_groups(_find_splits(paths, index), paths)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or paths}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None
    index.save()


def require_decoders(source: ImageSource, paths: DataPaths) -> None:
    """Raise a UsageError if `source` has HEIC images and pillow-heif is not installed."""
    block = source.names.block.lower()
    count = block.count(b".heic\0") + block.count(b".heif\0")
    if count and "HEIF" not in readable_formats():
        raise UsageError(
            f"{paths} has {count:,} HEIC images, which need a plug-in. "
            "Add the extra heic with: pip install pillow-heif"
        )


def read_training_split(detected: DetectedLayout, paths: DataPaths) -> ImageSource:
    """Read and return the training split of a data set whose format has been detected.

    With `--class-order text`, the classes are renumbered in alphabetical order ("10" before "2").
    """
    if detected.train is None:
        raise UsageError(f"{paths} has no training images. Add train/, or pass --train-dir.")
    source = detected.train()
    return source.relabel(sorted(source.classes)) if paths.class_order == "text" else source


def unused_prediction_notes(paths: DataPaths, train: ImageSource) -> list[str]:
    """Return a note for each table in --data that was ignored because it holds predictions.

    For example, a labels.csv that infer.py wrote is not used as labels.
    """
    unread = (
        p for p in _prediction_tables(paths.data) if not any(str(p) in n for n in train.notes)
    )
    return [f"{path} holds predictions, so it is not read as labels." for path in unread]


def require_no_stray_split(paths: DataPaths, train: ImageSource) -> None:
    """Raise a UsageError if --data seems to contain a validation split that was not detected.

    Any file or folder with a name like "val" counts, unless it is a class of `train`. Call this
    only if no validation split was detected.
    """
    names = (name for name in _list_names(paths.data) if name not in train.classes)
    unused = [name for name in names if split_in_name(name) == "val"]
    if unused:
        raise UsageError(
            f"{join_first(unused)} in {paths.data} looks like a validation split, but is not read "
            "as one. Pass it as --val-dir; to hold out training images instead, move it away."
        )


def alternative_read_options(paths: DataPaths) -> list[DataPaths]:
    """Return copies of `paths` with other values of --class-folders, --class-order and --encoding.

    Earlier hvdarts versions did not save these options with a run. The caller tries each copy, to
    find out how such a run read its data.
    """
    folder_modes = dict.fromkeys((paths.class_folders, "literal", "outer"))
    tables = [(str(path), "literal") for path in _prediction_tables(paths.data)]
    others = (
        replace(paths, data=data, class_folders=class_folders, class_order=order, encoding=encoding)
        for encoding in dict.fromkeys((paths.encoding, "cp1252"))
        for order in dict.fromkeys((paths.class_order, paths.class_order or "number"))
        for data, class_folders in [
            *((paths.data, class_folders) for class_folders in folder_modes),
            *tables,
        ]
    )
    return [other for other in others if other != paths]
