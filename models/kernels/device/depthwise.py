"""Triton code for a depthwise K×K convolution, fused with the ReLU that comes before it.

The argument IN_NORM is an optional BatchNorm to apply before the ReLU. DW holds the weights, as a
matrix of K·K kernel positions × channels. S is the stride, and DIL is the dilation.
"""

import triton
import triton.language as tl

from hvdarts.models.kernels.device.feature_maps import (
    Block,
    Coords,
    MapPtr,
    add_to_row,
    as_float32,
    kernel,
    load_neighbour,
    load_row,
    pixel_coords,
    relu,
    store_neighbour,
    window_centres,
)
from hvdarts.models.kernels.device.norms import NormPtrs, add_norm_gradients, load_affine, load_mean


@triton.jit
def depthwise_tile(
    X: MapPtr, IN_NORM: NormPtrs, DW: Block, centre: Coords, c: Block, H: tl.constexpr,
    W: tl.constexpr, PITCH: tl.constexpr, C: tl.constexpr, K: tl.constexpr, DIL: tl.constexpr,
) -> Block:  # fmt: skip
    """Return the depthwise convolution of ReLU(X) at the pixels `centre` and channels `c`.

    DW holds the K×K weights. If IN_NORM is given, that BatchNorm is applied before the ReLU.
    """
    # Padding must be 0 after the BatchNorm. NaN stays NaN there, and the ReLU below makes it 0.
    PADDING: tl.constexpr = 0.0 if IN_NORM is None else float("nan")
    if IN_NORM is not None:
        scale, shift = load_affine(IN_NORM, c, C)
    total = tl.zeros([centre[0].shape[0], c.shape[0]], tl.float32)
    for i in tl.static_range(K):
        for j in tl.static_range(K):
            x = load_neighbour(
                X, centre, c, (i - K // 2) * DIL, (j - K // 2) * DIL, PADDING, H, W, PITCH, C
            )
            x = as_float32(x) if IN_NORM is None else as_float32(x) * scale + shift
            total += tl.where(x > 0, x, 0.0) * load_row(DW + (i * K + j) * C, c, C)[None, :]
    return total


@triton.jit
def _tap_backward(
    DD: MapPtr, output: Coords, c: Block, x: Block, dx: Block, weight: Block, total: Block,
    DY: tl.constexpr, DX: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr,
) -> Block:  # fmt: skip
    """Backpropagate through one of the K×K weights of a depthwise filter.

    Add that weight's contribution to `dx` (the input gradient) and to `total` (the weight
    gradient), and return both. DD holds the gradient of the convolution's output.
    """
    # The window that reads `x` at this position is centred DY and DX input pixels away from the
    # centre of `output`. With a stride, there may be no such window.
    if DY % S == 0 and DX % S == 0:
        dd = as_float32(load_neighbour(DD, output, c, DY // S, DX // S, 0.0, HEIGHT, WIDTH, C, C))
        dx, total = dx + dd * weight, total + dd * x
    return dx, total


@kernel
def depthwise_backward(
    DD: MapPtr, X: MapPtr, IN_NORM: NormPtrs, DW: Block, DX: MapPtr, DDW: Block, H: tl.constexpr,
    W: tl.constexpr, PITCH: tl.constexpr, M: Block, T: Block, C: tl.constexpr, K: tl.constexpr,
    S: tl.constexpr, DIL: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Backpropagate through a depthwise convolution and the ReLU before it.

    DD is the gradient of the convolution's output. The input's gradient is written to DX, and the
    weights' gradient is added to DDW. If a BatchNorm (IN_NORM) came before the ReLU, its weight and
    bias gradients are accumulated too.
    """
    HEIGHT: tl.constexpr = (H + S - 1) // S
    WIDTH: tl.constexpr = (W + S - 1) // S
    c = tl.program_id(1) * BC + tl.arange(0, BC)
    if IN_NORM is not None:
        scale, shift = load_affine(IN_NORM, c, C)
        mean = load_mean(IN_NORM, c, C)
    g_sum, g_centred_sum = tl.zeros([BM, BC], tl.float32), tl.zeros([BM, BC], tl.float32)
    weights, sums = (), ()  # Each thread keeps partial sums, which are reduced once at the end.
    for tap in tl.static_range(K * K):
        weights = weights + (load_row(DW + tap * C, c, C)[None, :],)
        sums = sums + (tl.zeros([BM, BC], tl.float32),)
    for t in range(T):
        m = (tl.program_id(0) * T + t) * BM + tl.arange(0, BM)
        output, centre = pixel_coords(m, M, HEIGHT, WIDTH), window_centres(m, M, H, W, S)
        # For each output pixel, handle the S × S input pixels that start at its window's centre.
        for pixel in tl.static_range(S * S):
            x = load_neighbour(X, centre, c, pixel // S, pixel % S, 0.0, H, W, PITCH, C)
            x = as_float32(x)
            rectified = relu(x * scale + shift if IN_NORM is not None else x)
            dx, updated = tl.zeros([BM, BC], tl.float32), ()
            for tap in tl.static_range(K * K):
                dx, total = _tap_backward(
                    DD, output, c, rectified, dx, weights[tap], sums[tap],
                    pixel // S + (K // 2 - tap // K) * DIL, pixel % S + (K // 2 - tap % K) * DIL,
                    HEIGHT, WIDTH, C, S,
                )  # fmt: skip
                updated = updated + (total,)
            sums = updated
            dx = tl.where(rectified > 0, dx, 0.0)
            store_neighbour(DX, centre, c, pixel // S, pixel % S, dx, H, W, C)
            if IN_NORM is not None:
                g_sum += dx
                g_centred_sum += dx * (x - mean)
    for tap in tl.static_range(K * K):
        add_to_row(DDW + tap * C, c, tl.sum(sums[tap], 0), C)
    if IN_NORM is not None:
        add_norm_gradients(IN_NORM, c, g_sum, g_centred_sum, C)
