"""Mixup and CutMix. Image i of a batch is mixed with image i of the reversed batch."""

import math
import random

import torch
from torch import Tensor


def mix_batch(images: Tensor, mixup: float, cutmix: float, seed: int) -> tuple[Tensor, float]:
    """Apply Mixup or CutMix. Return the mixed batch and λ, the weight of the original labels.

    `mixup` and `cutmix` are each method's Beta-distribution parameter, and 0 turns a method off. If
    both are on, one is chosen at random. CutMix changes `images` in place.
    """
    if not (mixup or cutmix):
        return images, 1.0
    rng = random.Random(seed)
    if not cutmix or (mixup and rng.random() < 0.5):
        share = rng.betavariate(mixup, mixup)
        return torch.lerp(images, images.flip(0), 1 - share), share
    size = images.shape[2]
    half = size * math.sqrt(1 - rng.betavariate(cutmix, cutmix)) / 2
    rows, columns = (
        slice(max(0, round(centre - half)), min(size, round(centre + half)))
        for centre in (size * rng.random(), size * rng.random())
    )
    images[:, :, rows, columns] = images[:, :, rows, columns].flip(0)
    return images, 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / size**2
