"""A zip file of class folders, read in place."""

import mmap
import zipfile
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.listing import is_clutter, is_image
from hvdarts.loaders.files.source import Names, Payload, Source, labelled
from hvdarts.loaders.labels.spellings import merge_alike
from hvdarts.loaders.sets.layouts.base import (
    Found,
    Place,
    from_splits,
    is_wrapper,
    shared_depth,
    split_of,
)
from hvdarts.loaders.sets.layouts.nesting import regroup
from hvdarts.utils.errors import UsageError

MOST_IMAGE_BYTES = 1 << 30


class _Mapped(mmap.mmap):
    """Unlike an open file, it shares no position with forked workers."""

    def seekable(self) -> bool:
        return True


class ZipStore:
    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self.archive = zipfile.ZipFile(_Mapped(file.fileno(), 0, access=mmap.ACCESS_READ))  # type: ignore[call-overload]
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise UsageError(f"{path} is cut short or not a zip file. Fetch it again.") from None

    def read(self, row: int, name: str) -> Payload:
        with self.archive.open(name) as file:
            return file.read(MOST_IMAGE_BYTES)


def _source(place: Place, store: ZipStore, images: list[list[str]], unpack: UsageError) -> Source:
    """Folders above the classes are those that all images share, but for the last."""
    skipped = shared_depth(parts[:-2] for parts in images)
    if any(len(parts) < skipped + 2 for parts in images):
        raise unpack
    names = Names.of("/".join(parts) for parts in images)
    source = labelled(names, [parts[skipped] for parts in images], store)
    hides_more = len(source.classes) == 1 and any(parts[skipped + 2 :] for parts in images)
    if hides_more or all(split_of(name) or is_wrapper(name) for name in source.classes):
        raise unpack
    source = merge_alike(source, place.index.lenient or place.literal)
    return regroup(source, place, place.path, skipped)


def read_zip(place: Place) -> Found | None:
    store = ZipStore(place.path)
    members = [name.split("/") for name in sorted(set(store.archive.namelist()))]
    members = [parts for parts in members if not any(map(is_clutter, parts))]
    images = [parts for parts in members if is_image(parts[-1])]
    unpack = UsageError(
        f"{place.path} is a zip file, and only plain class folders are read in place. Unpack it, "
        "and give the folder as --data."
    )
    lists = (p[-1] for p in members if p[-1].endswith((".csv", ".jsonl", ".txt")))
    locked = any(member.flag_bits & 1 for member in store.archive.infolist())
    if not images or locked or any(split_of(name) or "metadata" in name for name in lists):
        raise unpack
    top = shared_depth(parts[:-3] for parts in images)
    folders: dict[str, list[list[str]]] = {}
    for parts in images:
        folders.setdefault(parts[min(top, len(parts) - 1)], []).append(parts)
    named = [(split, name) for name in folders if (split := split_of(name))]
    splits = {split: folders[name] for split, name in named}
    if 2 * len(named) <= len(folders):
        splits = {"train": images}
    elif len(splits) < len(named):
        raise unpack
    readers = {split: partial(_source, place, store, own, unpack) for split, own in splits.items()}
    return from_splits("class folders in a zip file", readers)
