"""Matches one list of class names to another, and recognises ImageNet's classes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import ImageSource, is_number
from hvdarts.loaders.labels.spellings import has_merge_conflict, respell_classes
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.models.files.class_names import imagenet_names
from hvdarts.utils.errors import UsageError, join_first

MAX_CLASSES = 1_000_000
_ARRAY_ROW = re.compile(r"(train|val|test)/\d+")


def are_all_numbers(classes: Sequence[str]) -> bool:
    """Return whether every class name is a whole number."""
    return all(map(is_number, classes))


def numbered_classes(labels: np.ndarray, folder: Path) -> list[str]:
    """Return the class names for integer `labels`, read from classes.txt in `folder`.

    If there is no such file, the names are "0", "1" and so on, up to the largest label.
    """
    count, names_file = int(labels.max(initial=0)) + 1, folder / "classes.txt"
    if count > MAX_CLASSES:
        raise UsageError(
            f"{folder} has the label {count - 1:,}, over the limit of {MAX_CLASSES:,}."
        )
    if not names_file.exists():
        return [str(label) for label in range(count)]
    names = [name for _, name in numbered_lines(names_file)]
    if len(names) < count or len(set(names)) < len(names):
        raise UsageError(f"{names_file} must name {count} different classes, one on each line.")
    return names


def _first_synonym(description: str) -> str:
    """Return the text before the first comma of a class name, in lower case without punctuation.

    For example, the ImageNet class "tench, Tinca tinca" gives "tench".
    """
    return re.sub(r"[\W_]", "", description.partition(",")[0].lower())


def _is_imagenet_in_english(classes: Sequence[str]) -> bool:
    """Return whether `classes` are ImageNet's 1,000 English class names, in the standard order.

    Up to ten names may differ, since published lists disagree on a few, such as "crane".
    """
    if len(classes) != len(WNIDS) or _first_synonym(classes[0]) != "tench":
        return False
    pairs = zip(classes, imagenet_names(), strict=True)
    return sum(_first_synonym(name) != _first_synonym(usual) for name, usual in pairs) <= 10


def as_wnids(classes: Sequence[str]) -> Sequence[str] | None:
    """Return the WordNet id of each class, or None unless all are ImageNet classes.

    The classes may be named by id or in English.
    """
    if set(classes) <= set(WNIDS):
        return classes
    if _is_imagenet_in_english(classes):
        return WNIDS
    if len(classes) > len(WNIDS):
        return None
    words = [_first_synonym(name.removesuffix(" bird")) for name in imagenet_names()]
    counts = Counter(words)
    ids = {word: wnid for word, wnid in zip(words, WNIDS, strict=True) if counts[word] == 1}
    wnids = [ids.get(_first_synonym(name), "") for name in classes]
    return wnids if all(wnids) and len(set(wnids)) == len(wnids) else None


def are_same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two lists hold the same classes in the same order.

    For ImageNet, one list may use WordNet ids and the other English names.
    """
    return list(first) == list(second) or all(
        list(classes) == WNIDS or _is_imagenet_in_english(classes) for classes in (first, second)
    )


def _match_imagenet_classes(source: ImageSource, classes: Sequence[str]) -> ImageSource | None:
    """Return `source` relabelled to index into `classes`, matching ImageNet classes by WordNet id.

    This lets "tench" match n01440764. Returns None if `source` or `classes` has a non-ImageNet
    class, if neither uses ids, or if an image's class is missing from `classes`.
    """
    target_ids = as_wnids(classes)
    if target_ids is None:
        return None
    source_ids = as_wnids(source.classes)
    if source_ids is None:
        return None
    renamed = replace(source, classes=source_ids)
    is_covered = set(renamed.used_classes()) <= set(target_ids)
    uses_ids = not set(WNIDS).isdisjoint({*classes, *source.classes})
    if not (is_covered and uses_ids):
        return None
    return replace(renamed.relabel(target_ids), classes=classes)


