"""Records a data set in a run's provenance, and compares a data set with such a record."""

from dataclasses import replace

from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.hashing import known_hashes
from hvdarts.loaders.sets.leakage import is_small, used_images_of
from hvdarts.models.provenance import (
    DataRecord,
    LegacySplitRecord,
    Provenance,
    SplitRecord,
    UsedImages,
    hash_strings,
)


def _data_record(dataset: Dataset) -> DataRecord:
    """Return the provenance record of a data set: its hashes, its summary and its sizes."""
    counts = {"classes": len(dataset.classes)}
    counts |= {split: len(source) for split, source in dataset.splits.items()}
    shrunk = (dataset.pack and dataset.pack.shrunk) or "no"
    return DataRecord(dataset.fingerprint, dataset.content_hash, dataset.summary, counts, shrunk)


def describe_data_change(stored: DataRecord, dataset: Dataset) -> str | None:
    """Return what differs between a stored run's data and `dataset`, in words, or None if nothing
    does.

    A pack counts as the same data as the images that it was made from.
    """
    changed = Provenance(stored).differences(Provenance(_data_record(dataset)))
    if "data" in changed:
        return "file names or labels"
    return "pixels" if "pixels" in changed else None


def _used_images(dataset: Dataset) -> UsedImages:
    """Return a record of the images that a run on `dataset` learns from, for later leakage checks.

    If `dataset` is a pack whose original images are unknown, the record also describes the split by
    its classes, size and fingerprint.
    """
    sources = dataset.splits.values() if dataset.learns_on_both_splits else [dataset.train]
    used = used_images_of(*sources, hash_all=is_small(dataset))
    if dataset.content_hash or not dataset.pack:
        return used
    split_record = LegacySplitRecord(
        classes=hash_strings(dataset.all_classes or dataset.classes),
        images=len(dataset.train) + len(dataset.val),
        fingerprint=dataset.pack.fingerprint,
        val_fraction=dataset.read_options["val_fraction"],
        packed=True,
    )
    return replace(used, unmarked=(split_record,))


def record_dataset(before: Provenance, dataset: Dataset) -> Provenance:
    """Return the provenance `before`, updated for a run that now trains or searches on `dataset`.

    The data set's images must already be hashed.
    """
    all_classes = dataset.all_classes
    splits = SplitRecord(
        reading=dataset.read_options,
        rule=dataset.split_rule,
        val_origin=dataset.val_origin,
        test_origin=dataset.test_origin,
        val=dataset.held_out_val,
        test=dataset.held_out_test,
        chose=known_hashes(dataset.val.content_hashes),
        classes=list(dataset.classes) if all_classes else None,
        all_classes=list(all_classes) if all_classes else None,
    )
    updated = replace(before, data=_data_record(dataset), splits=splits)
    if dataset.learns_on_both_splits:
        return replace(updated, searched=before.searched | _used_images(dataset))
    return replace(updated, trained=before.trained | _used_images(dataset))
