"""Encodes one image for `hvdarts pack`: unchanged, as a smaller JPEG, or as decoded pixels.

The EXIF orientation tag is kept, but the image is not rotated. Whether to apply the tag is left to
train.py's --exif option.
"""

import io
from dataclasses import dataclass

from PIL import Image

from hvdarts.loaders.files.decode import open_image, orientation_exif
from hvdarts.loaders.files.pixels import ppm_header
from hvdarts.loaders.files.source import ImagePayload
from hvdarts.models.preprocessing import decode_to_rgb, exif_orientation


def shrunk_size(size: tuple[int, int], long_side: int | None) -> tuple[int, int]:
    """Return an image's size after shrinking its longer side to `long_side`. Nothing is enlarged.

    A very elongated image is shrunk less, so that its short side stays at least 64% of `long_side`.
    """
    scale = max(long_side / max(size), 0.64 * long_side / min(size)) if long_side else 1
    return size if scale >= 1 else (round(size[0] * scale), round(size[1] * scale))


def _is_grey(image: Image.Image) -> bool:
    return image.mode == "L" and not image.has_transparency_data


@dataclass(frozen=True)
class PackEncoding:
    """The size and format in which `hvdarts pack` stores images. By default they stay unchanged."""

    long_side: int | None = None
    quality: int | None = None
    raw: bool = False

    def stored(self, payload: ImagePayload) -> tuple[str, bytes]:
        """Shrink and encode one image as configured; return a file suffix and the bytes."""
        if self.raw or self.long_side:
            try:
                encoded = self._encode(open_image(payload))
                if encoded:
                    return encoded
            except MemoryError:
                raise
            except Exception:  # A damaged image is stored as it is, and training reports it.
                pass
        if isinstance(payload, bytes):
            return "png" if payload.startswith(b"\x89PNG") else "jpg", payload
        output = io.BytesIO()
        open_image(payload).save(
            output, "PNG", exif=orientation_exif(exif_orientation(open_image(payload)))
        )
        return "png", output.getvalue()

    def stored_size(self, payload: ImagePayload) -> int:
        """Return the number of bytes that an image takes once it is encoded with these settings.

        If images are stored as raw pixels, the size is computed from the header, without decoding.
        """
        if self.raw:
            try:
                image = open_image(payload)
                size, grey = shrunk_size(image.size, self.long_side), _is_grey(image)
                return len(ppm_header(size, grey, 1)) + size[0] * size[1] * (1 if grey else 3)
            except Exception:  # Decoders raise many kinds of error on bad bytes.
                pass
        return len(self.stored(payload)[1])

    def _encode(self, image: Image.Image) -> tuple[str, bytes] | None:
        """Shrink and encode an image as JPEG or raw pixels; return its file suffix and bytes.

        Return None if the image needs no change, so that the original file can be stored.
        """
        size, orientation = shrunk_size(image.size, self.long_side), exif_orientation(image)
        if size == image.size and not self.raw:
            return None
        grey = self.raw and _is_grey(image)
        image = (image if grey else decode_to_rgb(image, exif=False)).resize(
            size, Image.Resampling.LANCZOS
        )
        if self.raw:
            return "pgm" if grey else "ppm", ppm_header(size, grey, orientation) + image.tobytes()
        output = io.BytesIO()
        image.save(
            output, "JPEG", quality=self.quality, exif=orientation_exif(orientation), comment=b""
        )
        return "jpg", output.getvalue()
