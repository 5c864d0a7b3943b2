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


def candidates(kernel: str, channels: int, fixed: dict[str, int]) -> list[Tiles]:
    if INTERPRETED:  # Its time goes by the number of programs.
        return [Tiles(4096, covering(channels, 256), programs=1)]
    even = next((n for n in (64, 32, 16) if channels % n == 0), covering(channels, 32))
    whole, size = covering(channels, 64), fixed.get("K", 0)
    outputs = outputs_of_tile(fixed.get("CO", 1))
    rows, warps = 32 if outputs > 128 else 64, 8 if outputs > 64 else 4
    frugal = Tiles(32, min(even, 32), warps)  # For a GPU with little shared memory.
    if kernel == "unit_forward" and size:
        found = [Tiles(rows, min(even, 32 if size < 5 else 16), warps), Tiles(64, 16, 8), frugal]
    elif kernel == "unit_forward":
        found = [Tiles(rows, even, warps, 2), Tiles(2 * rows, whole, 8, 3), frugal]
    elif kernel == "pointwise_backward":
        found = [Tiles(32, 32 if outputs > 128 else whole, 8, 2), Tiles(rows, whole, 8), frugal]
    elif kernel == "depthwise_backward":
        each = 2 if size > 3 else 4  # Numbers for a thread, which keeps K² sums of each.
        found = [Tiles(128 * each // n, n) for n in (min(even, 32), whole)]
        found += [Tiles(128 * each // even, even, 2)] * (size < 7)
    elif kernel == "finish_norm":
        found = [Tiles(512, 4)]
    else:
        adds_up = kernel in ("moments", "node_backward")
        found = [Tiles((1024 if adds_up or kernel.startswith("pool") else 2048) // even, even)]
    return list(dict.fromkeys(found))
