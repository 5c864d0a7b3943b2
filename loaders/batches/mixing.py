"""Mixup and CutMix: each image is blended with the one opposite it in the batch."""

import math
import random

import torch
from torch import Tensor


def mix(images: Tensor, mixup: float, cutmix: float, seed: int) -> tuple[Tensor, float]:
    """The mixed images, and the share of each that is its own. With both on, a coin decides."""
    if not (mixup or cutmix):
        return images, 1.0
    draw = random.Random(seed)
    if not cutmix or (mixup and draw.random() < 0.5):
        share = draw.betavariate(mixup, mixup)
        return torch.lerp(images, images.flip(0), 1 - share), share
    size = images.shape[2]
    half = size * math.sqrt(1 - draw.betavariate(cutmix, cutmix)) / 2
    rows, columns = (
        slice(max(0, round(centre - half)), min(size, round(centre + half)))
        for centre in (size * draw.random(), size * draw.random())
    )
    images[:, :, rows, columns] = images[:, :, rows, columns].flip(0)
    return images, 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / size**2
