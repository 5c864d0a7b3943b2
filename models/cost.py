"""Counts a network's parameters and mult-adds."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from hvdarts.models.baselines import Baseline
from hvdarts.models.errors import ModelError
from hvdarts.models.networks import Network


@dataclass(frozen=True)
class NetworkCost:
    """A network's size and compute: its parameter counts and its mult-adds for one image."""

    parameters: int  # Without the auxiliary head, as papers count.
    auxiliary_parameters: int
    mult_adds: int  # Of convolutions and matrix products, without the auxiliary head.


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Return the FLOPs of attention's two matrix products, given the shapes of its inputs."""
    return sdpa_flop_count(query, key, value)


@torch.enable_grad()  # Otherwise nn.MultiheadAttention runs as one operator, which is not counted.
def count_mult_adds(module: nn.Module, inputs: Tensor) -> int:
    """Return the mult-adds of the convolutions and matrix products in one call of `module`."""
    # torch counts fused attention only on a GPU.
    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        module(inputs)
    return counter.get_total_flops() // 2


def measure_cost(network: Network) -> NetworkCost:
    """Return a network's numbers of parameters and of mult-adds per image.

    The mult-adds are counted by running one blank image through the network.
    """
    spec, training = network.spec, network.training
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    auxiliary = sum(size for name, size in sizes.items() if name.startswith("auxiliary_head."))
    device = next(network.parameters()).device
    image = torch.zeros(1, 3, spec.image_size, spec.image_size, device=device)
    if isinstance(network, Baseline):
        network.check_image_size()
    try:
        mult_adds = count_mult_adds(network.eval(), image)
    finally:
        network.train(training)
    return NetworkCost(sum(sizes.values()) - auxiliary, auxiliary, mult_adds)


def parse_budget(text: str, flag: str = "--max-mult-adds") -> int:
    """Convert a count such as "600M" or "1.2G" to an integer.

    If `text` is invalid, the error message names the command-line option `flag`.
    """
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:E\+?\d{1,2})?) ?([KMGB]?)", text.strip().upper())
    if not match:
        raise ModelError(f"{flag} {text} is not a count. Write it like 3.3M, 600M or 1.2G.")
    return round(float(match[1]) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}[match[2]])
