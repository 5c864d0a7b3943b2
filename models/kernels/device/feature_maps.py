"""Triton helpers that load and store tiles of feature maps, and find a pixel's neighbours.

A feature map is a matrix with a row of channels for each pixel. Its pitch is the distance in memory
between rows. A program works on a tile of BM rows (indices `m`, out of M) and BC channels (indices
`c`, out of C). Kernels that read neighbouring pixels are compiled for one height, width and pitch,
so that each neighbour lies at a constant offset. Changing the batch size never recompiles a kernel.
"""

from typing import TypeAlias

import triton
import triton.language as tl

MapPtr: TypeAlias = tl.tuple  # A feature map's pointer and pitch (the elements between two rows).
Block: TypeAlias = tl.tensor  # Any Triton value: a scalar, a block of numbers, or pointers.
# For each row of a tile: its index in the map, its y and x in the image, and whether it is valid.
Coords: TypeAlias = tl.tuple

# The decorator for kernels that the host launches. A change in these sizes does not recompile them.
kernel = triton.jit(do_not_specialize=["PIXELS", "ROWS", "ROWS_EACH", "M", "T"])


@triton.jit
def channel_mask(c: Block, C: tl.constexpr) -> Block:
    """Return the mask `c < C`, which marks the channel indices that are in range.

    If C is a multiple of the length of `c`, the mask is all true and is known at compile time.
    """
    return tl.full(c.shape, 1, tl.int1) if tl.constexpr(C) % c.shape[0] == 0 else c < C


@triton.jit
def as_float32(x: Block) -> Block:
    """Convert values to float32."""
    # A bit shift takes two instructions for a pair of bf16 values, where a cast takes three.
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def relu(x: Block) -> Block:
    """Return max(x, 0) in the dtype of x."""
    # Keeping the dtype lets one instruction handle two 16-bit values.
    return tl.maximum(x, 0.0).to(x.dtype)


@triton.jit
def tile_pointers(X: MapPtr, m: Block, c: Block, C: tl.constexpr) -> Block:
    """Return the pointers to pixels `m` and channels `c` of the feature map X."""
    pitch = X[1] // C * C  # Tells the compiler that C divides the pitch, which allows wide loads.
    return X[0] + m.to(tl.int64)[:, None] * pitch + c[None, :]


@triton.jit
def load_tile(X: MapPtr, m: Block, c: Block, valid: Block, C: tl.constexpr) -> Block:
    """Load pixels `m` and channels `c` of the feature map X, with zeros where not `valid`."""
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
    """Load the entries at indices `c` of ROW, a vector of length C, with 0 past its end."""
    return tl.load(ROW + c, channel_mask(c, C), 0.0)


@triton.jit
def add_to_row(ROW: Block, c: Block, values: Block, C: tl.constexpr) -> None:
    """Atomically add `values` to the entries at indices `c` of ROW, a vector of length C."""
    tl.atomic_add(ROW + c, values, channel_mask(c, C), sem="relaxed")


@triton.jit
def apply_drop_path(values: Block, KEEP: Block, m: Block, valid: Block, PIXELS: Block) -> Block:
    """Multiply `values` (pixels × channels) by the drop-path factor of each pixel's image.

    KEEP points to one factor for each image. If it is None, `values` are returned unchanged.
    """
    if KEEP is not None:
        values = values * tl.load(KEEP + m // PIXELS, valid, 0.0)[:, None]
    return values


@triton.jit
def pixel_coords(m: Block, M: Block, H: tl.constexpr, W: tl.constexpr) -> Coords:
    """Convert flat pixel indices `m` to coordinates, and return (m, y, x, valid).

    The batch has M pixels in all, in images of H × W. `valid` is the mask m < M.
    """
    unsigned = m.to(tl.uint32)  # Unsigned division takes fewer instructions.
    return m, (unsigned // W % H).to(tl.int32), (unsigned % W).to(tl.int32), m < M


@triton.jit
def window_centres(m: Block, M: Block, H: tl.constexpr, W: tl.constexpr, S: tl.constexpr) -> Coords:
    """Find the input pixel at the centre of each convolution or pooling window.

    `m` holds the flat indices of the output pixels. The input images are H × W, and S is the
    stride. Return (flat input index, y, x, valid mask).
    """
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
    """Return whether the neighbour at the offset (DY, DX) from each pixel lies inside the image."""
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
    """Load channels `c` of the feature map X at the offset (DY, DX) from each of `pixels`.

    Positions outside the image give the value PADDING.
    """
    centre = X[0] + (pixels[0].to(tl.int64)[:, None] * PITCH + c[None, :])
    mask = neighbour_mask(pixels, DY, DX, H, W)[:, None] & channel_mask(c, C)[None, :]
    return tl.load(centre + (DY * W + DX) * PITCH, mask, PADDING)


@triton.jit
def store_neighbour(
    X: MapPtr, pixels: Coords, c: Block, DY: tl.constexpr, DX: tl.constexpr, values: Block,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Store `values` in the feature map X, at the offset (DY, DX) from each of `pixels`.

    X must be contiguous, with C channels.
    """
    centre = X[0] + (pixels[0].to(tl.int64)[:, None] * C + c[None, :])
    mask = neighbour_mask(pixels, DY, DX, H, W)[:, None] & channel_mask(c, C)[None, :]
    tl.store(centre + (DY * W + DX) * C, values.to(X[0].dtype.element_ty), mask)
