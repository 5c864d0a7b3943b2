"""Decodes, crops and resizes single images on the host, as uint8."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from hvdarts.loaders.batches.jpeg import frame_size, keep_top_rows
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.files.decode import MAX_PIXELS, OrientedPixels, decode, open_image
from hvdarts.loaders.files.source import ImagePayload
from hvdarts.models.preprocessing import decode_to_rgb, exif_transpose_method

CROP_TRIES = 10
# Random numbers per image: the flip, the two offsets, and an area and aspect ratio for each try.
RANDOMS_PER_IMAGE = 3 + 2 * CROP_TRIES
MAX_ASPECT_RATIO = 4 / 3
Box = tuple[int, int, int, int]  # Left, top, right, bottom.


def centre_crop(payload: ImagePayload, settings: Preprocessing) -> np.ndarray:
    """Decode an image, then resize and centre-crop it as for evaluation."""
    return settings.resize_and_crop(decode(payload, settings.exif))


def random_box(width: int, height: int, min_area: float, randoms: Sequence[float]) -> Box:
    """Return a random crop box, with the distribution of torchvision's RandomResizedCrop.

    `min_area` is the smallest fraction of the image that the box may cover. The caller supplies the
    randomness as `randoms`, uniform numbers in [0, 1).
    """
    for i in range(3, RANDOMS_PER_IMAGE, 2):
        area = width * height * (min_area + (1 - min_area) * randoms[i])
        aspect = MAX_ASPECT_RATIO ** (2 * randoms[i + 1] - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(randoms[1] * (width - w + 1)), int(randoms[2] * (height - h + 1))
            break
    else:
        w = min(width, round(height * MAX_ASPECT_RATIO))
        h = min(height, round(width * MAX_ASPECT_RATIO))
        left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _decode_box(
    payload: ImagePayload, exif: bool, min_area: float, randoms: Sequence[float]
) -> Image.Image | np.ndarray:
    """Return a random crop of an image, not yet resized, decoding as little as possible."""
    needs_rotation = exif and isinstance(payload, OrientedPixels)
    if isinstance(payload, np.ndarray) and payload.shape[2:] == (3,) and not needs_rotation:
        left, top, right, bottom = random_box(payload.shape[1], len(payload), min_area, randoms)
        return payload[top:bottom, left:right]
    size = frame_size(payload) if isinstance(payload, bytes) else None
    if isinstance(payload, bytes) and size and math.prod(size) <= MAX_PIXELS:
        box = random_box(*size, min_area, randoms)
        image = open_image(keep_top_rows(payload, box[3]) or payload)
        if not exif or exif_transpose_method(image) is None:
            return decode_to_rgb(image, exif=False).crop(box)
    image = open_image(payload)
    if exif and exif_transpose_method(image) is not None:
        image = decode_to_rgb(image, exif)
        return image.crop(random_box(*image.size, min_area, randoms))
    box = random_box(*image.size, min_area, randoms)
    return decode_to_rgb(image, exif=False).crop(box)


def _resize(image: Image.Image | np.ndarray, size: int, flip: bool) -> np.ndarray:
    pixels = torch.from_numpy(np.array(image, order="C"))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    # Copying NumPy's mirrored view would cost more than the resize.
    return (resized.flip(3) if flip else resized)[0].permute(1, 2, 0).numpy()


def _padded_crop(pixels: np.ndarray, pad: int, randoms: Sequence[float]) -> np.ndarray:
    """Pad a square image with `pad` black pixels, and randomly crop it to its former size."""
    size = len(pixels)
    padded = np.zeros((size + 2 * pad, size + 2 * pad, 3), np.uint8)
    padded[pad : pad + size, pad : pad + size] = pixels
    left, top = int(randoms[1] * (2 * pad + 1)), int(randoms[2] * (2 * pad + 1))
    return padded[top : top + size, left : left + size]


def random_crop(
    payload: ImagePayload,
    settings: Preprocessing,
    augmentation: Augmentation,
    size: int,
    randoms: Sequence[float],
) -> np.ndarray:
    """Decode an image, and return a randomly cropped and flipped version of it for training.

    If `augmentation.pad` is set, the image is padded and then cropped, as is usual for CIFAR.
    Otherwise the crop is like torchvision's RandomResizedCrop.
    """
    flip = augmentation.flip and randoms[0] < 0.5
    if augmentation.pad is None:
        image = _decode_box(payload, settings.exif, augmentation.crop_scale, randoms)
        return _resize(image, size, flip)
    pixels = _padded_crop(centre_crop(payload, settings), augmentation.pad, randoms)
    return pixels[:, ::-1] if flip else pixels
