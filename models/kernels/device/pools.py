"""Pools over 3×3 pixels. WHICH keeps the place of each maximum; without it, they average."""

import triton
import triton.language as tl

from hvdarts.models.kernels.device.maps import (
    Block,
    Map,
    as_float32,
    centres,
    kept,
    kernel,
    load_neighbour,
    pixels_of,
    store_neighbour,
    write,
)


@triton.jit
def share(y: Block, x: Block, H: tl.constexpr, W: tl.constexpr) -> Block:
    """Return one over the number of pixels, in the window around (y, x), that are in the image."""
    rows = 1 + (y > 0).to(tl.int32) + (y < H - 1).to(tl.int32)
    columns = 1 + (x > 0).to(tl.int32) + (x < W - 1).to(tl.int32)
    return (1.0 / (rows * columns))[:, None]


@kernel
def pool_forward(
    X: Map, Y: Map, WHICH: Map, H: tl.constexpr, W: tl.constexpr, PITCH: tl.constexpr, M: Block,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    PADDING: tl.constexpr = 0.0 if WHICH is None else -float("inf")
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    centre, which = centres(m, M, H, W, S), tl.full([BM, BC], 4, tl.int32)
    y = tl.full([BM, BC], PADDING, tl.float32)
    for tap in tl.static_range(9):
        x = load_neighbour(X, centre, c, tap // 3 - 1, tap % 3 - 1, PADDING, H, W, PITCH, C)
        x = as_float32(x)
        if WHICH is None:
            y += x
        else:  # Of equal values the first wins, as in torch.
            y, which = tl.where(x > y, x, y), tl.where(x > y, tap, which)
    if WHICH is None:
        y *= share(centre[1], centre[2], H, W)
    else:
        write(WHICH, m, c, m < M, which, C)
    write(Y, m, c, m < M, y, C)


@kernel
def pool_backward(
    G: Map, KEEP: Block, WHICH: Map, DX: Map, H: tl.constexpr, W: tl.constexpr,
    PITCH: tl.constexpr, M: Block,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """For each output pixel, write the gradient of the S × S input pixels from its centre on.

    Those pixels are in the windows of 3 × 3 outputs at stride 1, and of 2 × 2 at stride 2.
    """
    HEIGHT: tl.constexpr = (H + S - 1) // S
    WIDTH: tl.constexpr = (W + S - 1) // S
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    output, centre = pixels_of(m, M, HEIGHT, WIDTH), centres(m, M, H, W, S)
    gradients = ()
    for _ in tl.static_range(S * S):
        gradients = gradients + (tl.zeros([BM, BC], tl.float32),)
    for i in tl.static_range(S - 2, 2):
        for j in tl.static_range(S - 2, 2):
            g = as_float32(load_neighbour(G, output, c, i, j, 0.0, HEIGHT, WIDTH, PITCH, C))
            if WHICH is None:
                g *= share(centre[1] + i * S, centre[2] + j * S, H, W)
            else:
                which = load_neighbour(WHICH, output, c, i, j, 0, HEIGHT, WIDTH, C, C)
            updated = ()
            for pixel in tl.static_range(S * S):
                dx = gradients[pixel]
                if pixel // S - i * S >= -1 and pixel % S - j * S >= -1:
                    tap = (pixel // S - i * S + 1) * 3 + pixel % S - j * S + 1
                    dx = dx + g if WHICH is None else tl.where(which == tap, dx + g, dx)
                updated = updated + (dx,)
            gradients = updated
    for pixel in tl.static_range(S * S):
        dx = kept(gradients[pixel], KEEP, m, m < M, HEIGHT * WIDTH)
        store_neighbour(DX, centre, c, pixel // S, pixel % S, dx, H, W, C)
