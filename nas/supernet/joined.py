"""A separable convolution on several edges at once, with the edges side by side as channels.

Each layer is then one call, however many edges there are. No channel of one edge meets another's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.kernels.convolutions import Depthwise, depthwise, pointwise
from models.ops.operations import Separable
from nas.methods.spectral import DepthwiseNorm, Geometry, PointwiseNorm


class JoinedDepthwise(Depthwise):
    def __init__(self, edges: int, channels: int, form: Separable, stride: int) -> None:
        super().__init__(edges * channels, form.size, stride, form.dilation)
        self.norm: DepthwiseNorm | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.norm.normalised(self.weight) if self.norm else self.weight
        return depthwise(x, weight, self.stride[0], self.dilation[0])


class JoinedPointwise(nn.Conv2d):
    def __init__(self, edges: int, channels: int) -> None:
        super().__init__(edges * channels, edges * channels, 1, groups=edges, bias=False)
        self.norm: PointwiseNorm | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.norm.normalised(self.weight) if self.norm else self.weight
        return pointwise(x, weight) if self.groups == 1 else F.conv2d(x, weight, groups=self.groups)


class ScaledNorm(nn.Module):
    """A BatchNorm that is handed its scale, so that weighting its result costs nothing."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(x, mean, variance, scale, None, self.training)


class JoinedSeparable(nn.Module):
    """Takes a rectified state once for each edge, and each channel's mixing weight."""

    def __init__(self, form: Separable, edges: int, channels: int, stride: int) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(
            nn.Sequential(
                JoinedDepthwise(edges, channels, form, step),
                JoinedPointwise(edges, channels),
                ScaledNorm(edges * channels),
            )
            for step in (stride, 1)[: form.repeats]
        )

    def normalise_spectrally(self, side: int) -> None:
        """`side` is that of the map that it reads."""
        for spread, mix, _ in self.blocks:
            shape = (spread.kernel_size[0], spread.stride[0], spread.dilation[0])
            spread.norm = DepthwiseNorm(spread.weight, Geometry(mix.weight.shape[1], side, *shape))
            mix.norm = PointwiseNorm(mix.weight, mix.groups)
            side = -(-side // spread.stride[0])

    def last_matrices(self) -> Tensor:
        """Edges × channels × channels: the last pointwise convolution."""
        _, mix, _ = self.blocks[-1]
        return mix.weight.view(mix.groups, mix.weight.shape[1], -1)

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        *earlier, (spread, mix, bn) = self.blocks
        for block in earlier:
            x = block(x).relu_()
        return bn(mix(spread(x)), scale)
