"""Reads a checkpoint's class names and preprocessing, or supplies what its file does not record."""

from dataclasses import replace
from typing import Any

from hvdarts.models.files.class_names import imagenet_names, readable_names
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.provenance import IMAGENET, UsedImages
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import registry_name, timm_preprocessing, with_scoring_size

# The mean and standard deviation of each colour channel.
_CIFAR_10 = (0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)
_CIFAR_100 = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
# Nearly all published weights were trained on ImageNet, or on a collection that includes it.
LEARNT_IMAGENET = UsedImages(public_sets=(IMAGENET,))


def stored_classes_and_preprocessing(content: dict[str, Any]) -> tuple[list[str], Preprocessing]:
    """Return the class names and preprocessing stored in an hvdarts checkpoint or export."""
    settings = content["preprocessing"]
    tuples = {key: tuple(settings[key]) for key in ("mean", "std")}
    return content["classes"], Preprocessing(**settings | tuples)


def default_classes_and_preprocessing(spec: NetworkSpec) -> tuple[list[str], Preprocessing]:
    """Return default class names and preprocessing for a checkpoint that stores neither.

    The class names are "0", "1" and so on. A timm model gets the preprocessing that timm scores it
    with. Any other network gets the standard ImageNet or CIFAR preprocessing, as in the original
    DARTS code.
    """
    numbers = [str(i) for i in range(spec.classes)]
    if spec.kind == "timm":
        settings = timm_preprocessing(spec.name, for_testing=True)
        if settings.image_size != spec.image_size:
            settings = with_scoring_size(settings, spec.name, spec.image_size)
        return numbers, replace(settings, exif=spec.classes != 1000)
    if spec.network != "cifar":
        settings = Preprocessing(exif=spec.classes != 1000)
        return numbers, settings.with_image_size(spec.image_size, small=False)
    mean, std = _CIFAR_100 if spec.classes == 100 else _CIFAR_10
    return numbers, Preprocessing(image_size=32, resize=32, mean=mean, std=std)


def assumed_training_images(spec: NetworkSpec, listed_classes: list[str] | None) -> UsedImages:
    """Return what a network from another program is taken to have been trained on.

    That is ImageNet if --arch names timm's published weights by their tag, or if the network is a
    timm or torchvision model whose outputs hvdarts labels with ImageNet's classes.
    """
    has_tag = spec.kind == "timm" and "." in registry_name(spec.name)
    classifies_imagenet = spec.classes == 1000 and (
        listed_classes is None or list(readable_names(listed_classes)) == imagenet_names()
    )
    return (
        LEARNT_IMAGENET if has_tag or (spec.is_baseline and classifies_imagenet) else UsedImages()
    )
