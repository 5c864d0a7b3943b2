"""Detects a stale pack: one whose source data has changed since it was packed."""

import os
from contextlib import suppress

from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.datasets import Division, divide
from hvdarts.loaders.sets.finding import DataPaths
from hvdarts.loaders.sets.record import data_changes
from hvdarts.loaders.sets.unseen import with_marks
from hvdarts.models.provenance import Data
from hvdarts.utils.errors import UsageError


def staleness(dataset: Dataset) -> str | None:
    """Return a description of how a pack's source data has changed since packing, or None.

    The result is also None if `dataset` is not a pack, or if its source is gone or unreadable.
    """
    pack = dataset.pack
    if not (pack and os.path.exists(pack.source.get("data", ""))):
        return None
    with suppress(UsageError, TypeError):
        paths = DataPaths(**pack.source, remember=False)
        index = paths.index()
        current = divide(paths, index, Division(pack.rule))
        if not current.needs_pack:
            current = with_marks(current, index)
        changes = data_changes(Data(pack.fingerprint, pack.content), current)
        if changes:
            return f"its source, {paths}, has changed in its {changes} since it was packed"
    return None
