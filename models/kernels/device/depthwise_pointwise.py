"""Triton kernels that fuse a ReLU, a depthwise K×K convolution and a 1×1 convolution.

The forward kernel can also apply a BatchNorm to its input, and it stores the batch statistics of
its output. K = 0 leaves out the depthwise convolution. K = 0 with a stride S of 2 computes DARTS's
FactorizedReduce. The 1×1 convolution has CI input and CO output channels, and each Triton program
computes BO of the output channels.
"""

import triton
import triton.language as tl

from hvdarts.models.kernels.device.depthwise import depthwise_tile
from hvdarts.models.kernels.device.feature_maps import (
    Block,
    MapPtr,
    apply_drop_path,
    channel_mask,
    kernel,
    load_float32,
    load_neighbour,
    load_tile,
    relu,
    store_neighbour,
    store_tile,
    window_centres,
)
from hvdarts.models.kernels.device.norms import (
    MomentPtrs,
    NormPtrs,
    backward_coefficients,
    store_moments,
)


@triton.jit
def load_weights(PW: Block, o: Block, c: Block, CI: tl.constexpr, CO: tl.constexpr) -> Block:
    """Load a 1×1 convolution's weights for output channels `o` and input channels `c`."""
    mask = channel_mask(o, CO)[:, None] & channel_mask(c, CI)[None, :]
    return tl.load(PW + o[:, None] * CI + c[None, :], mask, 0.0)


@triton.jit
def mask_other_corner(values: Block, o: Block, CORNER: tl.constexpr, CO: tl.constexpr) -> Block:
    """Keep one half of the CO output channels in `values`, and set the other half to zero.

    CORNER 0 keeps the first half, and CORNER 1 the second. `o` holds each value's channel index.
    """
    # In FactorizedReduce, the first half of the channels reads the top left pixel of each 2×2 block
    # (CORNER 0). The second half reads the bottom right pixel (CORNER 1).
    reads_corner = o < CO // 2 if CORNER == 0 else o >= CO // 2
    return tl.where(reads_corner, values, 0.0).to(values.dtype)


@kernel
def unit_forward(
    X: MapPtr, IN_NORM: NormPtrs, DW: Block, PW: Block, D: MapPtr, Y: MapPtr, MOMENTS: MomentPtrs,
    H: tl.constexpr, W: tl.constexpr, PITCH: tl.constexpr, M: Block, CI: tl.constexpr,
    CO: tl.constexpr, K: tl.constexpr, S: tl.constexpr, DIL: tl.constexpr, BM: tl.constexpr,
    BC: tl.constexpr, BO: tl.constexpr,
) -> None:  # fmt: skip
    """Apply ReLU, a depthwise convolution and a 1×1 convolution to X, and write the result to Y.

    DW and PW are the depthwise and 1×1 weights. D receives the depthwise result, for the backward
    pass. MOMENTS receives partial batch statistics of Y, for the BatchNorm that follows.
    """
    m, o = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BO)
    if CO > BO:
        o += tl.program_id(2) * BO
    # The matrix product is transposed, outputs × pixels. With pixels first, Triton sends every tap
    # through shared memory and computes the depthwise convolution several times.
    centre, y = window_centres(m, M, H, W, S), tl.zeros([BO, BM], tl.float32)
    for start in range(0, CI, BC):
        c = start + tl.arange(0, BC)
        weights = load_weights(PW, o, c, CI, CO)
        if K > 0:
            d = depthwise_tile(X, IN_NORM, DW, centre, c, H, W, PITCH, CI, K, DIL).to(weights.dtype)
            store_tile(D, m, c, (m < M) & (CO <= BO or tl.program_id(2) == 0), d, CI)
            y = tl.dot(weights, tl.trans(d), y, input_precision="ieee")
        else:
            for corner in tl.static_range(S):
                d = relu(load_neighbour(X, centre, c, corner, corner, 0.0, H, W, PITCH, CI))
                corner_weights = (
                    weights if S == 1 else mask_other_corner(weights, o[:, None], corner, CO)
                )
                y = tl.dot(corner_weights, tl.trans(d), y, input_precision="ieee")
    y = y.to(Y[0].dtype.element_ty)
    store_tile(Y, m, o, m < M, tl.trans(y), CO)
    y = y.to(tl.float32)
    mean = tl.sum(y, 1) / tl.minimum(M - tl.program_id(0) * BM, BM)
    y = tl.where((m < M)[None, :], y - mean[:, None], 0.0)
    store_moments(MOMENTS, o, mean, tl.sum(y * y, 1), CO)


