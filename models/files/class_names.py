"""Human-readable names for the 1,000 ImageNet classes."""

from collections.abc import Sequence


def readable_names(classes: Sequence[str]) -> Sequence[str]:
    """Translate ImageNet's 1,000 WordNet ids, such as "n01440764", to English class names.

    Any other list of classes is returned unchanged.
    """
    if len(classes) == 1000 and (classes[0], classes[-1]) == ("n01440764", "n15075141"):
        return imagenet_names()
    return classes


def imagenet_names() -> list[str]:
    from torchvision.models import ResNet18_Weights

    return ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
