"""Class names: matching two sets of them, and recognising ImageNet's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import Source, is_number
from hvdarts.loaders.labels.spellings import lost_in_merging, spelled_as
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.models.files.class_names import imagenet_names
from hvdarts.utils.errors import UsageError, some

MOST_CLASSES = 1_000_000
_ARRAY_ROW = re.compile(r"(train|val|test)/\d+")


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


def require_usual_numbers(source: Source, meaning: str) -> None:
    """Labels are places among other classes only if they surely count as those do."""
    if len(source.classes) == len(WNIDS) and _ARRAY_ROW.fullmatch(source.name(0)):
        raise UsageError(
            "These arrays may number their 1,000 classes in the order of ImageNet's devkit, as "
            "downsampled ImageNet does, and that is not the order of its folders. Put a "
            f"classes.txt with the wnid of each number beside them; or if {meaning}, and so on, "
            "pass --class-order number."
        )
    if min(map(int, source.used_classes()), default=0):
        raise UsageError(
            f"The labels ({some(source.used_classes(), 3)}) are numbers with no 0, so they may "
            f"count from 1. If they do, number them from 0 or name them; if {meaning}, pass "
            "--class-order number."
        )


def in_imagenet_words(classes: Sequence[str]) -> bool:
    """Nearly all are ImageNet's, but not in its order."""
    if len(classes) != len(WNIDS) or set(classes) <= set(WNIDS) or _in_imagenet_order(classes):
        return False
    words = set(map(_first_name, imagenet_names()))
    return sum(_first_name(name) in words for name in classes) > 900


def match_classes(
    source: Source,
    classes: Sequence[str],
    owner: str,
    split: str = "validation",
    order: str | None = None,
) -> Source:
    """Label `source` with `classes`: by name, or by place where one side has only numbers.

    Where the places are in doubt, the user vouches for them with the `order` "number".
    """
    if lost_in_merging(source, classes):
        raise UsageError(
            f"The {split} labels that look alike are one class, but the network tells such labels "
            "apart. Score folders that are named as its classes, with --class-folders literal."
        )
    if set(source.used_classes()) <= set(classes):
        return source.relabel(classes)
    respelled = spelled_as(source, classes)
    used = set(source.used_classes())
    if not (unknown := sorted(set(respelled.used_classes()) - set(classes))):
        return respelled.relabel(classes)
    if are_indices(list(used)) and not any(map(is_number, classes)):
        numbers = set(map(int, used))
        if max(numbers) < len(classes) and len(numbers) == len(used):
            if order != "number":
                require_usual_numbers(source, f"0 is {classes[0]}")
            named = [classes[int(n)] if n in used else n for n in source.classes]
            return replace(source, classes=named).relabel(classes)
    elif are_indices(classes) and not are_indices(list(used)):
        if len(source.classes) == len(classes):
            pairs = some((f"{a} is {b}" for a, b in zip(source.classes, classes, strict=True)), 3)
            if order != "number":
                raise UsageError(
                    f"The {split} classes have names, but those that they must match have only "
                    f"numbers. If they are in the same order ({pairs}), pass --class-order number; "
                    "if not, name each by its number."
                )
            note = f"The {split} classes are matched by their order: {pairs}."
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
