"""Detects that the original data has changed since `hvdarts pack` made a packed copy of it."""

import os
from collections.abc import Callable

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import FileStore, ImageSource, PackInfo
from hvdarts.loaders.files.stat_signatures import is_signature_reliable
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.loaders.sets.datasets import split_dataset
from hvdarts.loaders.sets.detection import DataPaths, open_layout, read_training_split
from hvdarts.loaders.sets.hashing import (
    content_hashes,
    hash_names,
    is_small,
    partial_hashes,
    with_hashes,
)
from hvdarts.loaders.sets.layouts.base import DetectedLayout
from hvdarts.loaders.sets.scoring_splits import open_test
from hvdarts.loaders.sets.splitting import SplitPlan
from hvdarts.models.provenance import BY_NAME, HELD_OUT, NO_GROUPS, HeldOutImages
from hvdarts.utils.errors import UsageError

SPOT_CHECKED_IMAGES = 1024
_GROUPS = "groups of related images"


def _is_packed(source: ImageSource) -> bool:
    return isinstance(source.store, RangeStore) and source.store.checksums is not None


def _has_same_pixels(packed: ImageSource, current: ImageSource, index: ListingIndex) -> bool:
    """Return whether the images of a pack's split have the hashes of their `current` originals.

    Only a sample is compared of a large split, and of one whose hashes cannot be cached.
    """
    store = current.store
    is_cached = not isinstance(store, FileStore) or is_signature_reliable(store.root.stat())
    if not (is_small(current) and is_cached):
        sample = np.array(current.spaced_indices(SPOT_CHECKED_IMAGES))
        packed, current = packed.select(sample), current.select(sample)
    packed, current = with_hashes(packed, "pack", index), with_hashes(current, "source", index)
    # An older pack may know only an image's partial hash.
    recorded = content_hashes(packed)
    is_same = (recorded == content_hashes(current)) | (recorded == partial_hashes(current))
    return bool(is_same.all())


def _has_same_groups(packed: ImageSource, current: ImageSource) -> bool:
    groups = [np.zeros(len(s)) if s.groups is None else s.groups for s in (packed, current)]
    return np.array_equal(groups[0], groups[1])


def _changed_part(
    detected: DetectedLayout, pack: PackInfo, source_paths: DataPaths, checks_groups: bool
) -> str | None:
    """Return what has changed in a pack's source, such as "pixels", or None if nothing has."""
    assert detected.train and detected.val
    index, packed = source_paths.index(), {"train": detected.train(), "val": detected.val()}
    held = HeldOutImages(hash_names(packed["val"])) if detected.val_origin == HELD_OUT else None
    dataset = split_dataset(source_paths, index, SplitPlan(BY_NAME, val=held))
    if dataset.fingerprint != pack.fingerprint:
        return "file names or labels"
    current = dataset.splits
    if detected.test and _opens(detected.test):  # A damaged shard is reported when it is needed.
        packed["test"] = test = detected.test()
        current["test"] = open_test(source_paths, index).source
        labels = match_classes(current["test"], test.classes, "the pack lacks", "test").labels
        same_names = test.encoded_names() == current["test"].encoded_names()
        if not (same_names and np.array_equal(test.labels, labels)):
            return "test images' file names or labels"
    checks_pixels = pack.partial_hash and not dataset.needs_pack
    for split, source in packed.items():
        if checks_groups and not _has_same_groups(source, current[split]):
            return _GROUPS
        if checks_pixels and not _has_same_pixels(source, current[split], index):
            return "test images' pixels" if split == "test" else "pixels"
    return None


def _opens(read: Callable[[], object]) -> bool:
    """Return whether `read` succeeds."""
    try:
        read()
    except (UsageError, TypeError, OSError):
        return False
    return True


def describe_staleness(paths: DataPaths, *sources: ImageSource) -> str | None:
    """Return why a pack is out of date, if any of `sources` was read from the pack at `paths`.

    Returns None if nothing has changed, if the data is not a pack, or if the original data is gone
    or unreadable.
    """
    if not any(map(_is_packed, sources)):
        return None
    with open_layout(DataPaths(paths.data, save_index=False), paths.index()) as detected:
        pack = detected.pack
    if not (pack and os.path.exists(pack.source_options.get("data", ""))):
        return None

    def source_paths() -> DataPaths:
        return DataPaths(**pack.source_options, save_index=paths.save_index)

    def read_source() -> None:
        with open_layout(source_paths(), source_paths().index()) as source:
            read_training_split(source, source_paths())

    if not _opens(read_source):
        return None
    try:
        part = _changed_part(detected, pack, source_paths(), paths.group_by != NO_GROUPS)
    except UsageError as error:
        return f"its source can no longer be read as it was packed ({str(error).rstrip('.')})"
    if part == _GROUPS:
        return f"it lacks the {part} that its source, {source_paths()}, has"
    return part and f"its source, {source_paths()}, has changed in its {part} since it was packed"


def require_current_pack(paths: DataPaths, accepted: bool, *sources: ImageSource) -> list[str]:
    """Raise a UsageError if any of `sources` was read from a pack that is out of date.

    If --accept-changed-data was given (`accepted`), return a note to print instead.
    """
    stale = describe_staleness(paths, *sources)
    if stale and not accepted:
        raise UsageError(
            f"The pack {paths.data} is out of date: {stale}. Pack the data again, into a new "
            "folder if training or validation images were added, removed or relabelled. To use the "
            "pack as it is, add --accept-changed-data."
        )
    return [f"The pack is used as it is, although {stale}."] if stale else []
