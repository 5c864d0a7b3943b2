"""A data set's part of a run's provenance."""

from dataclasses import replace

from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.marks import known
from hvdarts.loaders.sets.unseen import is_small, seen_in
from hvdarts.models.provenance import Data, Provenance, Seen, Splits, Unmarked, digest_of


def _data(dataset: Dataset) -> Data:
    counts = {"classes": len(dataset.classes)}
    counts |= {split: len(source) for split, source in dataset.splits.items()}
    shrunk = (dataset.pack and dataset.pack.shrunk) or "no"
    return Data(dataset.fingerprint, dataset.content, dataset.summary, counts, shrunk)


def data_changes(then: Data, dataset: Dataset) -> str | None:
    """In what the images differ from a stored run's. A pack has those of its source."""
    changed = Provenance(then).differences(Provenance(_data(dataset)))
    return (
        "file names or labels" if "data" in changed else "pixels" if "pixels" in changed else None
    )


def _learnt(dataset: Dataset) -> Seen:
    sources = dataset.splits.values() if dataset.all_learnt else [dataset.train]
    seen = seen_in(*sources, whole=is_small(dataset))
    if dataset.content or not dataset.pack:
        return seen
    outline = Unmarked(
        classes=digest_of(dataset.all_classes or dataset.classes),
        images=len(dataset.train) + len(dataset.val),
        fingerprint=dataset.pack.fingerprint,
        val_fraction=dataset.reading["val_fraction"],
        packed=True,
    )
    return replace(seen, unmarked=(outline,))


def going_on_with(before: Provenance, dataset: Dataset) -> Provenance:
    """That of a run which now learns from this marked set."""
    whole = dataset.all_classes
    splits = Splits(
        reading=dataset.reading,
        rule=dataset.rule,
        val_origin=dataset.val_origin,
        test_origin=dataset.test_origin,
        val=dataset.held_for_val,
        test=dataset.held_for_test,
        chose=known(dataset.val.marks),
        classes=list(dataset.classes) if whole else None,
        all_classes=list(whole) if whole else None,
    )
    now = replace(before, data=_data(dataset), splits=splits)
    if dataset.all_learnt:
        return replace(now, searched=before.searched | _learnt(dataset))
    return replace(now, trained=before.trained | _learnt(dataset))
