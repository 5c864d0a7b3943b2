"""The device's share of the work: colour jitter, normalisation and cutout, on whole batches.

torchvision's ColorJitter applies four changes in a random order. Brightness, contrast and
saturation are all `clamp(a·pixel + b·grey + c·mean grey)`, so any order fits one fixed
program: three such blends, the hue turn, and three more. With a batch sorted by the hue turn's
place, the images that use a blend lie together, and each image is blended just three times.
"""

import numpy as np
import torch
from torch import Tensor

from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.utils.draws import Purpose, uniform

# The columns of a plan: (a, b, c) for each of six blends, then these.
BLENDS, HUE, HUE_PLACE, CUT_Y, CUT_X = 6, 18, 19, 20, 21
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
    columns = [blends.reshape(count, -1), hue, places[:, 3], centres]
    return np.column_stack(columns).astype(np.float32)


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


class Augmenter:
    """Turns uint8 images (N × H × W × 3) into the network's channels_last input.

    In between, an image is three rows of pixels, which are changed in place.
    """

    def __init__(
        self,
        settings: Preprocessing,
        device: torch.device,
        augmentation: Augmentation | None = None,
        fused: bool = False,
    ) -> None:
        def per_channel(*values: float) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device).view(3, 1)

        self.scale = 1 / (255 * per_channel(*settings.std))
        self.shift = -per_channel(*settings.mean) / per_channel(*settings.std)
        self.grey = per_channel(*_GREY)
        self.phases = per_channel(0, -1 / 6, 1 / 6)
        self.augmentation, self.fused = augmentation or Augmentation(), fused

    def __call__(self, images: Tensor, plans: np.ndarray | None = None) -> Tensor:
        """`plans` stay on the host, so that choosing by them never waits for the device."""
        out = torch.empty_like(images, dtype=torch.float32, memory_format=torch.contiguous_format)
        if plans is not None and self.fused:
            self._in_one_kernel(images.contiguous(), _on(out.device, plans), out)
        elif plans is None or not any(self.augmentation.jitter):
            # Whole lines at a time: a CPU is slow to repeat three numbers.
            scale, shift = (v.flatten().repeat(out.shape[2]) for v in (self.scale, self.shift))
            out.copy_(images).flatten(2).mul_(scale).add_(shift)
        elif images.is_cpu:
            for i in range(len(images)):  # One image stays in the cache.
                out[i].flatten(0, 1).T.copy_(self._jitter(images[i : i + 1], plans[i : i + 1])[0])
        else:
            self.jitter_together(images, plans, out)
        out = out.permute(0, 3, 1, 2)
        if plans is not None and self.augmentation.cutout:
            self._cut_out(out, _on(out.device, plans))
        return out

    def _in_one_kernel(self, images: Tensor, plans: Tensor, out: Tensor) -> None:
        from hvdarts.models.kernels.device.colour import jitter

        operands = (images, plans, self.scale, self.shift, out, images[0, ..., 0].numel())
        jitter[(len(images),)](*operands, COLUMNS=plans.shape[1], BM=2048, num_warps=16)

    def jitter_together(self, images: Tensor, plans: np.ndarray, out: Tensor) -> None:
        order = plans[:, HUE_PLACE].argsort(kind="stable")
        places = _on(images.device, order)
        out.flatten(1, 2).index_copy_(0, places, self._jitter(images[places], plans[order]).mT)

    @torch.inference_mode()  # Spares each of the many small calls its bookkeeping.
    def _jitter(self, images: Tensor, plans: np.ndarray) -> Tensor:
        """Jitter and normalise images that are sorted by the hue turn's place."""
        x = images.flatten(1, 2).mT.to(torch.float32, memory_format=torch.contiguous_format)
        numbers = _on(x.device, plans).T[:, :, None, None]
        ends = plans[:, HUE_PLACE].searchsorted((0, 1, 2), side="right").tolist()
        for slot, users in enumerate([slice(n, None) for n in ends] + [slice(n) for n in ends]):
            if slot == BLENDS // 2 and self.augmentation.jitter[3]:
                self._turn_hue(x, numbers[HUE])
            weights = slice(3 * slot, 3 * slot + 3)
            if len(known := plans[users, weights]):
                self._blend(x[users], numbers[weights, users], known)
        return x.mul_(self.scale).add_(self.shift)

    def _blend(self, x: Tensor, weights: Tensor, known: np.ndarray) -> None:
        """`known` is the host's copy of `weights`, and says which terms can be left out."""
        (own, grey_share, mean_share), used = weights.unbind(), np.count_nonzero(known, axis=0)
        offset = (x.sum(2, keepdim=True) * self.grey).sum(1, keepdim=True) if used[2] else None
        if offset is not None:
            offset *= mean_share / x.shape[2]
        if used[1]:
            grey = torch.bmm((self.grey * grey_share).mT, x)
            torch.addcmul(grey if offset is None else grey.add_(offset), own, x, out=x)
        else:
            x.mul_(own)
            if offset is not None:
                x.add_(offset)
        if known[:, 0].max() > 1:
            x.clamp_(0, 255)

    def _turn_hue(self, x: Tensor, turns: Tensor) -> None:
        """Move each pixel round the colour hexagon; its largest and smallest values stay."""
        red, green, blue = x.split(1, dim=1)
        low = torch.minimum(red, green).clamp_max_(blue)
        chroma = torch.maximum(red, green).clamp_min_(blue).sub_(low).clamp_min_(1e-6)
        # The hue is the way travelled from red, signed by its direction, in turns from -½ to ½.
        way = (green + blue).sub_(red).sub_(low).div_(chroma).add_(1)
        hue = way.copysign_(green.sub_(blue)).mul_(1 / 6).add_(turns)
        hue.sub_(torch.round(hue, out=blue))
        # Between a sixth and a third of a turn from its phase, green or blue rises and red falls.
        torch.sub(hue, self.phases, out=x).abs_().clamp_(1 / 6, 1 / 3)
        red.neg_().add_(1 / 2)
        torch.addcmul(low.sub_(chroma), chroma, x, value=6, out=x)

    def _cut_out(self, x: Tensor, plans: Tensor) -> None:
        length = self.augmentation.cutout
        pixels = torch.arange(x.shape[2], device=x.device) + length // 2
        rows, columns = (pixels - plans[:, axis, None] for axis in (CUT_Y, CUT_X))
        rows, columns = ((offset >= 0) & (offset < length) for offset in (rows, columns))
        x.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)
