"""Decodes and preprocesses images for evaluation, for both the data loaders and `load_network`."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import Image

from hvdarts.models.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BACKGROUND = (255, 255, 255, 255)
ORIENTATION_TAG = 0x0112
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_orientation(image: Image.Image) -> int:
    """Return an image's EXIF orientation, from 1 to 8. An upright or untagged image has 1."""
    if "exif" not in image.info:
        return 1
    try:
        value = image.getexif().get(ORIENTATION_TAG, 1)
        return int(value) if value in _EXIF_TRANSPOSES else 1
    except Exception:  # However the EXIF block is broken, the pixels are still good.
        return 1


def exif_transpose_method(image: Image.Image) -> Image.Transpose | None:
    """Return the rotation or flip that makes an image upright, or None if it needs none."""
    return _EXIF_TRANSPOSES.get(exif_orientation(image))


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, placing any transparent parts on a white background."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        grey = np.asarray(image).clip(0, 65535) / 257
        image = Image.fromarray(grey.round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_to_rgb(image: Image.Image, exif: bool) -> Image.Image:
    """Decode an opened image to RGB. With `exif`, also rotate it upright by its EXIF tag."""
    image.load()
    transpose = exif_transpose_method(image) if exif else None
    image = to_rgb(image)
    return image if transpose is None else image.transpose(transpose)


@cache
def _timm_transform(settings: "Preprocessing") -> Any:
    """Return timm's evaluation transform, which turns a Pillow image into a uint8 CHW tensor."""
    from timm.data import create_transform  # Slow to import, and an optional dependency.

    return create_transform(
        settings.image_size,
        crop_pct=settings.crop_pct,
        crop_mode=settings.crop_mode,
        interpolation=settings.interpolation,
        mean=settings.mean,  # The colour of a border.
        normalize=False,
    )


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """A callable that resizes, crops and normalises an image to make a network's input tensor.

    Checkpoints store its settings, so that inference uses the same preprocessing as validation.
    """

    image_size: int = 224
    resize: int = 256  # The length to which `crop_mode` resizes, before the centre crop.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    exif: bool = True  # Whether to rotate images upright by their EXIF tag.
    interpolation: str = "bilinear"  # Pillow's name of the filter used for resizing.
    # As in timm: "center" resizes the short side, "squash" both sides, and "border" the long side.
    crop_mode: str = "center"
    crop_pct: float | None = None  # timm's ratio of `image_size` to `resize`, if timm set that.

    @property
    def needs_timm(self) -> bool:
        """Whether images need more than torchvision's usual resize and centre crop."""
        return self.crop_mode != "center" or (self.crop_pct or 1) > 1

    @staticmethod
    def default_resize(image_size: int, small: bool) -> int:
        """Return the length to which an image's short side is resized before the centre crop.

        That is `image_size` × 256/224, where `image_size` is the side of the crop. For `small`
        (CIFAR-sized) images it is `image_size` itself.
        """
        return image_size if small else round(image_size * 256 / 224)

    def with_image_size(self, image_size: int, small: bool) -> "Preprocessing":
        """Return a copy that crops to `image_size`, with the resize length scaled in proportion."""
        if self.crop_pct:
            return replace(self, image_size=image_size, resize=int(image_size / self.crop_pct))
        has_usual_ratio = self.resize == self.default_resize(self.image_size, small)
        scaled = image_size * self.resize // self.image_size
        resize = self.default_resize(image_size, small) if has_usual_ratio else scaled
        return replace(self, image_size=image_size, resize=resize)

    def resize_and_crop(self, image: Image.Image) -> np.ndarray:
        """Resize an image, and return the centre crop as an array.

        The pixels equal those of torchvision's Resize and CenterCrop, or of timm's transform, so
        accuracies are comparable with published ones. Only extremely elongated images may differ:
        to save memory, they are cropped before they are resized.
        """
        if self.needs_timm:
            return _timm_transform(self)(image).permute(1, 2, 0).numpy()
        short, size = min(image.size), self.image_size
        resample = Image.Resampling[self.interpolation.upper()]
        width, height = (int(self.resize * side / short) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        if max(width, height) > 64 * size:  # Resizing so long an image could take gigabytes.
            x, y, side = (value * short / self.resize for value in (left, top, size))
            return np.asarray(image.resize((size, size), resample, (x, y, x + side, y + side)))
        image = image.resize((width, height), resample)
        return np.asarray(image.crop((left, top, left + size, top + size)))

    def __call__(self, photo: str | Path | BinaryIO | Image.Image) -> "Tensor":
        """Resize, crop and normalise an image file or Pillow image, and return a CHW tensor."""
        import torch  # Not at the top: `hvdarts pack` imports this module and needs no torch.

        if not isinstance(photo, Image.Image):
            try:
                with Image.open(photo) as image:
                    return self(image)
            except (OSError, Image.DecompressionBombError) as error:
                cause = getattr(error, "strerror", None) or error
                raise ModelError(f"Cannot read {photo}: {cause}. Give an image file.") from None
        pixels = torch.tensor(self.resize_and_crop(decode_to_rgb(photo, self.exif)))
        mean, std = (torch.tensor(values, dtype=torch.float32) for values in (self.mean, self.std))
        return (pixels * (1 / (255 * std)) - mean / std).permute(2, 0, 1)
