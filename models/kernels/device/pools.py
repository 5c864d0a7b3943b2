"""Triton kernels for 3×3 max and average pooling, forward and backward.

For max pooling, the argument ARGMAX stores each maximum's position in its window. Passing None for
ARGMAX selects average pooling.
"""

import triton
import triton.language as tl

from hvdarts.models.kernels.device.feature_maps import (
    Block,
    MapPtr,
    apply_drop_path,
    as_float32,
    kernel,
    load_neighbour,
    pixel_coords,
    store_neighbour,
    store_tile,
    window_centres,
)


@triton.jit
def inverse_window_size(y: Block, x: Block, H: tl.constexpr, W: tl.constexpr) -> Block:
    """Return the factor 1/n for a 3×3 average pool centred on pixel (y, x) of an H × W image.

    n counts the window's pixels that lie inside the image.
    """
    rows = 1 + (y > 0).to(tl.int32) + (y < H - 1).to(tl.int32)
    columns = 1 + (x > 0).to(tl.int32) + (x < W - 1).to(tl.int32)
    return (1.0 / (rows * columns))[:, None]


@kernel
def pool_forward(
    X: MapPtr, Y: MapPtr, ARGMAX: MapPtr, H: tl.constexpr, W: tl.constexpr, PITCH: tl.constexpr,
    M: Block, C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a 3×3 pool with stride S to the feature map X, and write the result to Y.

    If ARGMAX is None, this is an average pool. Otherwise it is a max pool, and ARGMAX receives each
    maximum's position in its window.
    """
    PADDING: tl.constexpr = 0.0 if ARGMAX is None else -float("inf")
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    centre, argmax = window_centres(m, M, H, W, S), tl.full([BM, BC], 4, tl.int32)
    y = tl.full([BM, BC], PADDING, tl.float32)
    for tap in tl.static_range(9):
        x = load_neighbour(X, centre, c, tap // 3 - 1, tap % 3 - 1, PADDING, H, W, PITCH, C)
        x = as_float32(x)
        if ARGMAX is None:
            y += x
        else:  # Of equal values the first wins, as in torch.
            y, argmax = tl.where(x > y, x, y), tl.where(x > y, tap, argmax)
    if ARGMAX is None:
        y *= inverse_window_size(centre[1], centre[2], H, W)
    else:
        store_tile(ARGMAX, m, c, m < M, argmax, C)
    store_tile(Y, m, c, m < M, y, C)


@kernel
def pool_backward(
    G: MapPtr, KEEP: Block, ARGMAX: MapPtr, DX: MapPtr, H: tl.constexpr, W: tl.constexpr,
    PITCH: tl.constexpr, M: Block,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of a 3×3 pool's input to DX, given the gradient G of its output.

    ARGMAX holds the positions of a max pool's maxima, or is None for an average pool. KEEP holds
    optional drop-path factors, and S is the stride.
    """
    HEIGHT: tl.constexpr = (H + S - 1) // S
    WIDTH: tl.constexpr = (W + S - 1) // S
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    output, centre = pixel_coords(m, M, HEIGHT, WIDTH), window_centres(m, M, H, W, S)
    # For each output pixel, a program handles the S × S input pixels that start at its window's
    # centre. Those lie in the windows of 3 × 3 outputs at stride 1, and 2 × 2 outputs at stride 2.
    gradients = ()
    for _ in tl.static_range(S * S):
        gradients = gradients + (tl.zeros([BM, BC], tl.float32),)
    for i in tl.static_range(S - 2, 2):
        for j in tl.static_range(S - 2, 2):
            g = as_float32(load_neighbour(G, output, c, i, j, 0.0, HEIGHT, WIDTH, PITCH, C))
            if ARGMAX is None:
                g *= inverse_window_size(centre[1] + i * S, centre[2] + j * S, H, W)
            else:
                argmax = load_neighbour(ARGMAX, output, c, i, j, 0, HEIGHT, WIDTH, C, C)
            updated = ()
            for pixel in tl.static_range(S * S):
                dx = gradients[pixel]
                if pixel // S - i * S >= -1 and pixel % S - j * S >= -1:
                    tap = (pixel // S - i * S + 1) * 3 + pixel % S - j * S + 1
                    dx = dx + g if ARGMAX is None else tl.where(argmax == tap, dx + g, dx)
                updated = updated + (dx,)
            gradients = updated
    for pixel in tl.static_range(S * S):
        dx = apply_drop_path(gradients[pixel], KEEP, m, m < M, HEIGHT * WIDTH)
        store_neighbour(DX, centre, c, pixel // S, pixel % S, dx, H, W, C)
