"""Pools over 3×3 pixels. WHICH keeps the place of each maximum; without it, they average."""

import triton
import triton.language as tl

from .maps import Block, Map, beside, centres, kept, kernel, places, read, reader, write


@triton.jit
def share(h: Block, w: Block, H: Block, W: Block) -> Block:
    """One over the pixels of the window there that are inside the image."""
    rows = 1 + (h > 0).to(tl.int32) + (h < H - 1).to(tl.int32)
    columns = 1 + (w > 0).to(tl.int32) + (w < W - 1).to(tl.int32)
    return (1.0 / (rows * columns))[:, None]


@kernel
def pool_forward(
    X: Map, Y: Map, WHICH: Map, H: Block, W: Block, M: Block,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    centre, which = centres(m, H, W, S), tl.full([BM, BC], 4, tl.int32)
    y = tl.full([BM, BC], 0.0 if WHICH is None else -float("inf"), tl.float32)
    for tap in tl.static_range(9):
        at, ok = beside(centre, tap // 3 - 1, tap % 3 - 1, H, W)
        x = read(X, at, c, ok & (m < M), C)
        if WHICH is None:
            y += x
        else:
            larger = ok[:, None] & (x > y)  # Of equals the first wins, as in torch.
            y, which = tl.where(larger, x, y), tl.where(larger, tap, which)
    if WHICH is None:
        y *= share(centre[1], centre[2], H, W)
    else:
        write(WHICH, m, c, m < M, which, C)
    write(Y, m, c, m < M, y, C)


@kernel
def pool_backward(
    G: Map, KEEP: Block, WHICH: Map, DX: Map, H: Block, W: Block, M: Block,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BC + tl.arange(0, BC)
    pixel, dx = centres(m, H, W, 1), tl.zeros([BM, BC], tl.float32)
    for tap in tl.static_range(9):
        at, ok = reader(pixel, tap // 3 - 1, tap % 3 - 1, H, W, S)
        g = read(G, at, c, ok & (m < M), C)
        if WHICH is None:
            dx += g * share(pixel[1] - (tap // 3 - 1), pixel[2] - (tap % 3 - 1), H, W)
        else:
            which = tl.load(places(WHICH, at, c, C), (ok & (m < M))[:, None] & (c < C)[None, :], 0)
            dx += tl.where(which == tap, g, 0.0)
    write(DX, m, c, m < M, kept(dx, KEEP, m, m < M, H * W), C)
