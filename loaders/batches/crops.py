"""The host's share of the work: decode, crop and resize, all as uint8."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from hvdarts.loaders.batches.jpeg import frame_size, top_rows
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.files.decode import MOST_PIXELS, TaggedPixels, decode, open_image
from hvdarts.loaders.files.source import Payload
from hvdarts.models.photos import exif_turn, finish

TRIES = 10
DRAWS = 3 + 2 * TRIES  # The flip, the position, and an area and a shape for each try.
MOST_STRETCH = 4 / 3
Box = tuple[int, int, int, int]  # Left, top, right, bottom.


def centre_crop(payload: Payload, settings: Preprocessing) -> np.ndarray:
    return settings.centre(decode(payload, settings.exif))


def random_box(width: int, height: int, least_area: float, draws: Sequence[float]) -> Box:
    """A box distributed as in torchvision's RandomResizedCrop."""
    for i in range(3, DRAWS, 2):
        area = width * height * (least_area + (1 - least_area) * draws[i])
        stretch = MOST_STRETCH ** (2 * draws[i + 1] - 1)
        w, h = round(math.sqrt(area * stretch)), round(math.sqrt(area / stretch))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(draws[1] * (width - w + 1)), int(draws[2] * (height - h + 1))
            break
    else:
        w, h = min(width, round(height * MOST_STRETCH)), min(height, round(width * MOST_STRETCH))
        left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _decode_box(
    payload: Payload, exif: bool, least_area: float, draws: Sequence[float]
) -> Image.Image | np.ndarray:
    turned = exif and isinstance(payload, TaggedPixels)
    if isinstance(payload, np.ndarray) and payload.shape[2:] == (3,) and not turned:
        left, top, right, bottom = random_box(payload.shape[1], len(payload), least_area, draws)
        return payload[top:bottom, left:right]
    if (
        isinstance(payload, bytes)
        and (size := frame_size(payload))
        and math.prod(size) <= MOST_PIXELS
    ):
        box = random_box(*size, least_area, draws)
        image = open_image(top_rows(payload, box[3]) or payload)
        if not exif or exif_turn(image) is None:
            return finish(image, exif=False).crop(box)
    image = open_image(payload)
    if exif and exif_turn(image) is not None:
        image = finish(image, exif)
        return image.crop(random_box(*image.size, least_area, draws))
    box = random_box(*image.size, least_area, draws)
    return finish(image, exif=False).crop(box)


def _resize(image: Image.Image | np.ndarray, size: int, flip: bool) -> np.ndarray:
    pixels = torch.from_numpy(np.array(image, order="C"))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    # Copying NumPy's mirrored view would cost more than the resize.
    return (resized.flip(3) if flip else resized)[0].permute(1, 2, 0).numpy()


def _padded_crop(pixels: np.ndarray, pad: int, draws: Sequence[float]) -> np.ndarray:
    size = len(pixels)
    padded = np.zeros((size + 2 * pad, size + 2 * pad, 3), np.uint8)
    padded[pad : pad + size, pad : pad + size] = pixels
    left, top = int(draws[1] * (2 * pad + 1)), int(draws[2] * (2 * pad + 1))
    return padded[top : top + size, left : left + size]


def random_crop(
    payload: Payload,
    settings: Preprocessing,
    augmentation: Augmentation,
    size: int,
    draws: Sequence[float],
) -> np.ndarray:
    flip = augmentation.flip and draws[0] < 0.5
    if augmentation.pad is None:
        image = _decode_box(payload, settings.exif, augmentation.crop_scale, draws)
        return _resize(image, size, flip)
    pixels = _padded_crop(centre_crop(payload, settings), augmentation.pad, draws)
    return pixels[:, ::-1] if flip else pixels
