"""Records which data a run uses, and detects later whether that data has changed."""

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
    """Return the hashes, summary and sizes that a run saves to identify its data set."""
    counts = {"classes": len(dataset.classes)}
    counts |= {split: len(source) for split, source in dataset.splits.items()}
    shrunk = (dataset.pack and dataset.pack.shrunk) or "no"
    return DataRecord(dataset.fingerprint, dataset.content_hash, dataset.summary, counts, shrunk)


def describe_data_change(stored: DataRecord, dataset: Dataset) -> str | None:
    """Return how `dataset` differs from the data that an earlier run recorded in `stored`.

    The result is "file names or labels", "pixels", or None if nothing differs. A copy made by
    `hvdarts pack` counts as the same data as its original.
    """
    changed = Provenance(stored).differences(Provenance(_data_record(dataset)))
    if "data" in changed:
        return "file names or labels"
    return "pixels" if "pixels" in changed else None


def _used_images(dataset: Dataset) -> UsedImages:
    """Return the hashes of the images in `dataset` that a run learns from.

    A run saves these hashes, so that later evaluation can exclude the images.
    """
    sources = dataset.splits.values() if dataset.learns_on_both_splits else [dataset.train]
    used = used_images_of(*sources, hash_all=is_small(dataset))
    if dataset.content_hash or not dataset.pack:
        return used
    # The hashes of this pack's original images are unknown, so also describe the split by its
    # classes, size and fingerprint.
    split_record = LegacySplitRecord(
        classes=hash_strings(dataset.all_classes or dataset.classes),
        images=len(dataset.train) + len(dataset.val),
        fingerprint=dataset.pack.fingerprint,
        val_fraction=dataset.read_options["val_fraction"],
        packed=True,
    )
    return replace(used, unmarked=(split_record,))


def record_dataset(before: Provenance, dataset: Dataset) -> Provenance:
    """Add a description of `dataset` to `before`, a run's metadata, and return the updated copy.

    The description says how `dataset` was split, and holds hashes of the images that the run learns
    from. The images must already be hashed.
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
