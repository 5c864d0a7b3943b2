"""How a kernel's work is cut up. Tuning tries the candidates; the first serves without it."""

import os
from typing import NamedTuple

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MAX_TILE_OUTPUTS = 256  # Of a 1×1 convolution, in one tile.
MIN_TILE_ROWS = 16  # In a tile of a kernel that stores moments.


class TileConfig(NamedTuple):
    rows: int
    channels: int
    warps: int = 4
    stages: int = 1
    programs: int = 512  # For a kernel that adds up, whose programs each take several tiles.


TUNED_TILES: dict[str, TileConfig] = {}  # By the kind of launch, for this process's GPU.


def covering_block_size(channels: int, maximum: int) -> int:
    """The least power of two for that many; a matrix product takes no fewer than 16."""
    return min(max(16, 1 << (channels - 1).bit_length()), maximum)


def tile_outputs(outputs: int) -> int:
    return covering_block_size(outputs, MAX_TILE_OUTPUTS)


def candidates(
    kernel: str, channels: int, constants: dict[str, int], itemsize: int
) -> list[TileConfig]:
    """Return the tiles worth trying, for a kernel's constants and the bytes in its numbers."""
    if INTERPRETED:  # Its time goes by the number of programs.
        return [TileConfig(4096, covering_block_size(channels, 256), programs=1)]
    if "CO" in constants:
        configs = _matmul_candidates(kernel, channels, constants)
        # fp32 has no tensor cores, and a large tile of it compiles slowly and spills.
        configs = configs[-1:] if itemsize == 4 else configs
    elif kernel == "depthwise_backward":
        configs = _depthwise_backward_candidates(channels, constants["K"])
    elif kernel == "finish_norm":
        configs = [TileConfig(512, 4)]
    else:
        elements = 2048 if kernel in ("node_forward", "norm_backward") else 1024
        configs = [
            TileConfig(elements // _dividing_block_size(channels), _dividing_block_size(channels))
        ]
    return list(dict.fromkeys(configs))


def _dividing_block_size(channels: int) -> int:
    """Return the widest block that divides the channels, or else a narrow one that need not."""
    return next((n for n in (64, 32, 16) if channels % n == 0), covering_block_size(channels, 32))


def _matmul_candidates(kernel: str, channels: int, constants: dict[str, int]) -> list[TileConfig]:
    """The last candidate is a small one, for a GPU with little shared memory."""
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
    # For each of its numbers, a thread keeps size² weights and as many sums in registers.
    elements = 128 * {3: 4, 5: 2}.get(size, 1)
    block = _dividing_block_size(channels)
    configs = [
        TileConfig(elements // n, n) for n in (min(block, 32), covering_block_size(channels, 64))
    ]
    return [*configs, TileConfig(elements // block, block, warps=2)]
