"""From what the user points at to the splits that lie there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.decode import readable_formats
from hvdarts.loaders.files.index import Entries, Index
from hvdarts.loaders.files.listing import is_clutter, subfolders
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.labels.tables import is_predictions
from hvdarts.loaders.sets.layouts import (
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
from hvdarts.loaders.sets.layouts.base import Found, Place, split_of
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.text import encoded_as

SAMPLE = Path(__file__).parents[1] / "sample"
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
        found = replace(found, train=read, identity=None, needs_pack=False, pack=None)
    if paths.val_dir:
        folder = _existing("--val-dir", paths.val_dir)
        read = partial(folders.validation_folder, folder, place(folder.parent))
        origin = "test" if split_of(folder.name) == "test" else "val"
        if (found.val_origin, origin) == ("test", "val"):  # The test split is free again.
            found = replace(found, test=found.val)
        found = replace(found, val=read, identity=None, val_origin=origin)
    return found


@contextmanager
def reading(paths: DataPaths, index: Index) -> Iterator[Found]:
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


def require_decoders(source: Source, paths: DataPaths) -> None:
    block = source.names.block.lower()
    count = block.count(b".heic\0") + block.count(b".heif\0")
    if count and "HEIF" not in readable_formats():
        raise UsageError(
            f"{paths} has {count:,} HEIC images, which need a plug-in. "
            "Add the extra heic with: pip install pillow-heif"
        )


def training_images(found: Found, paths: DataPaths) -> Source:
    if found.train is None:
        raise UsageError(f"{paths} has no training images. Add train/, or pass --train-dir.")
    source = found.train()
    return source.relabel(sorted(source.classes)) if paths.class_order == "text" else source


def unused_predictions(paths: DataPaths, train: Source) -> list[str]:
    unread = (p for p in _predictions_in(paths.data) if not any(str(p) in n for n in train.notes))
    return [f"{path} holds predictions, so it is not read as labels." for path in unread]


def require_no_stray_split(paths: DataPaths, train: Source) -> None:
    """For data in which no validation split was found."""
    names = (name for name in _names_in(paths.data) if name not in train.classes)
    if unused := [name for name in names if split_of(name) == "val"]:
        raise UsageError(
            f"{some(unused)} in {paths.data} looks like a validation split, but is not read as "
            "one. Pass it as --val-dir; to hold out training images instead, move it away."
        )


def other_readings(paths: DataPaths) -> list[DataPaths]:
    """What the same flags may have meant to a stored run."""
    folders = dict.fromkeys((paths.class_folders, "literal", "outer"))
    tables = [(str(path), "literal") for path in _predictions_in(paths.data)]
    others = (
        replace(paths, data=data, class_folders=own, class_order=order, encoding=encoding)
        for encoding in dict.fromkeys((paths.encoding, "cp1252"))
        for order in dict.fromkeys((paths.class_order, paths.class_order or "number"))
        for data, own in [*((paths.data, own) for own in folders), *tables]
    )
    return [other for other in others if other != paths]
