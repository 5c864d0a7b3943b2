"""Decodes stored bytes into an upright RGB image, the same way for training and inference."""

import io
import warnings
from functools import cache

import numpy as np
from PIL import Image, UnidentifiedImageError

from hvdarts.loaders.files.source import ImagePayload
from hvdarts.models.preprocessing import ORIENTATION_TAG, decode_to_rgb

MAX_PIXELS = 256_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")


class DamagedImage(Exception):
    """Raised when a single image cannot be decoded. The message gives the reason."""


class OrientedPixels(np.ndarray):
    """A pixel array tagged with its image's EXIF orientation, which has not been applied yet."""

    orientation = 1

    @classmethod
    def from_array(cls, pixels: np.ndarray, orientation: int) -> "OrientedPixels":
        tagged = pixels.view(cls)
        tagged.orientation = orientation
        return tagged


def orientation_exif(orientation: int) -> bytes:
    """Return an EXIF block that holds only `orientation`, or no bytes if the image is upright."""
    tags = Image.Exif()
    tags[ORIENTATION_TAG] = orientation
    return b"" if orientation == 1 else tags.tobytes()


@cache
def readable_formats() -> tuple[str, ...]:
    """Configure Pillow on the first call, and return the image formats that it may decode."""
    Image.MAX_IMAGE_PIXELS = None  # `open_image` has its own limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Corrupt EXIF warns on every read.
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def open_image(payload: ImagePayload) -> Image.Image:
    """Open a stored image with Pillow, reading only its header.

    The format is detected from the content, never from the file name. Raises DamagedImage if the
    format is unknown or the image has too many pixels.
    """
    if isinstance(payload, np.ndarray):
        image = Image.fromarray(payload)
        if isinstance(payload, OrientedPixels):
            image.info["exif"] = orientation_exif(payload.orientation)
        return image
    try:
        image = Image.open(io.BytesIO(payload), formats=readable_formats())
    except UnidentifiedImageError:
        if payload[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in readable_formats():
            raise DamagedImage("HEIC needs a plug-in: pip install pillow-heif") from None
        raise DamagedImage("not an image" if payload else "empty file") from None
    if image.width * image.height > MAX_PIXELS:
        raise DamagedImage(
            f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels"
        )
    return image


def decode(payload: ImagePayload, exif: bool) -> Image.Image:
    """Decode a stored image to RGB, applying its EXIF orientation if `exif` is true."""
    return decode_to_rgb(open_image(payload), exif)


def damage_reason(error: Exception) -> str:
    """Return a short message that says why reading or decoding an image raised `error`."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
