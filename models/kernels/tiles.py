"""How a kernel's work is cut up. Tuning tries the candidates; the first serves without it."""

import os
from typing import NamedTuple

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MOST_OUTPUTS = 256  # Of a 1×1 convolution, in one tile.
FEWEST_ROWS = 16  # In a tile of a kernel that stores moments.


class Tiles(NamedTuple):
    rows: int
    channels: int
    warps: int = 4
    stages: int = 1
    programs: int = 512  # For a kernel that adds up, whose programs each take several tiles.


TUNED: dict[str, Tiles] = {}  # By the kind of launch, for this process's GPU.


def covering(channels: int, most: int) -> int:
    """The least power of two for that many; a matrix product takes no fewer than 16."""
    return min(max(16, 1 << (channels - 1).bit_length()), most)


def outputs_of_tile(outputs: int) -> int:
    return covering(outputs, MOST_OUTPUTS)


def candidates(kernel: str, channels: int, fixed: dict[str, int], itemsize: int) -> list[Tiles]:
    """Return the tiles worth trying, for a kernel's constants and the bytes in its numbers."""
    if INTERPRETED:  # Its time goes by the number of programs.
        return [Tiles(4096, covering(channels, 256), programs=1)]
    if "CO" in fixed:
        found = _for_a_product(kernel, channels, fixed)
        # fp32 has no tensor cores, and a large tile of it compiles slowly and spills.
        found = found[-1:] if itemsize == 4 else found
    elif kernel == "depthwise_backward":
        found = _for_depthwise_backward(channels, fixed["K"])
    elif kernel == "finish_norm":
        found = [Tiles(512, 4)]
    else:
        numbers = 2048 if kernel in ("node_forward", "norm_backward") else 1024
        found = [Tiles(numbers // _dividing(channels), _dividing(channels))]
    return list(dict.fromkeys(found))


def _dividing(channels: int) -> int:
    """Return the widest block that divides the channels, or else a narrow one that need not."""
    return next((n for n in (64, 32, 16) if channels % n == 0), covering(channels, 32))


def _for_a_product(kernel: str, channels: int, fixed: dict[str, int]) -> list[Tiles]:
    """The last candidate is a small one, for a GPU with little shared memory."""
    outputs, block = outputs_of_tile(fixed["CO"]), _dividing(channels)
    warps = 8 if outputs > 64 else 4
    small = Tiles(32, min(block, 32), warps)
    if kernel == "pointwise_backward":
        widest = covering(channels, 128 if fixed["S"] == 1 else 64)
        return [Tiles(64, widest, 8), Tiles(64, covering(channels, 64), warps, 2), small]
    if fixed["K"]:
        return [Tiles(64, min(block, 32), warps), small]
    rows = 32 if outputs > 128 else 64
    return [Tiles(rows, block, warps, 2), Tiles(2 * rows, covering(channels, 64), 8, 3), small]


def _for_depthwise_backward(channels: int, size: int) -> list[Tiles]:
    # For each of its numbers, a thread keeps size² weights and as many sums in registers.
    numbers = 128 * {3: 4, 5: 2}.get(size, 1)
    block = _dividing(channels)
    found = [Tiles(numbers // n, n) for n in (min(block, 32), covering(channels, 64))]
    return [*found, Tiles(numbers // block, block, warps=2)]
