"""How images are prepared."""

from dataclasses import dataclass

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """All that inference must repeat; checkpoints store it."""

    image_size: int = 224
    resize: int = 256  # The short side, before the centre crop.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    exif: bool = True

    @staticmethod
    def resize_for(image_size: int, small: bool) -> int:
        return image_size if small else round(image_size * 256 / 224)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    seed: int = 0
    pad: int | None = None  # Pad and crop by this much; None for a random resized crop.
    crop_scale: float = 0.08  # The least share of the area that a resized crop keeps.
    flip: bool = True
    jitter: tuple[float, ...] = (0, 0, 0, 0)  # Brightness, contrast, saturation, hue.
    cutout: int = 0
