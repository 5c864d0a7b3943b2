"""Maps the classes of a data set to the outputs of a network that another program trained."""

from collections.abc import Sequence
from dataclasses import replace

from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.labels.classes import (
    are_all_numbers,
    as_wnids,
    is_reordered_imagenet,
    match_classes,
    require_standard_numbering,
)
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.utils.errors import UsageError, join_first


def _is_labelled_by_folder(source: ImageSource) -> bool:
    """Return whether the images of `source` lie in folders named after their classes.

    Only eight evenly spaced images are checked.
    """
    return all(
        source.classes[source.labels[i]] in source.name(i).split("/")[:-1]
        for i in source.spaced_indices(8)
    )


def _match_numbered_classes(
    source: ImageSource, count: int, order: str | None, checkpoint: str
) -> ImageSource | None:
    """Relabel `source` with a network's output indices, when its class names are numbers.

    Returns the relabelled split, or None if the classes do not fit the `count` outputs. `order`
    says whether to sort the names as "text" or by "number". If `order` is None and the mapping is
    ambiguous, a UsageError is raised.
    """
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
    if len(classes) != count and (numbers[-1] >= count or len(numbers) < len(classes)):
        return None
    if order is None and (len(classes) != count or count == len(WNIDS)):
        require_standard_numbering(source, f"0 is the first output of {checkpoint}")
    if len(classes) != count:
        source = replace(source, classes=[str(int(name)) for name in classes])
        classes = [str(number) for number in range(count)]
    by_number, by_text = sorted(classes, key=int), sorted(classes)
    # Only with class folders can a training script have sorted numbers as text, like ImageFolder.
    if order is None and by_text != by_number and _is_labelled_by_folder(source):
        if count != len(WNIDS):
            raise UsageError(
                f"{checkpoint} does not name its classes, and numbered folders have two orders. "
                f"Pass --class-order text ({', '.join(by_text[:4])} …) if torchvision's "
                f"ImageFolder trained it, or --class-order number ({', '.join(by_number[:4])} …)."
            )
        source = source.with_notes(
            f"{checkpoint} does not name its classes. Each folder's number is taken as its output, "
            "as for ImageNetV2. If ImageFolder trained it on such folders, pass --class-order text."
        )
    return source.relabel(by_text if order == "text" else by_number)


def match_outputs(
    source: ImageSource,
    count: int,
    listed: Sequence[str] | None,
    order: str | None,
    checkpoint: str,
) -> ImageSource:
    """Return `source` relabelled with the output indices of a network trained outside hvdarts.

    The network has `count` outputs. If its checkpoint has class names (`listed`), classes are
    matched by name. Otherwise they are matched by number, by sorted order or as ImageNet classes.
    `order` is the value of --class-order, and `checkpoint` is the file name to use in messages.
    """
    can_match_by_name = set(source.classes) <= set(listed or ()) or not are_all_numbers(
        source.classes
    )
    if listed and order is None and can_match_by_name:
        try:
            matched = match_classes(source, listed, f"{checkpoint} does not list")
        except UsageError as error:
            if len(source.classes) != count or "--class-order" in str(error):
                raise
            hint = "To take its outputs in their sorted order instead, pass --class-order text."
            raise UsageError(f"{error} {hint}") from None
        return matched.with_notes(f"Classes are matched to those in {checkpoint}.")
    if are_all_numbers(source.classes):
        numbered = _match_numbered_classes(source, count, order, checkpoint)
        if numbered:
            return numbered
    elif len(source.classes) == count:
        if order is None and is_reordered_imagenet(source.classes):
            raise UsageError(
                "The classes have ImageNet's English names, whose sorted order differs from the "
                "outputs of an ImageNet network. Name them by wnid (n01440764); or if "
                f"{checkpoint} was trained on these very folders, pass --class-order text."
            )
        source = source.relabel(sorted(source.classes)) if order == "text" else source
        return source.with_notes(
            f"{checkpoint} does not name its classes. Its outputs are taken to be, in order: "
            f"{join_first(source.classes)}."
        )
    elif count == len(WNIDS) and as_wnids(source.classes):
        return match_classes(source, WNIDS, "ImageNet lacks").with_notes(
            f"{checkpoint} does not name its classes. Its outputs are taken to be ImageNet's."
        )
    raise UsageError(
        f"{checkpoint} has {count:,} unnamed classes, and the data has {len(source.classes):,} "
        f"({join_first(source.classes)}). Add the missing class folders, even if empty, or name "
        "each folder by its output, from 0."
    )


def describe_outputs(source: ImageSource, only_present: bool) -> list[str]:
    """Return a list with one note for the user if some classes of `source` have no images, or [].

    The note says how accuracy is computed. With `only_present`, the network's outputs for the
    absent classes are ignored.
    """
    present, count = len(source.used_classes()), len(source.classes)
    if present == count:
        return []
    scope = (
        "those outputs only"
        if only_present
        else "all outputs; --outputs present scores over those only, as for ImageNet-A and -R"
    )
    return [f"The data has {present:,} of the {count:,} classes. It is scored over {scope}."]
