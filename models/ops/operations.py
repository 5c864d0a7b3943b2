"""The operations on a cell's edges, numbered as in published state dicts.

An operation that starts with a ReLU says so and leaves it out (index 0 stays empty). The cell
applies it, so that all readers of one state share a single rectified copy.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.convolutions import Depthwise, Pointwise
from hvdarts.models.kernels.dense_maps import average_pool, concatenate, interleaved

# Makes an operation's module from its channels, stride and BatchNorm's `affine`. Builders are
# module-level functions, never lambdas, so that whatever holds one can be pickled.
Builder = Callable[[int, int, bool], nn.Module]


def after_relu(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict((str(i), layer) for i, layer in enumerate(layers, 1)))


class Chain(nn.Module):
    """Layers under the key prefix `op`."""

    def __init__(self, op: nn.Sequential) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class FactorizedReduce(nn.Module):
    """Halve the map with two 1×1 convolutions that read interleaved pixels."""

    def __init__(self, inputs: int, outputs: int, affine: bool = True) -> None:
        super().__init__()
        self.conv_1 = Pointwise(inputs, outputs // 2)
        self.conv_2 = Pointwise(inputs, outputs - outputs // 2)
        self.bn = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        # Not a stride of 2: with few channels, oneDNN's channels_last backward for that corrupts
        # memory on AVX-512.
        even, odd = interleaved(x)
        if even.shape[2:] != odd.shape[2:]:
            odd = F.pad(odd, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        return self.bn(concatenate([self.conv_1(even), self.conv_2(odd)]))


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


class Gaussian(Zero):
    """Fresh values from torch's generator, in evaluation too. Whoever runs it seeds that."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x[:, :, :: self.stride, :: self.stride].shape
        return (
            torch.randn(batch, height, width, channels, device=x.device).to(x).permute(0, 3, 1, 2)
        )


