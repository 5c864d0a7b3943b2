"""Records a data set in a run's provenance, and compares a data set with such a record."""

from dataclasses import replace

from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.marks import known
from hvdarts.loaders.sets.unseen import is_small, seen_in
from hvdarts.models.provenance import Data, Provenance, Seen, Splits, Unmarked, digest_of


def _data(dataset: Dataset) -> Data:
    """Return the provenance record of a data set: its hashes, its summary and its sizes."""
    counts = {"classes": len(dataset.classes)}
    counts |= {split: len(source) for split, source in dataset.splits.items()}
    shrunk = (dataset.pack and dataset.pack.shrunk) or "no"
    return Data(dataset.fingerprint, dataset.content, dataset.summary, counts, shrunk)


def data_changes(stored: Data, dataset: Dataset) -> str | None:
    """Return what differs between a stored run's data and `dataset`, in words, or None if nothing
    does.

    A pack counts as the same data as the images that it was made from.
    """
    changed = Provenance(stored).differences(Provenance(_data(dataset)))
    if "data" in changed:
        return "file names or labels"
    return "pixels" if "pixels" in changed else None


def _learnt(dataset: Dataset) -> Seen:
    """Return a record of the images that a run on `dataset` learns from, for later leakage checks.

    If `dataset` is a pack whose original images are unknown, the record also describes the split by
    its classes, size and fingerprint.
    """
    sources = dataset.splits.values() if dataset.all_learnt else [dataset.train]
    used = seen_in(*sources, whole=is_small(dataset))
    if dataset.content or not dataset.pack:
        return used
    split_record = Unmarked(
        classes=digest_of(dataset.all_classes or dataset.classes),
        images=len(dataset.train) + len(dataset.val),
        fingerprint=dataset.pack.fingerprint,
        val_fraction=dataset.reading["val_fraction"],
        packed=True,
    )
    return replace(used, unmarked=(split_record,))


def going_on_with(before: Provenance, dataset: Dataset) -> Provenance:
    """Return the provenance `before`, updated for a run that now trains or searches on `dataset`.

    The data set's images must already be hashed.
    """
    all_classes = dataset.all_classes
    splits = Splits(
        reading=dataset.reading,
        rule=dataset.rule,
        val_origin=dataset.val_origin,
        test_origin=dataset.test_origin,
        val=dataset.held_for_val,
        test=dataset.held_for_test,
        chose=known(dataset.val.marks),
        classes=list(dataset.classes) if all_classes else None,
        all_classes=list(all_classes) if all_classes else None,
    )
    updated = replace(before, data=_data(dataset), splits=splits)
    if dataset.all_learnt:
        return replace(updated, searched=before.searched | _learnt(dataset))
    return replace(updated, trained=before.trained | _learnt(dataset))
