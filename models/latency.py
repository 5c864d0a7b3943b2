"""How long a network takes for one image on this machine."""

import statistics
import time

import torch

from .folding import fold
from .networks import Network

WARM_UP, LEAST_PASSES, SECONDS = 3, 5, 1.0


@torch.no_grad()
def measure_latency(network: Network, device: torch.device) -> tuple[float, int]:
    """The median seconds of a pass with BatchNorm folded, and the number of passes timed."""
    network, size = fold(network).placed(device), network.spec.image_size
    image = torch.randn(1, size, size, 3, device=device).permute(0, 3, 1, 2)
    times: list[float] = []
    while len(times) < WARM_UP + LEAST_PASSES or sum(times[WARM_UP:]) < SECONDS:
        started = time.perf_counter()
        network(image)[0].cpu()  # Which waits for a GPU.
        times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UP:]), len(times) - WARM_UP