class AveragePool(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return average_pool(x, self.stride)

    def extra_repr(self) -> str:
        return f"avg_pool2d, stride={self.stride}"


def pointwise_bn(inputs: int, outputs: int, affine: bool = True) -> list[nn.Module]:
    return [Pointwise(inputs, outputs), nn.BatchNorm2d(outputs, affine=affine)]


def _separable(form: "Separable", channels: int, stride: int, affine: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for step in (stride, 1)[: form.repeats]:
        spread = Depthwise(channels, form.size, step, form.dilation)
        layers += [nn.ReLU(inplace=True), spread, *pointwise_bn(channels, channels, affine)]
    return Chain(after_relu(*layers[1:]))


def _zero(channels: int, stride: int, affine: bool) -> nn.Module:
    return Zero(stride)


def _noise(channels: int, stride: int, affine: bool) -> nn.Module:
    return Gaussian(stride)


def _identity(channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Identity()


def _factorized_reduce(channels: int, stride: int, affine: bool) -> nn.Module:
    return FactorizedReduce(channels, channels, affine)


def _max_pool(channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.MaxPool2d(3, stride, 1)


def _average_pool(channels: int, stride: int, affine: bool) -> nn.Module:
    return AveragePool(stride)


def _same_width_convolution(size: int, channels: int, stride: int, affine: bool) -> nn.Module:
    return full_convolution(size, channels, channels, stride, affine)


def _followed_by_batch_norm(build: Builder, channels: int, stride: int, affine: bool) -> nn.Module:
    norm = nn.BatchNorm2d(channels, affine=False)
    return Chain(nn.Sequential(build(channels, stride, affine), norm))


def _removed_builder(channels: int, stride: int, affine: bool) -> nn.Module:
    raise RuntimeError("This operation only describes an edge that has already been built.")


def _row_then_column(kernel: int, channels: int, stride: int, affine: bool) -> nn.Module:
    return after_relu(
        nn.Conv2d(channels, channels, (1, kernel), (1, stride), (0, kernel // 2), bias=False),
        nn.Conv2d(channels, channels, (kernel, 1), (stride, 1), (kernel // 2, 0), bias=False),
        nn.BatchNorm2d(channels, affine=affine),
    )


def full_convolution(size: int, inputs: int, outputs: int, stride: int, affine: bool) -> nn.Module:
    if size == 1:  # Not a stride of 2, for the reason in FactorizedReduce.
        every_other = [nn.AvgPool2d(1, stride)] * (stride > 1)
        return Chain(after_relu(*every_other, *pointwise_bn(inputs, outputs, affine)))
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return Chain(after_relu(convolution, nn.BatchNorm2d(outputs, affine=affine)))


@dataclass(frozen=True)
class Separable:
    size: int
    dilation: int
    repeats: int  # Of ReLU, depthwise, pointwise and BatchNorm.


@dataclass(frozen=True)
class Pool:
    """Over 3×3 pixels."""

    maximum: bool


@dataclass(frozen=True)
class Identity:
    pass


@dataclass(frozen=True)
class Halving:
    """A factorised reduction."""


@dataclass(frozen=True)
class Nothing:
    """Zeros, so a supernet need not run it."""


@dataclass(frozen=True)
class Noise:
    """It draws at random, and passes no gradient to its input."""


@dataclass(frozen=True)
class Foreign:
    """A user's module."""

    pool: bool = False  # It stands in for a built-in pool.


@dataclass(frozen=True)
class Operation:
    """What a cell knows of an operation. One that declares nothing gets the raw input."""

    build: Builder
    # What it computes, where a cell, the fused kernels or a supernet treat that apart.
    form: Separable | Pool | Identity | Halving | Nothing | Noise | Foreign | None = None
    after_relu: bool = False  # It reads the ReLU of its input, which the cell applies.
    stateless: bool = False  # Equal edges give one result, which is computed once.
    ends_in_norm: bool = False  # Backward never reads its result, so a sum may overwrite it.
    strided: "Operation | None" = None  # What takes its place at a stride of 2.

    @property
    def pool(self) -> bool:
        return isinstance(self.form, Pool) or self.form == Foreign(pool=True)

    @property
    def may_draw(self) -> bool:
        """From torch's global generator."""
        return isinstance(self.form, Noise | Foreign)

    def is_identity(self, built: nn.Module) -> bool:
        """A user's module says so as those of DARTS's file do: by the name of its class."""
        foreign = isinstance(self.form, Foreign)
        return type(built).__name__ == "Identity" if foreign else self.form == Identity()

    def as_used(self, stride: int, pool_bn: bool) -> "Operation":
        """On an edge of this stride, in a network that may put BatchNorm after each pool."""
        if self.strided and stride == 2:
            return self.strided
        if not (self.pool and pool_bn):
            return self
        build = partial(_followed_by_batch_norm, self.build)
        return replace(self, build=build, stateless=False, ends_in_norm=True)

    def without_builder(self) -> "Operation":
        """Return a copy for a built network to keep, without the function that builds the module.

        The builder of a user-defined operation is often a lambda, which cannot be pickled.
        """
        return replace(self, build=_removed_builder)


_convolution = partial(Operation, after_relu=True, ends_in_norm=True)
_stateless = partial(Operation, stateless=True)
_SEPARABLE = {f"sep_conv_{n}x{n}": Separable(n, 1, 2) for n in (3, 5, 7)}
_SEPARABLE |= {f"dil_conv_{n}x{n}": Separable(n, 2, 1) for n in (3, 5)}
OPERATIONS = {
    "none": _stateless(_zero, Nothing()),
    "skip_connect": _stateless(
        _identity, Identity(), strided=_convolution(_factorized_reduce, Halving())
    ),
    "max_pool_3x3": _stateless(_max_pool, Pool(True)),
    "avg_pool_3x3": _stateless(_average_pool, Pool(False)),
    **{name: _convolution(partial(_separable, form), form) for name, form in _SEPARABLE.items()},
    "conv_7x1_1x7": _convolution(partial(_row_then_column, 7)),
    "conv_3x1_1x3": _convolution(partial(_row_then_column, 3)),
    "nor_conv_1x1": _convolution(partial(_same_width_convolution, 1)),
    "nor_conv_3x3": _convolution(partial(_same_width_convolution, 3)),
    "noise": Operation(_noise, Noise()),
}
