"""Spectral normalisation for MSR-DARTS: divides a convolution by its largest singular value, σ.

Power iteration runs before each training step, so the forward pass can be captured in a CUDA graph.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from hvdarts.models.kernels.channels_last import to_channels_last

# A convolution is viewed as a linear map on a whole feature map. Power iteration estimates its
# singular vectors u and v, and the forward pass only computes σ = u·conv(v).
ITERATIONS, EPSILON = 5, 1e-5


class SpectralNorm(nn.Module):
    """Spectral normalisation of a weight that stacks the convolutions of several supernet edges.

    Each edge's slice of the weight is divided by its own largest singular value.
    """

    def sigma(self, weight: Tensor) -> Tensor:
        """Return the estimated largest singular value of each edge's convolution."""
        raise NotImplementedError

    def forward(self, weight: Tensor) -> Tensor:
        divisor = self.sigma(weight).view(-1, 1, 1, 1, 1) + EPSILON
        return (weight.unflatten(0, (len(divisor), -1)) / divisor).flatten(0, 1)


class PointwiseNorm(SpectralNorm):
    """Spectral normalisation of a 1×1 convolution.

    Such a convolution applies one matrix to every pixel, so power iteration runs on that matrix.
    """

    u: Tensor
    v: Tensor

    def __init__(self, weight: Tensor, edges: int) -> None:
        super().__init__()
        matrices = weight.detach().reshape(edges, weight.shape[1], -1)
        u, v = _iterate_matrices(matrices, torch.randn_like(matrices[:, :, :1]), 1)
        self.register_buffer("u", u)
        self.register_buffer("v", v)

    def sigma(self, weight: Tensor) -> Tensor:
        # Not a matrix product, which autocast would round.
        return (self.u * weight.view(*self.u.shape[:2], -1) * self.v.mT).sum((1, 2))


class DepthwiseGeometry(NamedTuple):
    """The sizes of a depthwise convolution and its input, which affect its singular values."""

    channels: int  # Per edge.
    side: int  # The height and width of the input feature map.
    size: int  # The height and width of the kernel.
    stride: int
    dilation: int


class DepthwiseNorm(SpectralNorm):
    """Divides a depthwise convolution's weight by the convolution's largest singular value, σ."""

    # σ = u·conv(v), where the singular vectors u and v are whole feature maps. σ is linear in the
    # weight, so only ∂σ/∂weight is stored, not u and v.
    slope: Tensor

    def __init__(self, weight: Tensor, geometry: DepthwiseGeometry) -> None:
        super().__init__()
        self.geometry = geometry
        # Until the first power iteration, σ is the kernels' Frobenius norm.
        kernels = weight.detach().reshape(len(weight) // geometry.channels, -1)
        self.register_buffer("slope", F.normalize(kernels))

    def sigma(self, weight: Tensor) -> Tensor:
        return (weight.reshape_as(self.slope) * self.slope).sum(1)


def _iterate_matrices(matrices: Tensor, u: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Return each matrix's top left and right singular vectors, by power iteration from `u`."""
    for _ in range(iterations):
        v = F.normalize(matrices.mT @ u)
        u = F.normalize(matrices @ v)
    return u, v


def _iterate_kernels(
    weight: Tensor, geometry: DepthwiseGeometry, generator: torch.Generator, iterations: int
) -> Tensor:
    """Return ∂σ/∂weight, where σ is a depthwise convolution's largest singular value.

    The singular vectors are estimated by power iteration from a random start.
    """
    channels, side, size, stride, dilation = geometry
    settings = (stride, dilation * (size // 2), dilation, len(weight))

    def normalise(x: Tensor) -> Tensor:
        norms = x.square().sum((0, 2, 3)).view(-1, channels).sum(1).sqrt().clamp(min=1e-12)
        return x / norms.repeat_interleave(channels).view(-1, 1, 1)

    result_side = -(-side // stride)
    u = weight.new_empty(1, result_side, result_side, len(weight)).normal_(generator=generator)
    u = u.permute(0, 3, 1, 2)
    for _ in range(iterations):
        v = normalise(
            to_channels_last(conv2d_input((1, len(weight), side, side), weight, u, *settings))
        )
        u = normalise(F.conv2d(v, weight, None, *settings))
    return conv2d_weight(v, weight.shape, u, *settings).reshape(-1, channels * size * size)


@torch.no_grad()
def power_iteration(supernet: nn.Module, seed: int, iterations: int = ITERATIONS) -> None:
    """Re-estimate the largest singular value of each spectrally normalised supernet convolution.

    Call this before a forward pass, outside autocast. 1×1 convolutions continue from their previous
    estimate. Depthwise ones restart from a random vector, sampled from `seed`.
    """
    matrices: dict[int, list[tuple[Tensor, PointwiseNorm]]] = defaultdict(list)
    kernels: dict[DepthwiseGeometry, list[tuple[Tensor, DepthwiseNorm]]] = defaultdict(list)
    for conv in (module for module in supernet.modules() if isinstance(module, nn.Conv2d)):
        norm = getattr(conv, "norm", None)
        if isinstance(norm, PointwiseNorm):
            matrices[conv.weight.shape[1]].append((conv.weight, norm))
        elif isinstance(norm, DepthwiseNorm):
            kernels[norm.geometry].append((conv.weight, norm))

    # Convolutions of one shape are iterated together, in a few large calls.
    for width, same_width in matrices.items():
        joined = torch.cat([weight.view(-1, width, width) for weight, _ in same_width])
        left, right = [norm.u for _, norm in same_width], [norm.v for _, norm in same_width]
        u, v = _iterate_matrices(joined, torch.cat(left), iterations)
        _copy_to_buffers(u, left)
        _copy_to_buffers(v, right)
    generator = torch.Generator(next(supernet.parameters()).device).manual_seed(seed)
    for geometry, same_geometry in kernels.items():
        joined = torch.cat([weight for weight, _ in same_geometry])
        slopes = _iterate_kernels(joined, geometry, generator, iterations)
        _copy_to_buffers(slopes, [norm.slope for _, norm in same_geometry])


def _copy_to_buffers(joined: Tensor, buffers: list[Tensor]) -> None:
    """Split `joined` along its first dimension, and copy the pieces into `buffers`."""
    torch._foreach_copy_(buffers, joined.split([len(buffer) for buffer in buffers]))
