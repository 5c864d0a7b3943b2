"""Class names: matching two sets of them, and recognising ImageNet's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from loaders.source import Source, is_number
from loaders.tables import numbered_lines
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


def match_classes(source: Source, classes: Sequence[str], owner: str) -> Source:
    """Label `source` with `classes`: by name, or by place where one side has only numbers."""
    used = source.used_classes()
    unknown = sorted(set(used) - set(classes))
    if not unknown:
        return source.relabel(classes)
    if are_indices(used) and not any(map(is_number, classes)):
        if max(map(int, used)) < len(classes):
            named = [classes[int(n)] if n in set(used) else n for n in source.classes]
            return replace(source, classes=named).relabel(classes)
    elif are_indices(classes) and not are_indices(used) and len(source.classes) == len(classes):
        return replace(source, classes=classes)
    raise UsageError(
        f"The validation images have classes that {owner}: {some(unknown)}. Classes are matched "
        "by name, and numbers count from 0; rename or remove them."
    )


def is_imagenet(val: Source) -> bool:
    """By its class ids; or, where a layout has lost those, by its file names or exact size."""
    ids = all(re.fullmatch(r"n\d{8}", name) for name in val.classes)
    return ids or "ILSVRC2012_val_" in val.name(0) or (len(val.classes), len(val)) == (1000, 50_000)


def readable_names(classes: Sequence[str]) -> Sequence[str]:
    if len(classes) == 1000 and (classes[0], classes[-1]) == ("n01440764", "n15075141"):
        return imagenet_names()
    return classes


def imagenet_names() -> list[str]:
    from torchvision.models import ResNet18_Weights

    return ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
