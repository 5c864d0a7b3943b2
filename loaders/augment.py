"""The device's share of the work: colour jitter, normalisation and cutout, on whole batches.

torchvision's ColorJitter applies four changes in a random order. Brightness, contrast and
saturation are all `clamp(a·pixel + b·grey + c·mean grey)`, so any order fits one fixed
program: three such blends, the hue turn, and three more. Unused blends change nothing.
"""

import numpy as np
import torch
from torch import Tensor

from loaders.settings import Augmentation, Preprocessing
from utils.draws import Purpose, uniform

# The columns of a plan: (a, b, c) for each of six blends, then these.
BLENDS, HUE, CUT_Y, CUT_X = 6, 18, 19, 20
_GREY = (0.2989, 0.587, 0.114)


def draw_plans(settings: Augmentation, epoch: int, indices: np.ndarray, size: int) -> np.ndarray:
    """One row of random choices for each image."""
    count = len(indices)
    draws = uniform((settings.seed, Purpose.COLOUR, epoch), indices, 10)
    places = draws[:, :4].argsort(1).argsort(1)
    blends = np.tile([1.0, 0.0, 0.0], (count, BLENDS, 1))
    for change, partner in enumerate((None, 2, 1)):  # Towards black, mean grey and grey.
        low, high = max(0, 1 - settings.jitter[change]), 1 + settings.jitter[change]
        factor = low + (high - low) * draws[:, 4 + change]
        slot = np.where(places[:, change] < places[:, 3], places[:, change], places[:, change] + 2)
        blends[np.arange(count), slot, 0] = factor
        if partner:
            blends[np.arange(count), slot, partner] = 1 - factor
    hue = settings.jitter[3] * (2 * draws[:, 7] - 1)
    centres = np.floor(draws[:, 8:] * size)
    return np.column_stack([blends.reshape(count, -1), hue, centres]).astype(np.float32)


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    return (red * _GREY[0]).add_(green, alpha=_GREY[1]).add_(blue, alpha=_GREY[2])


def _blend(x: Tensor, weights: Tensor) -> Tensor:
    own, grey_share, mean_share = weights[:, :, None, None].split(1, dim=1)
    grey = _grey(x)
    offset = torch.addcmul(mean_share * grey.mean((2, 3), keepdim=True), grey_share, grey)
    return torch.addcmul(offset, own, x).clamp_(0, 255)


def _turn_hue(x: Tensor, turns: Tensor, phases: Tensor) -> Tensor:
    """Move each pixel round the colour hexagon; its largest and smallest channel values stay."""
    red, green, blue = x.split(1, dim=1)
    high = torch.maximum(torch.maximum(red, green), blue)
    chroma = high - torch.minimum(torch.minimum(red, green), blue)
    # The hue in sixths of a turn is the way travelled from red, signed by its direction.
    way = (torch.minimum(green, blue) - red).clamp_min_(0).mul_(2).add_(high).sub_(red)
    way = way.add_((green - blue).abs_()).div_(chroma.clamp_min(1e-3))
    hue = way.copysign_(green - blue).add_(6 * turns[:, None, None, None])
    # A channel is full within 1 of its own hue, and falls to the lowest value by 2.
    away = (hue - phases).abs_()
    away = torch.minimum(away, (6 - away).abs_())
    return torch.addcmul(high, chroma, away.sub_(1).clamp_(0, 1), value=-1)


class Augmenter:
    """Turns uint8 images (N × H × W × 3) into the network's channels_last input."""

    def __init__(
        self,
        settings: Preprocessing,
        device: torch.device,
        augmentation: Augmentation | None = None,
    ) -> None:
        def per_channel(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device).view(1, 3, 1, 1)

        self.scale = 1 / (255 * per_channel(settings.std))
        self.shift = -per_channel(settings.mean) / per_channel(settings.std)
        self.phases = per_channel((0, 2, -2))
        self.augmentation = augmentation or Augmentation()

    def __call__(self, images: Tensor, plans: Tensor | None = None) -> Tensor:
        x = images.permute(0, 3, 1, 2)
        out = torch.empty_like(x, dtype=torch.float32, memory_format=torch.channels_last)
        if plans is None or not any(self.augmentation.jitter):
            out.copy_(x)
        elif x.device.type == "cpu":
            # One image at a time stays in the cache, and skips its unused blends.
            for i, row in enumerate(plans.tolist()):
                used = [slot for slot in range(BLENDS) if row[3 * slot] != 1]
                out[i : i + 1] = self._jitter(x[i : i + 1], plans[i : i + 1], used)
        else:
            out.copy_(self._jitter(x, plans, list(range(BLENDS))))
        out.mul_(self.scale).add_(self.shift)
        if plans is not None and self.augmentation.cutout:
            self._cut_out(out, plans)
        return out

    def _jitter(self, x: Tensor, plans: Tensor, slots: list[int]) -> Tensor:
        x = x.to(torch.float32, memory_format=torch.contiguous_format)
        for slot in range(BLENDS):
            if slot == BLENDS // 2 and self.augmentation.jitter[3]:
                x = _turn_hue(x, plans[:, HUE], self.phases)
            if slot in slots:
                x = _blend(x, plans[:, 3 * slot : 3 * slot + 3])
        return x

    def _cut_out(self, x: Tensor, plans: Tensor) -> None:
        length = self.augmentation.cutout
        pixels = torch.arange(x.shape[2], device=x.device) + length // 2
        rows, columns = (pixels - plans[:, axis, None] for axis in (CUT_Y, CUT_X))
        rows, columns = ((offset >= 0) & (offset < length) for offset in (rows, columns))
        x.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)
