"""The settings for augmenting training images and for preprocessing all images."""

from dataclasses import dataclass

from hvdarts.models.preprocessing import Preprocessing

__all__ = ["Augmentation", "Preprocessing"]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The settings of the random augmentation that is applied to training images."""

    seed: int = 0
    pad: int | None = None  # Pad and crop by this much; None for a random resized crop.
    crop_scale: float = 0.08  # The smallest fraction of the area that a resized crop keeps.
    flip: bool = True
    jitter: tuple[float, ...] = (0, 0, 0, 0)  # Brightness, contrast, saturation, hue.
    cutout: int = 0  # The side of the square that is set to zero, in pixels.
    auto: str | None = None  # One of torchvision's automatic augmentations, after the crop.