def require_standard_numbering(source: ImageSource, meaning: str) -> None:
    """Raise a UsageError if the numeric labels of `source` may not match a network's class indices.

    Two cases are refused: labels that may count from 1, and 1,000 classes read from array files
    such as .npz. `meaning` is an example for the error message, such as "0 is cat".
    """
    if len(source.classes) == len(WNIDS) and _ARRAY_ROW.fullmatch(source.name(0)):
        raise UsageError(
            "These arrays may number their 1,000 classes in the order of ImageNet's devkit, as "
            "downsampled ImageNet does, and that is not the order of its folders. Put a "
            f"classes.txt with the wnid of each number beside them; or if {meaning}, and so on, "
            "pass --class-order number."
        )
    if min(map(int, source.used_classes()), default=0):
        raise UsageError(
            f"The labels ({join_first(source.used_classes(), 3)}) are numbers with no 0, so they "
            f"may count from 1. If they do, number them from 0 or name them; if {meaning}, pass "
            "--class-order number."
        )


def is_reordered_imagenet(classes: Sequence[str]) -> bool:
    """Return whether `classes` are ImageNet's English class names, but not in the standard order.

    It is enough that over 900 of the 1,000 names are recognised.
    """
    if len(classes) != len(WNIDS) or set(classes) <= set(WNIDS) or _is_imagenet_in_english(classes):
        return False
    words = set(map(_first_synonym, imagenet_names()))
    return sum(_first_synonym(name) in words for name in classes) > 900


def match_classes(
    source: ImageSource,
    classes: Sequence[str],
    lacking_phrase: str,
    split: str = "validation",
    order: str | None = None,
) -> ImageSource:
    """Return the split `source`, relabelled so that its labels index into `classes`.

    Classes are matched by name, or by position if either list of classes has only numbers. A
    doubtful match by position raises a UsageError, unless `order` is "number". An unmatched class
    also raises a UsageError. `lacking_phrase` is part of that message, such as "ImageNet lacks".
    """
    if has_merge_conflict(source, classes):
        raise UsageError(
            f"Some {split} labels look alike and were merged into one class, but the network has "
            "separate classes for such labels. Score folders that are named exactly as the "
            "network's classes, with --class-folders literal."
        )
    if set(source.used_classes()) <= set(classes):
        return source.relabel(classes)
    respelled = respell_classes(source, classes)
    used = set(source.used_classes())
    unknown = sorted(set(respelled.used_classes()) - set(classes))
    if not unknown:
        return respelled.relabel(classes)
    if are_all_numbers(list(used)) and not any(map(is_number, classes)):
        numbers = set(map(int, used))
        if max(numbers) < len(classes) and len(numbers) == len(used):
            if order != "number":
                require_standard_numbering(source, f"0 is {classes[0]}")
            named = [classes[int(n)] if n in used else n for n in source.classes]
            return replace(source, classes=named).relabel(classes)
    elif are_all_numbers(classes) and not are_all_numbers(list(used)):
        if len(source.classes) == len(classes):
            pairs = join_first(
                (f"{a} is {b}" for a, b in zip(source.classes, classes, strict=True)), 3
            )
            if order != "number":
                raise UsageError(
                    f"The {split} classes have names, but the classes that they must match have "
                    f"only numbers. If both are in the same order ({pairs}), pass --class-order "
                    "number; if not, rename each class to its number."
                )
            note = f"The {split} classes are matched by their order: {pairs}."
            return replace(source, classes=classes).with_notes(note)
    else:
        renamed = _match_imagenet_classes(source, classes)
        if renamed:
            return renamed
    raise UsageError(
        f"The {split} images have classes that {lacking_phrase}: {join_first(unknown)}. Classes "
        "are matched by name, and numbers count from 0; rename or remove them."
    )


def is_imagenet(val: ImageSource) -> bool:
    """Return whether a validation split looks like ImageNet's.

    It does if it has ImageNet's class names, or ImageNet's file names, or exactly 50,000 images in
    1,000 classes.
    """
    has_wnids = all(re.fullmatch(r"n\d{8}", name) for name in val.classes)
    has_exact_size = (len(val.classes), len(val)) == (1000, 50_000)
    return (
        has_wnids
        or has_exact_size
        or "ILSVRC2012_val_" in val.name(0)
        or _is_imagenet_in_english(val.classes)
    )
