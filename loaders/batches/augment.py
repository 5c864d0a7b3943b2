"""Augments whole batches on the device: colour jitter, normalisation and cutout.

The colour jitter follows torchvision's ColorJitter, with a random order of adjustments for each
image. The random parameters are drawn on the host beforehand. The code calls one image's parameters
its "plan".
"""

import numpy as np
import torch
from torch import Tensor

from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.utils.rng import Purpose, uniform

# ColorJitter applies four adjustments in a random order. Brightness, contrast and saturation are
# all blends of the form `clamp(a·pixel + b·grey + c·mean grey)`, so every order fits one fixed
# sequence: three blends, the hue rotation, and three more blends. When a batch is sorted by the
# position of the hue rotation in each image's order, the images that need a given blend are
# adjacent, and each image is blended only three times.
#
# A plan has (a, b, c) for each of the six blends. Its other columns are the hue shift, the position
# of the hue rotation among the four adjustments, and the centre of the cutout.
BLENDS, HUE, HUE_POSITION, CUT_Y, CUT_X = 6, 18, 19, 20, 21
_GREY = (0.2989, 0.587, 0.114)


def sample_augmentation_plans(
    settings: Augmentation, epoch: int, indices: np.ndarray, size: int
) -> np.ndarray:
    """Return the random colour-jitter and cutout parameters for a batch, one row for each image.

    `indices` are the images' indices in the data set, and `size` is their side in pixels. The same
    settings, epoch and index always give the same row.
    """
    count = len(indices)
    randoms = uniform((settings.seed, Purpose.COLOUR, epoch), indices, 10)
    positions = randoms[:, :4].argsort(1).argsort(1)
    blends = np.tile([1.0, 0.0, 0.0], (count, BLENDS, 1))
    # Brightness blends towards black, contrast towards the mean grey, and saturation towards grey.
    for adjustment, target_column in enumerate((None, 2, 1)):
        low, high = max(0, 1 - settings.jitter[adjustment]), 1 + settings.jitter[adjustment]
        factor = low + (high - low) * randoms[:, 4 + adjustment]
        slot = np.where(
            positions[:, adjustment] < positions[:, 3],
            positions[:, adjustment],
            positions[:, adjustment] + 2,
        )
        blends[np.arange(count), slot, 0] = factor
        if target_column:
            blends[np.arange(count), slot, target_column] = 1 - factor
    hue = settings.jitter[3] * (2 * randoms[:, 7] - 1)
    centres = np.floor(randoms[:, 8:] * size)
    columns = [blends.reshape(count, -1), hue, positions[:, 3], centres]
    return np.column_stack(columns).astype(np.float32)


