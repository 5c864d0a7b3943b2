"""Depthwise and pointwise (1×1) convolutions that train faster on a CPU than torch's.

They have the same parameters and results as `nn.Conv2d`, and on a GPU they simply call `F.conv2d`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.channels_last import to_channels_last

# oneDNN's fast path for a depthwise weight gradient needs an undilated kernel at most this wide.
MAX_KERNEL_COLUMNS = 3
# The implementation is chosen from the CPU's features, not by timing. Timings vary, so a resumed
# run could choose another implementation and round differently.
# With AVX2, a matrix product beats oneDNN's 1×1 convolution. With wider registers oneDNN wins,
# since MKL does not use them on every CPU.
_MATMUL_IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_eager_cpu_training(x: Tensor) -> bool:
    """Return whether `x` is a CPU tensor that needs a gradient, in plain eager mode.

    The result is False under autocast or torch.compile.
    """
    eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return x.is_cpu and x.requires_grad and torch.is_grad_enabled() and eager


def _torch_gradient(
    gradient: Tensor, x: Tensor, weight: Tensor, stride: int, pad: int, argument: int
) -> Tensor:
    """Return the input or weight gradient of an undilated depthwise convolution, using torch.

    `gradient` is the gradient of the output. `argument` selects the result: 0 for the gradient of
    `x`, and 1 for the gradient of `weight`.
    """
    geometry = ([stride] * 2, [pad] * 2, [1, 1], False, [0, 0], len(weight))
    output_mask = [argument == 0, argument == 1, False]
    backward = torch.ops.aten.convolution_backward
    return backward(gradient, x, weight, None, *geometry, output_mask)[argument]


def _pair_columns(x: Tensor) -> Tensor:
    """Return a feature map of half the width, with the odd columns moved into extra channels.

    Pixels that were two columns apart become neighbours. A convolution with a horizontal dilation
    of 2 can then be computed without that dilation.
    """
    x = F.pad(x, (0, 1)) if x.shape[3] % 2 else x
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).reshape(batch, height, width // 2, 2 * channels)
    return pixels.permute(0, 3, 1, 2)


def _weight_gradient(gradient: Tensor, x: Tensor, size: int, stride: int, dilation: int) -> Tensor:
    """Return a depthwise convolution's weight gradient, given its input `x` and output `gradient`.

    The size × size filter is processed in strips of at most three columns, because oneDNN (torch's
    CPU backend) is fast only for narrow filters. If `dilation` is 2, `stride` must be 1.
    """
    if dilation == 2:
        gradient, x = _pair_columns(gradient), _pair_columns(x)
    rows, strips = dilation * (size - 1) + 1, []
    padded = F.pad(x, (size // 2, size // 2, rows // 2, rows // 2))
    for first in range(0, size, MAX_KERNEL_COLUMNS):
        columns = min(MAX_KERNEL_COLUMNS, size - first)
        window = to_channels_last(padded.narrow(3, first, x.shape[3] + columns - 1))
        strip = x.new_empty(x.shape[1], 1, rows, columns)
        strips.append(_torch_gradient(gradient, window, strip, stride, 0, argument=1))
    return torch.cat(strips, dim=3)[:, :, ::dilation].unflatten(0, (dilation, -1)).sum(0)


class _DepthwiseFunction(torch.autograd.Function):
    """A depthwise convolution with a faster CPU backward pass for large or dilated kernels."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = stride, dilation
        pad = dilation * (weight.shape[2] // 2)
        return F.conv2d(x, weight, None, stride, pad, dilation, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (full_x, weight), (stride, dilation) = context.saved_tensors, context.geometry
        x, size, weight_gradient = full_x, weight.shape[2], None
        if stride == dilation == 2:  # This equals an undilated convolution of the even pixels.
            x, stride, dilation = full_x[:, :, ::2, ::2], 1, 1
        if context.needs_input_grad[1]:
            weight_gradient = _weight_gradient(gradient, x, size, stride, dilation)
        if stride == 1:
            pad = dilation * (size // 2)
            x_gradient = F.conv2d(gradient, weight.flip(2, 3), None, 1, pad, dilation, len(weight))
        else:
            x_gradient = _torch_gradient(gradient, x, weight, stride, size // 2, argument=0)
        if x is not full_x:
            x_gradient, even_gradient = torch.zeros_like(full_x), x_gradient
            x_gradient[:, :, ::2, ::2] = even_gradient
        return x_gradient, weight_gradient, None, None


def depthwise(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Apply a depthwise convolution with a square kernel and "same" padding.

    The stride and the dilation must each be 1 or 2.
    """
    size = weight.shape[2]
    if (size > MAX_KERNEL_COLUMNS or dilation > 1) and _is_eager_cpu_training(x):
        return _DepthwiseFunction.apply(x, weight, stride, dilation)
    return F.conv2d(x, weight, None, stride, dilation * (size // 2), dilation, len(weight))


def _pixels(x: Tensor) -> Tensor:
    """Reshape an NCHW feature map to (pixels, channels), without a copy if it is channels_last."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _matmul_pixels(pixels: Tensor, matrix: Tensor, like: Tensor) -> Tensor:
    """Return `pixels @ matrix`, reshaped to a channels_last feature map.

    `pixels` has one row per pixel. The tensor `like` supplies the batch size, height and width.
    """
    shape = (len(like), matrix.shape[1], *like.shape[2:])
    result = torch.empty(shape, dtype=like.dtype, memory_format=torch.channels_last)
    torch.mm(pixels, matrix, out=_pixels(result))
    return result


class _PointwiseFunction(torch.autograd.Function):
    """A 1×1 convolution on the CPU whose forward and backward passes are matrix products."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _matmul_pixels(_pixels(x), weight.flatten(1).T, like=x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), rows, weight_gradient = context.saved_tensors, _pixels(gradient), None
        if context.needs_input_grad[1]:
            # One long sum with a small result would keep only one thread busy.
            parts = (math.gcd(len(rows), torch.get_num_threads()), -1)
            sums = torch.bmm(rows.unflatten(0, parts).mT, _pixels(x).unflatten(0, parts))
            weight_gradient = sums.sum(0).view_as(weight)
        return _matmul_pixels(rows, weight.flatten(1), like=x), weight_gradient


def pointwise(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a 1×1 convolution without bias to `x`.

    When training on an AVX2 CPU, this uses a matrix product, which is faster there than `F.conv2d`.
    """
    if _MATMUL_IS_FASTER and _is_eager_cpu_training(x):
        return _PointwiseFunction.apply(x, weight)
    return F.conv2d(x, weight)


class Depthwise(nn.Conv2d):
    """A depthwise `nn.Conv2d` with "same" padding and no bias, which trains faster on a CPU."""

    def __init__(self, channels: int, size: int, stride: int, dilation: int) -> None:
        pad = dilation * (size // 2)
        super().__init__(channels, channels, size, stride, pad, dilation, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return depthwise(x, self.weight, self.stride[0], self.dilation[0])


class Pointwise(nn.Conv2d):
    """A 1×1 `nn.Conv2d` without bias, which trains faster on some CPUs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # The layer has a bias only after a BatchNorm has been folded into it.
        return pointwise(x, self.weight) if self.bias is None else super().forward(x)