@triton.jit
def _output_gradient(
    G: MapPtr, Y: MapPtr, KEEP: Block, coefficients: Block, m: Block, o: Block, valid: Block,
    PIXELS: Block, CO: tl.constexpr,
) -> Block:  # fmt: skip
    """Return the gradient of Y at pixels `m` and channels `o`, through drop-path and BatchNorm.

    G is the gradient of drop_path(BatchNorm(Y)), and KEEP holds the drop-path factors.
    `coefficients` holds the per-channel constants of the BatchNorm's backward formula.
    """
    g = apply_drop_path(load_float32(G, m, o, valid, CO), KEEP, m, valid, PIXELS)
    y = load_float32(Y, m, o, valid, CO)
    dy = tl.where(
        valid[:, None],
        coefficients[0] * g + coefficients[1] * (y - coefficients[2]) + coefficients[3],
        0.0,
    )
    return dy.to(G[0].dtype.element_ty)


@kernel
def pointwise_backward(
    G: MapPtr, Y: MapPtr, NORM: NormPtrs, KEEP: Block, D: MapPtr, PW: Block, DD: MapPtr, DPW: Block,
    H: tl.constexpr, W: tl.constexpr, PITCH: tl.constexpr, PIXELS: Block, M: Block, T: Block,
    CI: tl.constexpr, CO: tl.constexpr, S: tl.constexpr, RELU: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr, BO: tl.constexpr,
) -> None:  # fmt: skip
    """Backpropagate through a 1×1 convolution with input D, weights PW and output Y.

    The input's gradient is written to DD, and the weights' gradient is added to DPW. G is the
    gradient of Y, or of drop_path(BatchNorm(Y)) if NORM is given. RELU says that the forward pass
    applied a ReLU to D first.
    """
    c, o = tl.program_id(1) * BC + tl.arange(0, BC), tl.program_id(2) * BO + tl.arange(0, BO)
    coefficients = 0 if NORM is None else backward_coefficients(NORM, o, M, CO)
    weights, total = load_weights(PW, o, c, CI, CO), tl.zeros([BO, BC], tl.float32)
    for t in range(T):
        m = (tl.program_id(0) * T + t) * BM + tl.arange(0, BM)
        if NORM is None:
            dy_all = load_tile(G, m, o, m < M, CO)
        else:
            dy_all = _output_gradient(G, Y, KEEP, coefficients, m, o, m < M, PIXELS, CO)
        centre = window_centres(m, M, H, W, S)
        for corner in tl.static_range(S):
            dy = dy_all if S == 1 else mask_other_corner(dy_all, o[None, :], corner, CO)
            d = load_neighbour(D, centre, c, corner, corner, 0.0, H, W, PITCH, CI)
            if RELU:
                d = relu(d)
            total = tl.dot(tl.trans(dy), d, total, input_precision="ieee")
            # Only the programs with the first block of outputs write the input's gradient.
            if CO <= BO or tl.program_id(2) == 0:
                dd = tl.dot(dy, weights, input_precision="ieee")
                if CO > BO:
                    for start in range(BO, CO, BO):
                        p = start + tl.arange(0, BO)
                        tl.static_assert(NORM is None, "a wide BatchNorm has its own launch")
                        dy_more = load_tile(G, m, p, m < M, CO)
                        if S == 2:
                            dy_more = mask_other_corner(dy_more, p[None, :], corner, CO)
                        dd = tl.dot(
                            dy_more, load_weights(PW, p, c, CI, CO), dd, input_precision="ieee"
                        )
                dd = dd.to(d.dtype)
                if RELU:
                    dd = tl.where(d > 0, dd, 0.0)
                store_neighbour(DD, centre, c, corner, corner, dd, H, W, CI)
                if S == 2:  # Nothing reads the other two corners.
                    zeros = tl.zeros([BM, BC], tl.float32)
                    store_neighbour(DD, centre, c, corner, 1 - corner, zeros, H, W, CI)
    weight_mask = channel_mask(o, CO)[:, None] & channel_mask(c, CI)[None, :]
    tl.atomic_add(DPW + o[:, None] * CI + c[None, :], total, weight_mask, sem="relaxed")
