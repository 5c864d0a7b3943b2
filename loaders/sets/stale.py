"""Whether a pack still holds what its source does."""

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
    """In words. A source that is gone, or cannot be read from here, says nothing."""
    pack = dataset.pack
    if not (pack and os.path.exists(pack.source.get("data", ""))):
        return None
    with suppress(UsageError, TypeError):
        paths = DataPaths(**pack.source, remember=False)
        now = divide(paths, index := paths.index(), Division(pack.rule))
        now = now if now.needs_pack else with_marks(now, index)
        if changes := data_changes(Data(pack.fingerprint, pack.content), now):
            return f"its source, {paths}, has changed in its {changes} since it was packed"
    return None
