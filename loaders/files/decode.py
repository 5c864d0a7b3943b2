"""From stored bytes to an upright RGB image, the same way for training and inference."""

import io
import warnings
from functools import cache

import numpy as np
from PIL import Image, UnidentifiedImageError

from hvdarts.loaders.files.source import Payload
from hvdarts.models.photos import ORIENTATION_TAG, finish

MOST_PIXELS = 256_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")


class DamagedImage(Exception):
    """One image cannot be used; the text says why."""


class TaggedPixels(np.ndarray):
    """Pixels as they were stored, with the EXIF orientation that a run may apply."""

    orientation = 1

    @classmethod
    def of(cls, pixels: np.ndarray, orientation: int) -> "TaggedPixels":
        tagged = pixels.view(cls)
        tagged.orientation = orientation
        return tagged


def exif_with(orientation: int) -> bytes:
    tags = Image.Exif()
    tags[ORIENTATION_TAG] = orientation
    return b"" if orientation == 1 else tags.tobytes()


@cache
def readable_formats() -> tuple[str, ...]:
    """Set Pillow up once, and name the formats that it may try."""
    Image.MAX_IMAGE_PIXELS = None  # `open_image` has its own limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Corrupt EXIF warns on every read.
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def open_image(payload: Payload) -> Image.Image:
    """Read the header only. The format is judged by content, never by name."""
    if isinstance(payload, np.ndarray):
        image = Image.fromarray(payload)
        if isinstance(payload, TaggedPixels):
            image.info["exif"] = exif_with(payload.orientation)
        return image
    try:
        image = Image.open(io.BytesIO(payload), formats=readable_formats())
    except UnidentifiedImageError:
        if payload[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in readable_formats():
            raise DamagedImage("HEIC needs a plug-in: pip install pillow-heif") from None
        raise DamagedImage("not an image" if payload else "empty file") from None
    if image.width * image.height > MOST_PIXELS:
        raise DamagedImage(
            f"{image.width}×{image.height} is over the limit of {MOST_PIXELS:,} pixels"
        )
    return image


def decode(payload: Payload, exif: bool) -> Image.Image:
    return finish(open_image(payload), exif)


def damage(error: Exception) -> str:
    """Why reading or decoding an image failed, in a few words."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
