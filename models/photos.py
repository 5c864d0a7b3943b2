"""From an opened photo to a network's input, the same way for the loaders and `load_network`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image

from hvdarts.models.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BACKGROUND = (255, 255, 255, 255)
ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation_of(image: Image.Image) -> int:
    """EXIF's number, from 1 (upright) to 8."""
    if "exif" not in image.info:
        return 1
    try:
        value = image.getexif().get(ORIENTATION_TAG, 1)
        return int(value) if value in _TURNS else 1
    except Exception:  # However the EXIF block is broken, the pixels are still good.
        return 1


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    return _TURNS.get(orientation_of(image))


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        grey = np.asarray(image).clip(0, 65535) / 257
        image = Image.fromarray(grey.round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def finish(image: Image.Image, exif: bool) -> Image.Image:
    """Decode an opened image."""
    image.load()
    turn = exif_turn(image) if exif else None
    image = to_rgb(image)
    return image if turn is None else image.transpose(turn)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """All that inference must repeat; checkpoints store it."""

    image_size: int = 224
    resize: int = 256  # The short side, before the centre crop.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    exif: bool = True
    interpolation: str = "bilinear"  # Of that resize, by Pillow's name.

    @staticmethod
    def resize_for(image_size: int, small: bool) -> int:
        return image_size if small else round(image_size * 256 / 224)

    def at_size(self, image_size: int, small: bool) -> "Preprocessing":
        """One that crops another share than the usual keeps that."""
        usual = self.resize == self.resize_for(self.image_size, small)
        own = image_size * self.resize // self.image_size
        resize = self.resize_for(image_size, small) if usual else own
        return replace(self, image_size=image_size, resize=resize)

    def centre(self, image: Image.Image) -> np.ndarray:
        """Pixel for pixel torchvision's Resize and CenterCrop, which published scores use."""
        short, size = min(image.size), self.image_size
        smooth = Image.Resampling[self.interpolation.upper()]
        width, height = (int(self.resize * side / short) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        if max(width, height) > 64 * size:  # A sliver: resizing all of it could take gigabytes.
            x, y, side = (value * short / self.resize for value in (left, top, size))
            return np.asarray(image.resize((size, size), smooth, (x, y, x + side, y + side)))
        image = image.resize((width, height), smooth)
        return np.asarray(image.crop((left, top, left + size, top + size)))

    def __call__(self, photo: str | Path | BinaryIO | Image.Image) -> "Tensor":
        """A file or a Pillow image as 3 × size × size numbers."""
        import torch  # Packing data imports this module, and needs no torch.

        if not isinstance(photo, Image.Image):
            try:
                with Image.open(photo) as image:
                    return self(image)
            except (OSError, Image.DecompressionBombError) as error:
                cause = getattr(error, "strerror", None) or error
                raise ModelError(f"Cannot read {photo}: {cause}. Give an image file.") from None
        pixels = torch.tensor(self.centre(finish(photo, self.exif)))
        mean, std = (torch.tensor(values, dtype=torch.float32) for values in (self.mean, self.std))
        return (pixels * (1 / (255 * std)) - mean / std).permute(2, 0, 1)
