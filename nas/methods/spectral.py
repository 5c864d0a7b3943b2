"""MSR-DARTS's spectral normalisation, of joined convolutions: each edge has its own σ.

σ is a convolution's largest singular value as a map on a whole feature map. Power iteration finds
that value's vectors u and v, between passes. A pass only takes σ = u·conv(v), so it draws nothing
and fits in a CUDA graph.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from hvdarts.models.kernels.dense_maps import dense

ITERATIONS, EPSILON = 5, 1e-5


class SpectralNorm(nn.Module):
    def sigma(self, weight: Tensor) -> Tensor:
        """One value for each edge."""
        raise NotImplementedError

    def forward(self, weight: Tensor) -> Tensor:
        divisor = self.sigma(weight).view(-1, 1, 1, 1, 1) + EPSILON
        return (weight.unflatten(0, (len(divisor), -1)) / divisor).flatten(0, 1)


class PointwiseNorm(SpectralNorm):
    """Every pixel meets the same matrix, so u and v need only one pixel."""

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


class Geometry(NamedTuple):
    channels: int  # Of one edge.
    side: int  # Of the map that it reads.
    size: int
    stride: int
    dilation: int


class DepthwiseNorm(SpectralNorm):
    """u·conv(v) is linear in the weight, so its slope stands in for the two whole maps."""

    slope: Tensor

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        # Until the first power iteration, σ is the kernels' Frobenius norm.
        kernels = weight.detach().reshape(len(weight) // geometry.channels, -1)
        self.register_buffer("slope", F.normalize(kernels))

    def sigma(self, weight: Tensor) -> Tensor:
        return (weight.reshape_as(self.slope) * self.slope).sum(1)


def _iterate_matrices(matrices: Tensor, u: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    for _ in range(iterations):
        v = F.normalize(matrices.mT @ u)
        u = F.normalize(matrices @ v)
    return u, v


def _iterate_kernels(
    weight: Tensor, geometry: Geometry, draws: torch.Generator, iterations: int
) -> Tensor:
    """The slope of u·conv(v), after iterating from a random u."""
    channels, side, size, stride, dilation = geometry
    settings = (stride, dilation * (size // 2), dilation, len(weight))

    def unit(x: Tensor) -> Tensor:
        norms = x.square().sum((0, 2, 3)).view(-1, channels).sum(1).sqrt().clamp(min=1e-12)
        return x / norms.repeat_interleave(channels).view(-1, 1, 1)

    result_side = -(-side // stride)
    u = weight.new_empty(1, result_side, result_side, len(weight)).normal_(generator=draws)
    u = u.permute(0, 3, 1, 2)
    for _ in range(iterations):
        v = unit(dense(conv2d_input((1, len(weight), side, side), weight, u, *settings)))
        u = unit(F.conv2d(v, weight, None, *settings))
    return conv2d_weight(v, weight.shape, u, *settings).reshape(-1, channels * size * size)


@torch.no_grad()
def power_iteration(supernet: nn.Module, seed: int, iterations: int = ITERATIONS) -> None:
    """Bring each σ up to date with its weight. Call it before a pass, outside autocast.

    Pointwise convolutions go on from their last u. Depthwise ones start from one that `seed` draws.
    """
    matrices: dict[int, list[tuple[Tensor, PointwiseNorm]]] = defaultdict(list)
    kernels: dict[Geometry, list[tuple[Tensor, DepthwiseNorm]]] = defaultdict(list)
    for conv in (module for module in supernet.modules() if isinstance(module, nn.Conv2d)):
        norm = getattr(conv, "norm", None)
        if isinstance(norm, PointwiseNorm):
            matrices[conv.weight.shape[1]].append((conv.weight, norm))
        elif isinstance(norm, DepthwiseNorm):
            kernels[norm.geometry].append((conv.weight, norm))

    # Convolutions of one shape are iterated together, in a few large calls.
    for width, alike in matrices.items():
        joined = torch.cat([weight.view(-1, width, width) for weight, _ in alike])
        left, right = [norm.u for _, norm in alike], [norm.v for _, norm in alike]
        u, v = _iterate_matrices(joined, torch.cat(left), iterations)
        _share_out(u, left)
        _share_out(v, right)
    draws = torch.Generator(next(supernet.parameters()).device).manual_seed(seed)
    for geometry, same in kernels.items():
        joined = torch.cat([weight for weight, _ in same])
        slopes = _iterate_kernels(joined, geometry, draws, iterations)
        _share_out(slopes, [norm.slope for _, norm in same])


def _share_out(joined: Tensor, buffers: list[Tensor]) -> None:
    torch._foreach_copy_(buffers, joined.split([len(buffer) for buffer in buffers]))
