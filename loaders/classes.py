"""Class names: matching two sets of them, and recognising ImageNet's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from loaders.source import Source, is_number
from loaders.tables import numbered_lines
from loaders.wnids import WNIDS
from models.class_names import imagenet_names
from utils.errors import UsageError, some

MOST_CLASSES = 1_000_000


def are_indices(classes: Sequence[str]) -> bool:
    return all(map(is_number, classes))


def numbered_classes(labels: np.ndarray, folder: Path) -> list[str]:
    """Names for labels that are indices: from `classes.txt` in `folder`, or the numbers."""
    count, listed = int(labels.max(initial=0)) + 1, folder / "classes.txt"
    if count > MOST_CLASSES:
        raise UsageError(
            f"{folder} has the label {count - 1:,}, over the limit of {MOST_CLASSES:,}."
        )
    if not listed.exists():
        return [str(label) for label in range(count)]
    names = [name for _, name in numbered_lines(listed)]
    if len(names) < count or len(set(names)) < len(names):
        raise UsageError(f"{listed} must name {count} different classes, one on each line.")
    return names


def _first_name(words: str) -> str:
    """ImageNet's first class is "tench" to some and "tench, Tinca tinca" to others."""
    return re.sub(r"[\W_]", "", words.partition(",")[0].lower())


def _in_imagenet_order(classes: Sequence[str]) -> bool:
    """All of ImageNet's classes in words. Lists differ in a few, such as the two cranes."""
    if len(classes) != len(WNIDS) or _first_name(classes[0]) != "tench":
        return False
    pairs = zip(classes, imagenet_names(), strict=True)
    return sum(_first_name(own) != _first_name(usual) for own, usual in pairs) <= 10


def as_wnids(classes: Sequence[str]) -> Sequence[str] | None:
    """The wnid of each class, if all are ImageNet's, as wnids or in words."""
    if set(classes) <= set(WNIDS):
        return classes
    if _in_imagenet_order(classes):
        return WNIDS
    if len(classes) > len(WNIDS):
        return None
    words = [_first_name(name.removesuffix(" bird")) for name in imagenet_names()]
    counts = Counter(words)
    ids = {word: wnid for word, wnid in zip(words, WNIDS, strict=True) if counts[word] == 1}
    found = [ids.get(_first_name(name), "") for name in classes]
    return found if all(found) and len(set(found)) == len(found) else None


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """In the same order, though one may call ImageNet's by wnid and the other in words."""
    return list(first) == list(second) or all(
        list(classes) == WNIDS or _in_imagenet_order(classes) for classes in (first, second)
    )


def _as_imagenet(source: Source, classes: Sequence[str]) -> Source | None:
    if (known := as_wnids(classes)) is None or (own := as_wnids(source.classes)) is None:
        return None
    renamed = replace(source, classes=own)
    if not set(renamed.used_classes()) <= set(known) or set(WNIDS).isdisjoint(
        {*classes, *source.classes}
    ):
        return None
    return replace(renamed.relabel(known), classes=classes)


def match_classes(
    source: Source,
    classes: Sequence[str],
    owner: str,
    split: str = "validation",
    order: str | None = None,
) -> Source:
    """Label `source` with `classes`: by name, or by place where one side has only numbers."""
    used = set(source.used_classes())
    unknown = sorted(used - set(classes))
    if not unknown:
        return source.relabel(classes)
    if are_indices(list(used)) and not any(map(is_number, classes)):
        numbers = set(map(int, used))
        if max(numbers) < len(classes) and len(numbers) == len(used):
            named = [classes[int(n)] if n in used else n for n in source.classes]
            note = (
                f"warning: the {split} classes are numbers from {min(numbers)}, and 0 is taken "
                f"to be {classes[0]}. If they count from 1, name them as the classes are named."
            )
            matched = replace(source, classes=named).relabel(classes)
            return matched.noting(*[note] * (min(numbers) == 1))
    elif are_indices(classes) and not are_indices(list(used)):
        if len(source.classes) == len(classes):
            pairs = (f"{a} is {b}" for a, b in zip(source.classes, classes, strict=True))
            note = f"The {split} classes are matched by their order: {some(pairs, 3)}."
            return replace(source, classes=classes).noting(note)
    elif renamed := _as_imagenet(source, classes):
        return renamed
    raise UsageError(
        f"The {split} images have classes that {owner}: {some(unknown)}. Classes are matched "
        "by name, and numbers count from 0; rename or remove them."
    )


def is_imagenet(val: Source) -> bool:
    """By its classes; or, where a layout has lost those, by its file names or exact size."""
    ids = all(re.fullmatch(r"n\d{8}", name) for name in val.classes)
    whole = (len(val.classes), len(val)) == (1000, 50_000)
    return ids or whole or "ILSVRC2012_val_" in val.name(0) or _in_imagenet_order(val.classes)
