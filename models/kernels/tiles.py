"""Lists the tile sizes (pixels × channels per Triton program) that each kernel may use.

Autotuning times a kernel's listed sizes on the GPU and picks the fastest. Without autotuning, a
kernel uses the first size in its list.
"""

import os
from typing import NamedTuple

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MAX_TILE_OUTPUTS = 256  # The most output channels of a 1×1 convolution in one tile.
MIN_TILE_ROWS = 16  # The fewest rows in a tile of a kernel that stores BatchNorm statistics.


class TileConfig(NamedTuple):
    """A Triton kernel's tunable settings: pixels and channels per block, warps and stages."""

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
    """Return how many of a 1×1 convolution's output channels each Triton program computes.

    That is the channel count `outputs`, rounded up to a power of two between 16 and 256.
    """
    return covering_block_size(outputs, MAX_TILE_OUTPUTS)


def candidates(
    kernel: str, channels: int, constants: dict[str, int], itemsize: int
) -> list[TileConfig]:
    """Return the block sizes and warp counts that autotuning should time for a Triton kernel.

    The first entry is the default. `kernel` is the kernel's name, `constants` are its compile-time
    arguments, and `itemsize` is the number of bytes per tensor element.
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

    If none divides it, return 16 for fewer than 16 channels, and 32 otherwise.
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
