"""The built-in operations of a cell's edges, with the state-dict keys of the published DARTS code.

In the DARTS code, many operations start with a ReLU layer. In hvdarts the cell applies that ReLU
instead, once for all edges with the same input. Such operations have `after_relu=True`, and number
their layers from 1 so that the keys still match.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.channels_last import average_pool, concatenate, even_and_odd_pixels
from hvdarts.models.kernels.convolutions import Depthwise, Pointwise

# Makes an operation's module from its channels, stride and BatchNorm's `affine`. Builders are
# module-level functions, never lambdas, so that whatever holds one can be pickled.
Builder = Callable[[int, int, bool], nn.Module]


def after_relu(*layers: nn.Module) -> nn.Sequential:
    """Return a Sequential whose layers are numbered from 1 instead of 0.

    The published DARTS code has a ReLU at index 0. Here the caller applies that ReLU, and skipping
    the index keeps the state-dict keys the same.
    """
    return nn.Sequential(OrderedDict((str(i), layer) for i, layer in enumerate(layers, 1)))


class Chain(nn.Module):
    """Wraps a Sequential so that its state-dict keys start with `op.`, as in the DARTS code."""

    def __init__(self, op: nn.Sequential) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class FactorizedReduce(nn.Module):
    """Halves a feature map's height and width with two 1×1 convolutions on interleaved pixels."""

    def __init__(self, inputs: int, outputs: int, affine: bool = True) -> None:
        super().__init__()
        self.conv_1 = Pointwise(inputs, outputs // 2)
        self.conv_2 = Pointwise(inputs, outputs - outputs // 2)
        self.bn = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        # Slice instead of using a stride of 2: with few channels, oneDNN's channels_last backward
        # for a strided 1×1 convolution corrupts memory on AVX-512.
        even, odd = even_and_odd_pixels(x)
        if even.shape[2:] != odd.shape[2:]:
            odd = F.pad(odd, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        return self.bn(concatenate([self.conv_1(even), self.conv_2(odd)]))


class Zero(nn.Module):
    """The `none` operation, which returns zeros of the output's shape."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


class GaussianNoise(Zero):
    """The `noise` operation, which ignores its input's values and returns standard normal noise.

    The noise comes from torch's global random generator, even in evaluation mode. For repeatable
    results, seed that generator.
    """

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x[:, :, :: self.stride, :: self.stride].shape
        return (
            torch.randn(batch, height, width, channels, device=x.device).to(x).permute(0, 3, 1, 2)
        )


class AveragePool(nn.Module):
    """3×3 average pooling that does not count the padding."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return average_pool(x, self.stride)

    def extra_repr(self) -> str:
        return f"avg_pool2d, stride={self.stride}"


def pointwise_bn(inputs: int, outputs: int, affine: bool = True) -> list[nn.Module]:
    """Return a list of two layers: a 1×1 convolution and a BatchNorm."""
    return [Pointwise(inputs, outputs), nn.BatchNorm2d(outputs, affine=affine)]


def _separable(form: "SeparableForm", channels: int, stride: int, affine: bool) -> nn.Module:
    """Build a separable convolution: depthwise convolution, 1×1 convolution and BatchNorm.

    `form` gives the kernel size, the dilation, and whether these layers are stacked once or twice.
    """
    layers: list[nn.Module] = []
    for layer_stride in (stride, 1)[: form.repeats]:
        depthwise = Depthwise(channels, form.size, layer_stride, form.dilation)
        layers += [nn.ReLU(inplace=True), depthwise, *pointwise_bn(channels, channels, affine)]
    return Chain(after_relu(*layers[1:]))


def _zero(channels: int, stride: int, affine: bool) -> nn.Module:
    return Zero(stride)


def _noise(channels: int, stride: int, affine: bool) -> nn.Module:
    return GaussianNoise(stride)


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
    """Build a 1×k convolution, a k×1 convolution and BatchNorm, for a kernel size k."""
    return after_relu(
        nn.Conv2d(channels, channels, (1, kernel), (1, stride), (0, kernel // 2), bias=False),
        nn.Conv2d(channels, channels, (kernel, 1), (stride, 1), (kernel // 2, 0), bias=False),
        nn.BatchNorm2d(channels, affine=affine),
    )


def full_convolution(size: int, inputs: int, outputs: int, stride: int, affine: bool) -> nn.Module:
    """Build an ordinary convolution followed by BatchNorm. The caller applies ReLU beforehand."""
    if size == 1:  # Subsample instead of using a stride, for the reason given in FactorizedReduce.
        subsample = [nn.AvgPool2d(1, stride)] if stride > 1 else []
        return Chain(after_relu(*subsample, *pointwise_bn(inputs, outputs, affine)))
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return Chain(after_relu(convolution, nn.BatchNorm2d(outputs, affine=affine)))


@dataclass(frozen=True)
class SeparableForm:
    """Marks an operation as a depthwise-separable convolution.

    The fields give its kernel size, its dilation, and how many times its layers are stacked.
    """

    size: int
    dilation: int
    repeats: int  # Of ReLU, depthwise, pointwise and BatchNorm.


@dataclass(frozen=True)
class PoolForm:
    """Marks an operation as 3×3 max pooling or average pooling."""

    maximum: bool


@dataclass(frozen=True)
class IdentityForm:
    """Marks an operation as the identity: a skip connection at stride 1."""


@dataclass(frozen=True)
class FactorizedReduceForm:
    """Marks an operation as a factorised reduction: a skip connection at stride 2."""


@dataclass(frozen=True)
class ZeroForm:
    """Marks an operation as returning zeros, so that a supernet need not run it."""


@dataclass(frozen=True)
class NoiseForm:
    """Marks an operation as returning random noise, with no gradient to its input."""


@dataclass(frozen=True)
class UserDefinedForm:
    """Marks an operation as user-defined, so that nothing is assumed about what it computes."""

    pool: bool = False  # Whether it replaces a built-in pooling operation.


@dataclass(frozen=True)
class Operation:
    """Describes an operation that a cell's edge can use, such as sep_conv_3x3.

    `build` creates the torch module. The other fields enable optional optimisations, such as
    sharing one ReLU between edges.
    """

    build: Builder
    # What it computes, for operations that a cell, the fused kernels or a supernet treat specially.
    form: (
        SeparableForm
        | PoolForm
        | IdentityForm
        | FactorizedReduceForm
        | ZeroForm
        | NoiseForm
        | UserDefinedForm
        | None
    ) = None
    after_relu: bool = False  # It reads the ReLU of its input, which the cell applies.
    stateless: bool = False  # It has no weights, so edges with the same input share its output.
    ends_in_norm: bool = False  # Backward never reads its output, so a sum may overwrite that.
    strided: "Operation | None" = None  # The operation that replaces it at a stride of 2.

    @property
    def is_pool(self) -> bool:
        """Whether this is a pooling operation.

        A user-defined operation counts if it has the name of a built-in pooling operation and holds
        no parameters or buffers.
        """
        return isinstance(self.form, PoolForm) or self.form == UserDefinedForm(pool=True)

    @property
    def may_be_stochastic(self) -> bool:
        """Whether the operation may sample from torch's global random generator."""
        return isinstance(self.form, NoiseForm | UserDefinedForm)

    def is_identity(self, module: nn.Module) -> bool:
        """Return whether `module`, built from this operation, passes its input on unchanged.

        Drop-path skips such modules. A user-defined module is judged by its class name, which must
        be `Identity`, as in the DARTS code.
        """
        if isinstance(self.form, UserDefinedForm):
            return type(module).__name__ == "Identity"
        return self.form == IdentityForm()

    def for_edge(self, stride: int, pool_bn: bool) -> "Operation":
        """Return the `Operation` to build on an edge with the given stride. Usually it is `self`.

        At stride 2, a skip connection becomes a `FactorizedReduce`. With `pool_bn`, a pooling
        operation gets a BatchNorm after it.
        """
        if self.strided and stride == 2:
            return self.strided
        if not (self.is_pool and pool_bn):
            return self
        build = partial(_followed_by_batch_norm, self.build)
        return replace(self, build=build, stateless=False, ends_in_norm=True)

    def without_builder(self) -> "Operation":
        """Return a copy of this operation that can be pickled, with its `build` function removed.

        A user-defined operation's `build` is often a lambda, which pickle rejects.
        """
        return replace(self, build=_removed_builder)


_convolution = partial(Operation, after_relu=True, ends_in_norm=True)
_stateless = partial(Operation, stateless=True)
_SEPARABLE = {f"sep_conv_{n}x{n}": SeparableForm(n, 1, 2) for n in (3, 5, 7)}
_SEPARABLE |= {f"dil_conv_{n}x{n}": SeparableForm(n, 2, 1) for n in (3, 5)}
OPERATIONS = {
    "none": _stateless(_zero, ZeroForm()),
    "skip_connect": _stateless(
        _identity, IdentityForm(), strided=_convolution(_factorized_reduce, FactorizedReduceForm())
    ),
    "max_pool_3x3": _stateless(_max_pool, PoolForm(True)),
    "avg_pool_3x3": _stateless(_average_pool, PoolForm(False)),
    **{name: _convolution(partial(_separable, form), form) for name, form in _SEPARABLE.items()},
    "conv_7x1_1x7": _convolution(partial(_row_then_column, 7)),
    "conv_3x1_1x3": _convolution(partial(_row_then_column, 3)),
    "nor_conv_1x1": _convolution(partial(_same_width_convolution, 1)),
    "nor_conv_3x3": _convolution(partial(_same_width_convolution, 3)),
    "noise": Operation(_noise, NoiseForm()),
}
