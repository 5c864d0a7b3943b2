"""Concatenation, slicing and pooling of feature maps, with contiguous channels_last gradients.

torch's own versions of these operations produce strided or NCHW gradients. Such gradients make the
backward passes of BatchNorm and ReLU many times slower.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def to_channels_last(x: Tensor) -> Tensor:
    """Return a feature map in contiguous channels_last memory, copying it only if necessary."""
    return x.contiguous(memory_format=torch.channels_last)


def _needs_custom_backward(x: Tensor) -> bool:
    # torch.compile chooses the gradients' memory layout itself.
    return x.requires_grad and not torch.compiler.is_compiling()


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        context.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(to_channels_last, gradient.split(context.widths, dim=1)))


def concatenate(parts: list[Tensor]) -> Tensor:
    """Return `torch.cat(parts, dim=1)`, but give each part a contiguous channels_last gradient."""
    return (
        _Concatenate.apply(*parts) if _needs_custom_backward(parts[0]) else torch.cat(parts, dim=1)
    )


def _even_and_odd(x: Tensor) -> tuple[Tensor, Tensor]:
    return to_channels_last(x[:, :, ::2, ::2]), to_channels_last(x[:, :, 1::2, 1::2])


class _Interleaved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        context.shape = x.shape
        return _even_and_odd(x)

    @staticmethod
    def backward(context: Any, even: Tensor, odd: Tensor) -> Tensor:
        batch, channels, height, width = context.shape
        gradient = even.new_zeros(batch, height, width, channels).permute(0, 3, 1, 2)
        gradient[:, :, ::2, ::2], gradient[:, :, 1::2, 1::2] = even, odd
        return gradient


def even_and_odd_pixels(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return two subsampled feature maps: `x[:, :, ::2, ::2]` and `x[:, :, 1::2, 1::2]`."""
    return _Interleaved.apply(x) if _needs_custom_backward(x) else _even_and_odd(x)


def _torch_average_pool(x: Tensor, stride: int) -> Tensor:
    return F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)


class _AveragePool(torch.autograd.Function):
    """A 3×3 average pool whose backward pass runs in NCHW, to avoid a bug in torch.

    In torch 2.11, the CUDA backward pass for channels_last ignores the padding.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, stride: int) -> Tensor:
        context.shape, context.stride = x.shape, stride
        return _torch_average_pool(x, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        like, window = gradient.new_empty(context.shape), ([3, 3], [context.stride] * 2, [1, 1])
        backward = torch.ops.aten.avg_pool2d_backward
        return to_channels_last(
            backward(gradient.contiguous(), like, *window, False, False, None)
        ), None


def average_pool(x: Tensor, stride: int) -> Tensor:
    """Apply a 3×3 average pool with a padding of 1. The averages do not count the padding."""
    custom = x.is_cuda and _needs_custom_backward(x)
    return _AveragePool.apply(x, stride) if custom else _torch_average_pool(x, stride)