def _to_device(device: torch.device, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


class Augmenter:
    """Augments and normalises uint8 images (N × H × W × 3) into a float, channels_last batch."""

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
        """Return the normalised batch, with colour jitter and cutout if `plans` is given.

        `plans` has one row of random augmentation parameters for each image. It is a NumPy array,
        so that branching on its values never waits for the device.
        """
        out = torch.empty_like(images, dtype=torch.float32, memory_format=torch.contiguous_format)
        if plans is not None and self.fused:
            self._jitter_fused(images.contiguous(), _to_device(out.device, plans), out)
        elif plans is None or not any(self.augmentation.jitter):
            # Scale whole image rows at a time: a CPU is slow to broadcast just three numbers.
            scale, shift = (v.flatten().repeat(out.shape[2]) for v in (self.scale, self.shift))
            out.copy_(images).flatten(2).mul_(scale).add_(shift)
        elif images.is_cpu:
            for i in range(len(images)):  # One image at a time fits in the CPU's cache.
                out[i].flatten(0, 1).T.copy_(self._jitter(images[i : i + 1], plans[i : i + 1])[0])
        else:
            self.jitter_batch(images, plans, out)
        out = out.permute(0, 3, 1, 2)
        if plans is not None and self.augmentation.cutout:
            self._cut_out(out, _to_device(out.device, plans))
        return out

    def _jitter_fused(self, images: Tensor, plans: Tensor, out: Tensor) -> None:
        """Apply colour jitter and normalisation with one Triton kernel, writing into `out`."""
        from hvdarts.models.kernels.device.colour import jitter

        operands = (images, plans, self.scale, self.shift, out, images[0, ..., 0].numel())
        jitter[(len(images),)](*operands, COLUMNS=plans.shape[1], BM=2048, num_warps=16)

    def jitter_batch(self, images: Tensor, plans: np.ndarray, out: Tensor) -> None:
        """Apply colour jitter and normalisation to the whole batch at once, writing into `out`."""
        order = plans[:, HUE_POSITION].argsort(kind="stable")
        device_order = _to_device(images.device, order)
        out.flatten(1, 2).index_copy_(
            0, device_order, self._jitter(images[device_order], plans[order]).mT
        )

    @torch.inference_mode()  # Saves autograd's overhead on the many small operations.
    def _jitter(self, images: Tensor, plans: np.ndarray) -> Tensor:
        """Apply colour jitter and normalisation, and return the images as N × 3 × pixels.

        `plans` has one row of random jitter parameters for each image. The images and their rows
        must already be sorted by the column HUE_POSITION.
        """
        # Each image is held as one row of pixels per channel, and changed in place.
        x = images.flatten(1, 2).mT.to(torch.float32, memory_format=torch.contiguous_format)
        device_plans = _to_device(x.device, plans).T[:, :, None, None]
        # HUE_POSITION says whether the hue adjustment comes first, second, third or last.
        ends = plans[:, HUE_POSITION].searchsorted((0, 1, 2), side="right").tolist()
        for slot, selected in enumerate([slice(n, None) for n in ends] + [slice(n) for n in ends]):
            if slot == BLENDS // 2 and self.augmentation.jitter[3]:
                self._rotate_hue(x, device_plans[HUE])
            columns = slice(3 * slot, 3 * slot + 3)
            host_weights = plans[selected, columns]
            if len(host_weights):
                self._blend(x[selected], device_plans[columns, selected], host_weights)
        return x.mul_(self.scale).add_(self.shift)

    def _blend(self, x: Tensor, weights: Tensor, host_weights: np.ndarray) -> None:
        """Adjust the brightness, contrast or saturation of the images `x` in place.

        Each pixel becomes `clamp(a·pixel + b·its grey value + c·the image's mean grey)`. `weights`
        holds (a, b, c) for each image. `host_weights` is a CPU copy of `weights`, used to skip
        terms that are zero for all images.
        """
        (pixel_share, grey_share, mean_share), used = (
            weights.unbind(),
            np.count_nonzero(host_weights, axis=0),
        )
        offset = (x.sum(2, keepdim=True) * self.grey).sum(1, keepdim=True) if used[2] else None
        if offset is not None:
            offset *= mean_share / x.shape[2]
        if used[1]:
            grey = torch.bmm((self.grey * grey_share).mT, x)
            torch.addcmul(grey if offset is None else grey.add_(offset), pixel_share, x, out=x)
        else:
            x.mul_(pixel_share)
            if offset is not None:
                x.add_(offset)
        if host_weights[:, 0].max() > 1:
            x.clamp_(0, 255)

    def _rotate_hue(self, x: Tensor, turns: Tensor) -> None:
        """Rotate each image's hue in place by `turns`, a fraction of the full colour circle."""
        # Each pixel moves round the colour hexagon, and keeps its largest and smallest values.
        red, green, blue = x.split(1, dim=1)
        low = torch.minimum(red, green).clamp_max_(blue)
        chroma = torch.maximum(red, green).clamp_min_(blue).sub_(low).clamp_min_(1e-6)
        # The hue is the signed distance from red round the hexagon, in turns from -½ to ½.
        distance = (green + blue).sub_(red).sub_(low).div_(chroma).add_(1)
        hue = distance.copysign_(green.sub_(blue)).mul_(1 / 6).add_(turns)
        hue.sub_(torch.round(hue, out=blue))
        # Between a sixth and a third of a turn from its phase, green or blue rises and red falls.
        torch.sub(hue, self.phases, out=x).abs_().clamp_(1 / 6, 1 / 3)
        red.neg_().add_(1 / 2)
        torch.addcmul(low.sub_(chroma), chroma, x, value=6, out=x)

    def _cut_out(self, x: Tensor, plans: Tensor) -> None:
        """Apply cutout in place, by zeroing one square in each image of the batch `x`.

        `plans` has one row of random parameters for each image, including the square's centre.
        """
        length = self.augmentation.cutout
        pixels = torch.arange(x.shape[2], device=x.device) + length // 2
        rows, columns = (pixels - plans[:, axis, None] for axis in (CUT_Y, CUT_X))
        rows, columns = ((offset >= 0) & (offset < length) for offset in (rows, columns))
        x.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)
