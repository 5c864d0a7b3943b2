"""A separable convolution on several edges at once, with the edges side by side as channels.

Each layer is then one call, however many edges there are. No channel of one edge meets another's,
so some of the edges can run alone, on their `part` of the channels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.convolutions import Depthwise, depthwise, pointwise
from hvdarts.models.ops.operations import Separable


def _weight(layer: Any, part: slice | None) -> Tensor:
    """A layer's `norm` is a module from its weight to the one that is used."""
    weight = layer.norm(layer.weight) if layer.norm else layer.weight
    return weight[part] if part else weight


class JoinedDepthwise(Depthwise):
    def __init__(self, edges: int, channels: int, form: Separable, stride: int) -> None:
        super().__init__(edges * channels, form.size, stride, form.dilation)
        self.norm: nn.Module | None = None

    def forward(self, x: Tensor, part: slice | None = None) -> Tensor:
        return depthwise(x, _weight(self, part), self.stride[0], self.dilation[0])


class JoinedPointwise(nn.Conv2d):
    def __init__(self, edges: int, channels: int) -> None:
        super().__init__(edges * channels, edges * channels, 1, groups=edges, bias=False)
        self.norm: nn.Module | None = None

    def forward(self, x: Tensor, part: slice | None = None) -> Tensor:
        weight = _weight(self, part)
        edges = len(weight) // weight.shape[1]
        return pointwise(x, weight) if edges == 1 else F.conv2d(x, weight, groups=edges)


class ScaledNorm(nn.Module):
    """A BatchNorm that is handed its scale, so that weighting its result costs nothing."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor, scale: Tensor | None = None, part: slice | None = None) -> Tensor:
        mean, variance = (v[part] if part else v for v in (self.running_mean, self.running_var))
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

    def forward(self, x: Tensor, scale: Tensor, part: slice | None = None) -> Tensor:
        *earlier, last = self.blocks
        for spread, mix, bn in earlier:
            x = bn(mix(spread(x, part), part), None, part).relu_()
        spread, mix, bn = last
        return bn(mix(spread(x, part), part), scale, part)
