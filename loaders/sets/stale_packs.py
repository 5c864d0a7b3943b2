"""Detects that the original data has changed since `hvdarts pack` made a packed copy of it."""

import os
from contextlib import suppress

from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.data_provenance import describe_data_change, hash_dataset
from hvdarts.loaders.sets.datasets import SplitPlan, split_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.models.provenance import DataRecord
from hvdarts.utils.errors import UsageError


def describe_staleness(dataset: Dataset) -> str | None:
    """Return a message if `dataset` is a copy made by `hvdarts pack` whose original has changed.

    The message says what changed. Returns None if nothing has changed, if `dataset` is not such a
    copy, or if the original is gone or unreadable.
    """
    pack = dataset.pack
    if not (pack and os.path.exists(pack.source_options.get("data", ""))):
        return None
    with suppress(UsageError, TypeError):
        paths = DataPaths(**pack.source_options, save_index=False)
        index = paths.index()
        current = split_dataset(paths, index, SplitPlan(pack.split_rule))
        if not current.needs_pack:
            current = hash_dataset(current, index)
        changes = describe_data_change(DataRecord(pack.fingerprint, pack.partial_hash), current)
        if changes:
            return f"its source, {paths}, has changed in its {changes} since it was packed"
    return None
