"""Runs the separable convolutions of several supernet edges as one, stacked along the channels.

Each layer is then a single call, however many edges there are. To run only some of the edges, pass
their slice of the channels as the `part` argument of `forward`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.convolutions import Depthwise, depthwise, pointwise
from hvdarts.models.ops.operations import SeparableForm


def _weight(layer: Any, part: slice | None) -> Tensor:
    """Return a convolution's weight, after spectral normalisation if `layer.norm` is set.

    `part`, if given, selects a slice of the output channels.
    """
    weight = layer.norm(layer.weight) if layer.norm else layer.weight
    return weight[part] if part else weight


class JoinedDepthwise(Depthwise):
    """The depthwise convolutions of several edges, stacked along the channels."""

    def __init__(self, edges: int, channels: int, form: SeparableForm, stride: int) -> None:
        super().__init__(edges * channels, form.size, stride, form.dilation)
        self.norm: nn.Module | None = None

    def forward(self, x: Tensor, part: slice | None = None) -> Tensor:
        return depthwise(x, _weight(self, part), self.stride[0], self.dilation[0])


class JoinedPointwise(nn.Conv2d):
    """The 1×1 convolutions of several edges, as one grouped convolution."""

    def __init__(self, edges: int, channels: int) -> None:
        super().__init__(edges * channels, edges * channels, 1, groups=edges, bias=False)
        self.norm: nn.Module | None = None

    def forward(self, x: Tensor, part: slice | None = None) -> Tensor:
        weight = _weight(self, part)
        edges = len(weight) // weight.shape[1]
        return pointwise(x, weight) if edges == 1 else F.conv2d(x, weight, groups=edges)


class ScaledNorm(nn.Module):
    """A BatchNorm without parameters, whose per-channel scale is an argument of `forward`.

    The supernet passes an operation's mixing weight as the scale, which saves a multiplication.
    """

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
    """Runs the separable convolutions of several edges at once, by stacking their channels."""

    def __init__(self, form: SeparableForm, edges: int, channels: int, stride: int) -> None:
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
        # `x` is the edges' common input after ReLU, repeated along the channels once per edge.
        # `scale` multiplies each output channel by the mixing weight of its edge.
        *earlier, last = self.blocks
        for depthwise_conv, pointwise_conv, bn in earlier:
            x = bn(pointwise_conv(depthwise_conv(x, part), part), None, part).relu_()
        depthwise_conv, pointwise_conv, bn = last
        return bn(pointwise_conv(depthwise_conv(x, part), part), scale, part)
