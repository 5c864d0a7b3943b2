"""The tile sizes with which each Triton kernel divides its work among programs.

Each kernel has a short list of candidate sizes. Autotuning times them on the GPU and picks the
fastest. Without autotuning, a kernel uses the first in its list.
"""

import os
from typing import NamedTuple

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MAX_TILE_OUTPUTS = 256  # The most output channels of a 1×1 convolution in one tile.
MIN_TILE_ROWS = 16  # The fewest rows in a tile of a kernel that stores BatchNorm statistics.


class TileConfig(NamedTuple):
    """The tunable settings of a kernel launch: the tile's size, and Triton's warps and stages."""

    rows: int
    channels: int
    warps: int = 4
    stages: int = 1
    programs: int = 512  # The number of programs to aim for. Only reduction kernels use it.


# The best configuration on this process's GPU, for each `KernelLaunch.tuning_key`.
TUNED_TILES: dict[str, TileConfig] = {}


def covering_block_size(channels: int, maximum: int) -> int:
    """Round `channels` up to a power of two between 16 and `maximum`.

    Triton's matrix product needs blocks of at least 16.
    """
    return min(max(16, 1 << (channels - 1).bit_length()), maximum)


def tile_outputs(outputs: int) -> int:
    """Return how many output channels one tile of a 1×1 convolution computes."""
    return covering_block_size(outputs, MAX_TILE_OUTPUTS)


def candidates(
    kernel: str, channels: int, constants: dict[str, int], itemsize: int
) -> list[TileConfig]:
    """Return the tile configurations worth timing for a kernel, with the default first.

    `constants` are the kernel's compile-time arguments, and `itemsize` is the bytes per element.
    """
    if INTERPRETED:  # Triton's interpreter is fastest with few programs.
        return [TileConfig(4096, covering_block_size(channels, 256), programs=1)]
    if "CO" in constants:
        configs = _matmul_candidates(kernel, channels, constants)
        # fp32 has no tensor cores, and its large tiles compile slowly and spill registers.
        configs = configs[-1:] if itemsize == 4 else configs
    elif kernel == "depthwise_backward":
        configs = _depthwise_backward_candidates(channels, constants["K"])
    elif kernel == "finish_norm":
        configs = [TileConfig(512, 4)]
    else:
        elements = 2048 if kernel in ("node_forward", "norm_backward") else 1024
        block = _dividing_block_size(channels)
        configs = [TileConfig(elements // block, block)]
    return list(dict.fromkeys(configs))


def _dividing_block_size(channels: int) -> int:
    """Return the largest block size among 64, 32 and 16 that divides `channels`.

    If none does, the block size is 16 or 32, and the last block is partly empty.
    """
    return next((n for n in (64, 32, 16) if channels % n == 0), covering_block_size(channels, 32))


def _matmul_candidates(kernel: str, channels: int, constants: dict[str, int]) -> list[TileConfig]:
    """Return the tile sizes that autotuning should try for a kernel with a 1×1 convolution.

    The last entry is small, for GPUs with little shared memory.
    """
    outputs, block = tile_outputs(constants["CO"]), _dividing_block_size(channels)
    warps = 8 if outputs > 64 else 4
    small = TileConfig(32, min(block, 32), warps)
    if kernel == "pointwise_backward":
        widest = covering_block_size(channels, 128 if constants["S"] == 1 else 64)
        return [
            TileConfig(64, widest, 8),
            TileConfig(64, covering_block_size(channels, 64), warps, 2),
            small,
        ]
    if constants["K"]:
        return [TileConfig(64, min(block, 32), warps), small]
    rows = 32 if outputs > 128 else 64
    return [
        TileConfig(rows, block, warps, 2),
        TileConfig(2 * rows, covering_block_size(channels, 64), 8, 3),
        small,
    ]


def _depthwise_backward_candidates(channels: int, size: int) -> list[TileConfig]:
    # For each of its elements, a thread keeps size² weights and as many sums in registers.
    elements = 128 * {3: 4, 5: 2}.get(size, 1)
    block = _dividing_block_size(channels)
    configs = [
        TileConfig(elements // n, n) for n in (min(block, 32), covering_block_size(channels, 64))
    ]
    return [*configs, TileConfig(elements // block, block, warps=2)]
