"""Human-readable names for the 1,000 ImageNet classes."""

from collections.abc import Sequence


def readable_names(classes: Sequence[str]) -> Sequence[str]:
    """Return English names if `classes` are ImageNet's WordNet ids, else `classes` unchanged."""
    if len(classes) == 1000 and (classes[0], classes[-1]) == ("n01440764", "n15075141"):
        return imagenet_names()
    return classes


def imagenet_names() -> list[str]:
    from torchvision.models import ResNet18_Weights

    return ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
