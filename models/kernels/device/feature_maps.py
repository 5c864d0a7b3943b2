"""What all kernels share: reading and writing feature maps, and finding a pixel's neighbours.

A map has a row of channels for each pixel. A program works on BM rows (`m`, of M) and BC channels
(`c`, of C). Kernels that read neighbours are compiled for one height, width and pitch, so that
each neighbour lies at a constant offset. The batch size is never compiled in.
"""

from typing import TypeAlias

import triton
import triton.language as tl

MapPtr: TypeAlias = tl.tuple  # A pointer, and the pitch: the distance from one row to the next.
Block: TypeAlias = tl.tensor  # Numbers in registers, or a pointer to some.
# For each row of a tile: its number in the map, its y and x in the image, and whether it exists.
Coords: TypeAlias = tl.tuple

kernel = triton.jit(do_not_specialize=["PIXELS", "ROWS", "ROWS_EACH", "M", "T"])


@triton.jit
def channel_mask(c: Block, C: tl.constexpr) -> Block:
    """Return c < C, as a constant where the blocks of channels divide C."""
    return tl.full(c.shape, 1, tl.int1) if tl.constexpr(C) % c.shape[0] == 0 else c < C


@triton.jit
def as_float32(x: Block) -> Block:
    """Convert to float32. Written as a shift, a pair of bf16 takes two instructions, not three."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def relu(x: Block) -> Block:
    """Return max(x, 0) in the type of x. Two 16-bit numbers then take one instruction."""
    return tl.maximum(x, 0.0).to(x.dtype)


@triton.jit
def tile_pointers(X: MapPtr, m: Block, c: Block, C: tl.constexpr) -> Block:
    pitch = X[1] // C * C  # Knowing it for a multiple of C, the compiler uses wide loads.
    return X[0] + m.to(tl.int64)[:, None] * pitch + c[None, :]


@triton.jit
def load_tile(X: MapPtr, m: Block, c: Block, valid: Block, C: tl.constexpr) -> Block:
    """Load a tile in the map's own type, with zeros in the rows that are not `ok`."""
    return tl.load(tile_pointers(X, m, c, C), valid[:, None] & channel_mask(c, C)[None, :], 0.0)


@triton.jit
def load_float32(X: MapPtr, m: Block, c: Block, valid: Block, C: tl.constexpr) -> Block:
    return as_float32(load_tile(X, m, c, valid, C))


@triton.jit
def store_tile(X: MapPtr, m: Block, c: Block, valid: Block, values: Block, C: tl.constexpr) -> None:
    rounded = values.to(X[0].dtype.element_ty)
    tl.store(tile_pointers(X, m, c, C), rounded, valid[:, None] & channel_mask(c, C)[None, :])


@triton.jit
def load_row(ROW: Block, c: Block, C: tl.constexpr) -> Block:
    return tl.load(ROW + c, channel_mask(c, C), 0.0)


@triton.jit
def add_to_row(ROW: Block, c: Block, values: Block, C: tl.constexpr) -> None:
    tl.atomic_add(ROW + c, values, channel_mask(c, C), sem="relaxed")


@triton.jit
def apply_drop_path(values: Block, KEEP: Block, m: Block, valid: Block, PIXELS: Block) -> Block:
    """Multiply each row by its image's drop-path factor, if the edge has any."""
    if KEEP is not None:
        values = values * tl.load(KEEP + m // PIXELS, valid, 0.0)[:, None]
    return values


@triton.jit
def pixel_coords(m: Block, M: Block, H: tl.constexpr, W: tl.constexpr) -> Coords:
    unsigned = m.to(tl.uint32)  # Dividing it takes fewer instructions.
    return m, (unsigned // W % H).to(tl.int32), (unsigned % W).to(tl.int32), m < M


@triton.jit
def window_centres(m: Block, M: Block, H: tl.constexpr, W: tl.constexpr, S: tl.constexpr) -> Coords:
    """Return the input pixels, in images of H × W, on which the output rows `m` are centred."""
    HEIGHT: tl.constexpr = (H + S - 1) // S
    WIDTH: tl.constexpr = (W + S - 1) // S
    index, y, x, valid = pixel_coords(m, M, HEIGHT, WIDTH)
    if S > 1:
        image = (m.to(tl.uint32) // (HEIGHT * WIDTH)).to(tl.int32)
        y, x = y * S, x * S
        index = (image * H + y) * W + x
    return index, y, x, valid


@triton.jit
def neighbour_mask(
    pixels: Coords, DY: tl.constexpr, DX: tl.constexpr, H: tl.constexpr, W: tl.constexpr
) -> Block:
    """Return whether the neighbour DY below and DX to the right of each pixel is in its image."""
    _, y, x, valid = pixels
    if DY != 0:
        valid = valid & (y >= -DY if DY < 0 else y < H - DY)
    if DX != 0:
        valid = valid & (x >= -DX if DX < 0 else x < W - DX)
    return valid


@triton.jit
def load_neighbour(
    X: MapPtr, pixels: Coords, c: Block, DY: tl.constexpr, DX: tl.constexpr, PADDING: tl.constexpr,
    H: tl.constexpr, W: tl.constexpr, PITCH: tl.constexpr, C: tl.constexpr,
) -> Block:  # fmt: skip
    """Load that neighbour of each pixel, or PADDING where it is outside the image."""
    centre = X[0] + (pixels[0].to(tl.int64)[:, None] * PITCH + c[None, :])
    mask = neighbour_mask(pixels, DY, DX, H, W)[:, None] & channel_mask(c, C)[None, :]
    return tl.load(centre + (DY * W + DX) * PITCH, mask, PADDING)


@triton.jit
def store_neighbour(
    X: MapPtr, pixels: Coords, c: Block, DY: tl.constexpr, DX: tl.constexpr, values: Block,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Store into that neighbour of each pixel, in a map whose pitch is C."""
    centre = X[0] + (pixels[0].to(tl.int64)[:, None] * C + c[None, :])
    mask = neighbour_mask(pixels, DY, DX, H, W)[:, None] & channel_mask(c, C)[None, :]
    tl.store(centre + (DY * W + DX) * C, values.to(X[0].dtype.element_ty), mask)
