"""Records which data a run uses, and detects later whether that data has changed."""

import hashlib
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.content_hashes import (
    CONTENT,
    PARTIAL,
    UNKNOWN_HASH,
    has_only_partial_hashes,
)
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.hashing import (
    content_hashes,
    hash_names,
    is_small,
    known_hashes,
    photo_hashes,
    sample_indices,
    with_hashes,
)
from hvdarts.models.provenance import (
    HELD_OUT,
    DataRecord,
    HeldOutImages,
    LegacySplitRecord,
    Provenance,
    SplitRecord,
    UsedImages,
    hash_strings,
)


def _combine(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes[hashes != UNKNOWN_HASH].tobytes()).hexdigest()[:32]


def hash_dataset(dataset: Dataset, index: ListingIndex) -> Dataset:
    """Return `dataset` with the hashes that a run records: of single images, and of them all.

    Of a large data set, a run records the validation images and a sample of the training images.
    """
    small, pack = is_small(dataset.train), dataset.pack
    splits, recorded = {}, []
    for role, source in dataset.splits.items():
        chosen = np.arange(len(source)) if small else sample_indices(source)
        is_scored = role == "val" and not dataset.learns_on_both_splits
        splits[role] = hashed = with_hashes(source, role, index, None if is_scored else chosen)
        assert hashed.hashes is not None
        recorded.append(hashed.hashes[chosen])
    hashes = np.concatenate(recorded)
    partial_hash, content_hash = _combine(hashes[:, PARTIAL]), _combine(hashes[:, CONTENT])
    if pack and not (pack.partial_hash or pack.is_exact_copy):
        partial_hash = ""  # The pack has neither the hashes nor the bytes of its original images.
    if not partial_hash or has_only_partial_hashes(dataset.train):
        content_hash = ""
    train, val, held_out_val = splits["train"], splits["val"], None
    if dataset.val_origin == HELD_OUT and not dataset.learns_on_both_splits:
        contents = known_hashes(content_hashes(val)) if small else None
        held_out_val = HeldOutImages(hash_names(val), contents)
    hashed_dataset = replace(dataset, train=train, val=val, held_out_val=held_out_val)
    return replace(hashed_dataset, partial_hash=partial_hash, content_hash=content_hash)


def _data_record(dataset: Dataset) -> DataRecord:
    """Return the hashes, summary and sizes that a run saves to identify its data set."""
    counts = {"classes": len(dataset.classes)}
    counts |= {split: len(source) for split, source in dataset.splits.items()}
    shrunk = (dataset.pack and dataset.pack.shrunk) or "no"
    return DataRecord(
        dataset.fingerprint,
        dataset.partial_hash,
        dataset.summary,
        counts,
        shrunk,
        dataset.content_hash,
    )


def describe_data_change(stored: DataRecord, dataset: Dataset) -> str | None:
    """Return how `dataset` differs from the data that an earlier run recorded in `stored`.

    The result is "file names or labels", "pixels", or None if nothing differs. A copy made by
    `hvdarts pack` counts as the same data as its original.
    """
    changed = Provenance(stored).differences(Provenance(_data_record(dataset)))
    if "data" in changed:
        return "file names or labels"
    return "pixels" if "pixels" in changed else None


def _sample(source: ImageSource) -> ImageSource:
    return source.select(sample_indices(source))


def _used_images(dataset: Dataset) -> UsedImages:
    """Return the hashes of the images in `dataset` that a run learns from.

    A run saves these hashes, so that later evaluation can exclude the images.
    """
    sources = dataset.splits.values() if dataset.learns_on_both_splits else [dataset.train]
    if is_small(dataset.train):
        used = UsedImages(contents=photo_hashes(*sources))
    else:
        used = UsedImages(sample=photo_hashes(*map(_sample, sources)))
    if dataset.partial_hash or not dataset.pack:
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
        chose=known_hashes(content_hashes(dataset.val)),
        classes=list(dataset.classes) if all_classes else None,
        all_classes=list(all_classes) if all_classes else None,
    )
    updated = replace(before, data=_data_record(dataset), splits=splits)
    if dataset.learns_on_both_splits:
        return replace(updated, searched=before.searched | _used_images(dataset))
    return replace(updated, trained=before.trained | _used_images(dataset))
