"""Which output of a trained network each class of a data set belongs to."""

from collections.abc import Sequence
from dataclasses import replace

from loaders.classes import are_indices, as_wnids, match_classes
from loaders.source import Source
from loaders.wnids import WNIDS
from utils.errors import UsageError, some


def _labelled_by_folder(source: Source) -> bool:
    """Only then may the training script have sorted numbers as text."""
    return all(
        source.classes[source.labels[i]] in source.name(i).split("/")[:-1] for i in source.spread(8)
    )


def _numbered(source: Source, count: int, order: str | None, checkpoint: str) -> Source | None:
    classes = list(source.classes)
    numbers = sorted(set(map(int, classes)))
    first = min(map(int, source.used_classes()), default=0)
    if count == len(WNIDS) and numbers[-1] == count and first and order is None:
        raise UsageError(
            "The classes are numbered from 1, so they may be ids of ImageNet's devkit, which are "
            f"not in the order of the outputs of {checkpoint}. Name the folders by wnid "
            "(n01440764), or number them from 0. If it was trained on these very folders, pass "
            "--class-order text or --class-order number."
        )
    if len(classes) != count:
        if numbers[-1] >= count or len(numbers) < len(classes):
            return None
        source = replace(source, classes=[str(int(name)) for name in classes])
        classes = [str(number) for number in range(count)]
        if first == 1 and order is None:
            source = source.noting(
                "warning: the classes start at 1, and are taken as outputs that count from 0. If "
                "they count from 1, number them again; if not, pass --class-order number."
            )
    by_number, by_text = sorted(classes, key=int), sorted(classes)
    if order is None and by_text != by_number and _labelled_by_folder(source):
        source = source.noting(
            f"warning: {checkpoint} does not name its classes, so the folders are taken in number "
            f"order ({', '.join(by_number[:4])} …), as ImageNetV2 needs. torchvision's ImageFolder "
            f"trains in text order ({', '.join(by_text[:4])} …). Pick one with --class-order "
            "number or --class-order text."
        )
    return source.relabel(by_text if order == "text" else by_number)


def match_outputs(
    source: Source, count: int, listed: Sequence[str] | None, order: str | None, checkpoint: str
) -> Source:
    """For another program's network, which at most has `listed` its `count` classes in passing."""
    if listed and order is None and set(source.classes) <= set(listed):
        return source.relabel(listed).noting(f"Classes are matched to those in {checkpoint}.")
    if are_indices(source.classes):
        if numbered := _numbered(source, count, order, checkpoint):
            return numbered
    elif len(source.classes) == count:
        source = source.relabel(sorted(source.classes)) if order == "text" else source
        return source.noting(
            f"{checkpoint} does not name its classes. Its outputs are taken to be, in order: "
            f"{some(source.classes)}."
        )
    elif count == len(WNIDS) and as_wnids(source.classes):
        return match_classes(source, WNIDS, "ImageNet lacks").noting(
            f"{checkpoint} does not name its classes. Its outputs are taken to be ImageNet's."
        )
    raise UsageError(
        f"{checkpoint} has {count:,} unnamed classes, and the data has {len(source.classes):,} "
        f"({some(source.classes)}). Add the missing class folders, even if empty, or name each "
        "folder by its output, from 0."
    )


def describe_outputs(source: Source, only_present: bool) -> list[str]:
    """What a score is taken over, where the data lacks some of the network's classes."""
    present, count = len(source.used_classes()), len(source.classes)
    if present == count:
        return []
    how = (
        "those outputs only"
        if only_present
        else "all outputs; --outputs present scores over those only, as for ImageNet-A and -R"
    )
    return [f"The data has {present:,} of the {count:,} classes. It is scored over {how}."]
