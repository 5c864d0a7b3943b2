"""What all kernels share: reading and writing maps, and where a window lies.

A map has a row of channels for each pixel. A program works on BM rows (`m`, of M) and BC channels
(`c`, of C). Sizes in pixels are plain arguments, so another batch or image size compiles nothing.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Map: TypeAlias = tl.tuple  # A pointer, and the numbers from one row to the next.
Block: TypeAlias = tl.tensor  # Numbers in registers, or a pointer to some.

kernel = triton.jit(do_not_specialize=["H", "W", "PIXELS", "ROWS", "EACH", "M", "T"])


@triton.jit
def places(X: Map, m: Block, c: Block, C: tl.constexpr) -> Block:
    pitch = X[1] // C * C  # Knowing it for a multiple of C, the compiler uses wide loads.
    return X[0] + m.to(tl.int64)[:, None] * pitch + c[None, :]


@triton.jit
def read(X: Map, m: Block, c: Block, ok: Block, C: tl.constexpr) -> Block:
    """As float32, with zeros in the rows that are not `ok`."""
    return tl.load(places(X, m, c, C), ok[:, None] & (c < C)[None, :], 0.0).to(tl.float32)


@triton.jit
def write(X: Map, m: Block, c: Block, ok: Block, values: Block, C: tl.constexpr) -> Block:
    """Returns the values as they were rounded."""
    rounded = values.to(X[0].dtype.element_ty)
    tl.store(places(X, m, c, C), rounded, ok[:, None] & (c < C)[None, :])
    return rounded


@triton.jit
def row(ROW: Block, c: Block, C: tl.constexpr) -> Block:
    return tl.load(ROW + c, c < C, 0.0)


@triton.jit
def add_to_row(ROW: Block, c: Block, values: Block, C: tl.constexpr) -> None:
    tl.atomic_add(ROW + c, values, c < C, sem="relaxed")


@triton.jit
def kept(values: Block, KEEP: Block, m: Block, ok: Block, PIXELS: Block) -> Block:
    """Times drop-path's factor for each row's image, if the edge has any."""
    if KEEP is not None:
        values = values * tl.load(KEEP + m // PIXELS, ok, 0.0)[:, None]
    return values


@triton.jit
def centres(m: Block, H: Block, W: Block, S: tl.constexpr) -> Block:
    """For output pixels: the middle of the window in the input, as a row, a height and a width."""
    height, width = (H + S - 1) // S, (W + S - 1) // S
    h, w = m // width % height * S, m % width * S
    return (m // (width * height) * H + h) * W + w, h, w


@triton.jit
def beside(centre: Block, dh: Block, dw: Block, H: Block, W: Block) -> Block:
    """The input row that lies so far from `centres`, and whether it is inside the image."""
    h, w = centre[1] + dh, centre[2] + dw
    return centre[0] + (dh * W + dw), (h >= 0) & (h < H) & (w >= 0) & (w < W)


@triton.jit
def reader(pixel: Block, dh: Block, dw: Block, H: Block, W: Block, S: tl.constexpr) -> Block:
    """The output row whose window has this input pixel so far from its middle, if there is one.

    `pixel` is what `centres` gives at a stride of 1.
    """
    found, ok = beside(pixel, -dh, -dw, H, W)
    if S == 2:
        h, w = pixel[1] - dh, pixel[2] - dw
        found = (pixel[0] // (H * W) * ((H + 1) // 2) + (h >> 1)) * ((W + 1) // 2) + (w >> 1)
        ok = ok & (((h | w) & 1) == 0)
    return found, ok
