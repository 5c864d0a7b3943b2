"""Detects that the original data has changed since `hvdarts pack` made a packed copy of it."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.content_hashes import has_only_partial_hashes
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, ImageSource, PackInfo
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.loaders.sets.data_provenance import describe_data_change, hash_dataset
from hvdarts.loaders.sets.datasets import split_dataset
from hvdarts.loaders.sets.detection import DataPaths, open_layout
from hvdarts.loaders.sets.groups import shares_group
from hvdarts.loaders.sets.hashing import hash_names, identify_images, with_hashes
from hvdarts.loaders.sets.scoring_splits import open_test
from hvdarts.loaders.sets.splitting import SplitPlan
from hvdarts.models.provenance import HELD_OUT, NO_GROUPS, DataRecord, HeldOutImages
from hvdarts.utils.errors import UsageError


def _is_packed(source: ImageSource) -> bool:
    return isinstance(source.store, RangeStore) and source.store.checksums is not None


def _describe_split_change(packed: Dataset, current: Dataset, index: ListingIndex) -> str | None:
    """Return how a pack's training and validation images differ from the `current` originals."""
    assert packed.pack
    record = DataRecord(packed.pack.fingerprint, packed.pack.partial_hash)
    if not current.needs_pack:
        current = hash_dataset(current, index)
        if packed.pack.partial_hash and not has_only_partial_hashes(packed.train):
            record = replace(record, whole_content=hash_dataset(packed, index).content_hash)
    return describe_data_change(record, current)


def _describe_test_change(
    packed: ImageSource, pack: PackInfo, source_paths: DataPaths, index: ListingIndex
) -> str | None:
    """Return how a pack's test images differ from the originals at `source_paths`."""
    current = open_test(source_paths, index).source
    current = match_classes(current, packed.classes, "the pack lacks", "test")
    same_labels = np.array_equal(packed.labels, current.labels)
    if not (same_labels and packed.encoded_names() == current.encoded_names()):
        return "test images' file names or labels"
    if not pack.partial_hash:  # The pack recorded no hashes of the originals.
        return None
    identities = {identify_images(with_hashes(test, "test", index)) for test in (packed, current)}
    return "test images' pixels" if len(identities) > 1 else None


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
        assert detected.train and detected.val
        packed = Dataset("", detected.train(), detected.val(), pack=pack)
    with suppress(UsageError, TypeError, OSError):
        source_paths = DataPaths(**pack.source_options, save_index=paths.save_index)
        index = source_paths.index()
        held = HeldOutImages(hash_names(packed.val)) if detected.val_origin == HELD_OUT else None
        current = split_dataset(source_paths, index, SplitPlan(pack.split_rule, val=held))
        knows_groups = packed.train.groups_are_recorded or paths.group_by == NO_GROUPS
        if not knows_groups and shares_group(current.val, current.train).any():
            return (
                f"it does not know that its source, {source_paths}, groups images by "
                f"{current.train.grouped_by}, and some groups are in two of its splits"
            )
        changes = _describe_split_change(packed, current, index)
        if detected.test and not changes:
            changes = _describe_test_change(detected.test(), pack, source_paths, index)
        if changes:
            return f"its source, {source_paths}, has changed in its {changes} since it was packed"
    return None


def require_current_pack(paths: DataPaths, accepted: bool, *sources: ImageSource) -> list[str]:
    """Raise a UsageError if any of `sources` was read from a pack that is out of date.

    If --accept-changed-data was given (`accepted`), return a note to print instead.
    """
    stale = describe_staleness(paths, *sources)
    if stale and not accepted:
        raise UsageError(
            f"The pack {paths.data} is out of date: {stale}. Pack the data again; to use the pack "
            "as it is, add --accept-changed-data."
        )
    return [f"The pack is used as it is, although {stale}."] if stale else []
