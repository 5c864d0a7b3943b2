"""Keeping an image that has trained a network, or guided its search, out of its scores."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import Dataset, FileStore, Source
from hvdarts.loaders.sets.held_out import Parts, hold_out_by_rank, parts
from hvdarts.loaders.sets.marks import MOST_READ, ONE_IN, known, marked, name_marks, sample_of
from hvdarts.models.errors import Caution
from hvdarts.models.provenance import BY_RANK, HELD_OUT, Held, Seen, Unmarked, digest_of
from hvdarts.utils.errors import UsageError, some

# Public sets have a few copies across their splits. Of our own share, more may be lost.
MOST_COPIES, MOST_OF_HELD = 0.05, 0.34
PLACEHOLDER_COPIES = 5


def seen_in(*sources: Source, whole: bool) -> Seen:
    """Of marked sources. A blank that stands in several classes is no image of any."""
    if not (sources := tuple(own for own in sources if own.marks is not None)):
        return Seen()
    marks = np.concatenate([own.marks for own in sources])  # type: ignore[misc]
    labels = np.concatenate([own.labels for own in sources])[marks != 0]
    values, places, counts = np.unique(marks[marks != 0], return_inverse=True, return_counts=True)
    one_label = np.zeros(len(values), labels.dtype)
    one_label[places] = labels
    mixed = np.bincount(places, labels != one_label[places], len(values)) > 0
    values = values[~(mixed & (counts >= PLACEHOLDER_COPIES))]
    return Seen(contents=values) if whole else Seen(sample=values)


def _leak(where: str, source: Source, found: list[int], held_out: bool) -> UsageError:
    fix = (
        "Give the same --val-fraction and --val-from-train as then (to search.py too), or other "
        "images as --val-dir."
        if held_out
        else "Keep each image in one split (hvdarts check lists them), or give other images as "
        "--val-dir. To score training images, pass --split train to infer.py."
    )
    return UsageError(
        f"The {where} include some that trained this network or guided its search "
        f"({some([source.name(i) for i in found[:1000]], 3)}), so their score would be false. {fix}"
    )


def without_seen(source: Source, seen: Seen, held_out: bool, where: str) -> Source:
    """`source` is marked. A few seen images are left out, and many are refused."""
    assert source.marks is not None
    if len(seen.sample) and (sample := sample_of(source)):
        found = [i for i in sample if source.marks[i] in seen.sample]
        if len(found) > MOST_COPIES * len(sample):
            raise _leak(where, source, found, held_out)
    found = np.flatnonzero(np.isin(source.marks, seen.sample)).tolist()  # Even if renamed.
    if len(found) > max(MOST_OF_HELD * len(source) / ONE_IN, 2):
        raise _leak(where, source, found, held_out)
    rest, copies = parts(source, mask := np.isin(source.marks, seen.contents))
    if not len(copies):
        return source
    if len(copies) > max((MOST_OF_HELD if held_out else MOST_COPIES) * len(source), len(rest) > 0):
        raise _leak(where, source, np.flatnonzero(mask).tolist(), held_out)
    return rest.noting(
        Caution(
            f"{len(copies):,} of the {where} are left out, as they or their copies trained "
            f"this network or guided its search: {some(map(copies.name, range(len(copies))), 3)}."
        )
    )


def require_other_data(source: Source, seen: Seen, where: str) -> None:
    """For images with no split, of which none may be a stored run's."""
    if any(_alike(own, digest_of(source.classes), len(source)) for own in seen.unmarked):
        raise _unknown_split(where)


def _alike(earlier: Unmarked, classes: str, images: int) -> bool:
    """A separate test set may well have the same classes, but seldom the size too."""
    return earlier.classes == classes and 2 * images > earlier.images


def _unknown_split(where: str) -> UsageError:
    return UsageError(
        f"{where} may hold images that trained this network or guided its search, and its file is "
        "too old to say which. Give the data and --val-fraction as they were, or other images as "
        "--val-dir; for an old export, give the run's checkpoint."
    )


def as_held_before(source: Source, level: int, seen: Seen, where: str) -> Parts | None:
    """What an unmarked run or search left out of `source`. None if none of them read it."""
    for earlier in seen.unmarked:
        if earlier.held[level:]:
            named = np.isin(name_marks(source), earlier.held[level])
            if 2 * named.sum() > len(earlier.held[level]) and 2 * len(source) > earlier.images:
                return parts(source, named)
        if not _alike(earlier, digest_of(source.classes), len(source)):
            continue
        if earlier.val_fraction and not (level or earlier.held):
            rest, held = hold_out_by_rank(source, earlier.val_fraction)
            if earlier.fingerprint == Dataset("", rest, held).fingerprint:
                return rest, held
            if not earlier.fingerprint and len(rest) == earlier.images:
                return rest, held
        raise _unknown_split(where)
    return None


def as_packed_before(pack: Dataset, seen: Seen, where: str) -> Source:
    """The same for the validation images of a pack, which cannot be drawn again."""
    assert pack.pack
    val, by_rank = pack.val, pack.pack.rule == BY_RANK
    for earlier in seen.unmarked:
        drew_alike = by_rank and not earlier.fingerprint and earlier.images in (0, len(pack.train))
        if drew_alike or earlier.fingerprint in (pack.fingerprint, pack.pack.fingerprint):
            continue
        named = np.isin(name_marks(val), earlier.held[0] if earlier.held else [])
        alike = _alike(earlier, digest_of(pack.classes), len(pack.train) + len(val))
        if 2 * named.sum() > len(val):
            val = val.select(np.flatnonzero(named))
        elif alike and pack.val_origin == HELD_OUT:
            raise _unknown_split(where)
    return val


def _require_other_files(train: Source, val: Source, where: str) -> None:
    """Links, lists and nested folders can lead two splits to one file."""
    if not (isinstance(train.store, FileStore) and isinstance(val.store, FileStore)):
        return
    assert train.marks is not None and val.marks is not None
    shared = np.intersect1d(known(val.marks), seen_in(train, whole=True).contents)
    for mark in shared[:1000]:
        for j in np.flatnonzero(train.marks == mark)[:PLACEHOLDER_COPIES].tolist():
            one = os.path.join(val.store.root, val.name(int(np.argmax(val.marks == mark))))
            other = os.path.join(train.store.root, train.name(j))
            with suppress(OSError):
                if os.path.samefile(one, other):
                    raise UsageError(
                        f"The splits of {where} share files: {one} is the training image {other}. "
                        "Keep each file in one split."
                    )


def is_small(dataset: Dataset) -> bool:
    return len(dataset.train) <= MOST_READ


def with_marks(dataset: Dataset, index: Index) -> Dataset:
    whole, pack = is_small(dataset), dataset.pack
    train, val = (marked(source, role, index, whole) for role, source in dataset.splits.items())
    marks = np.concatenate([train.marks, val.marks])  # type: ignore[list-item]
    content = hashlib.sha256(marks[marks != 0].tobytes()).hexdigest()[:32]
    held = dataset.val_origin == HELD_OUT and not dataset.all_learnt
    return replace(
        dataset,
        train=train,
        val=val,
        content="" if pack and not (pack.content or pack.copied) else content,
        held_for_val=Held(name_marks(val), known(val.marks) if whole else None) if held else None,
    )


def kept_apart(dataset: Dataset, index: Index, seen: Seen, where: str) -> Dataset:
    """Of a marked set: with no validation image that it trains on or that was `seen` before."""
    if len(seen.contents) and not is_small(dataset):
        dataset = replace(dataset, val=marked(dataset.val, "val", index, whole=True))
    _require_other_files(dataset.train, dataset.val, where)
    drawn_here = dataset.held_out or not dataset.pack
    val = dataset.val if drawn_here else as_packed_before(dataset, seen, where)
    seen |= seen_in(dataset.train, whole=is_small(dataset))
    val = without_seen(val, seen, dataset.val_origin == HELD_OUT, f"validation images of {where}")
    return replace(dataset, val=val, identity=dataset.fingerprint)
