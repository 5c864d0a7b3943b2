"""Counts a network's parameters and mult-adds, and fits its width to a mult-add budget."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from hvdarts.models.baselines import Baseline
from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec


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


def _search_width(mult_adds: Callable[[int], int], limit: int, budget: str) -> int:
    """Return the largest even network width for which `mult_adds(width)` is at most `limit`.

    If no width fits, raise a ModelError that quotes `budget`, the limit as the user typed it.
    """
    errors = []

    def first_built(widths: range) -> tuple[int, int] | None:
        """Return (width, mult-adds) for the first of `widths` at which the network can be built.

        Give up and return None after 16 widths have failed.
        """
        for width in widths[:16]:
            try:
                return width, mult_adds(width)
            except ModelError as error:
                errors.append(error)
        return None

    # Bisect, because the cost of user-defined operations follows no known formula. Widths at which
    # the network cannot be built are skipped.
    best, low, high = None, 2, 4096
    while low <= high:
        start = min(2 * low, (low + high) // 4 * 2)
        built = first_built(range(start, high + 1, 2))
        if built and built[1] <= limit:
            best, low = built[0], built[0] + 2
        else:
            high = start - 2
    if best is None:
        too_little = f"--max-mult-adds {budget} is too little for any width. Raise it."
        raise ModelError(f"{too_little} {errors[0]}" if errors else too_little)
    return best


def max_width_for_budget(spec: NetworkSpec, budget: str) -> int:
    """Return the largest even `init_channels` that keeps the network within a mult-add budget.

    `budget` is a count of mult-adds per image, such as "600M".
    """
    limit = parse_budget(budget)
    if spec.is_baseline:
        raise ModelError(f"--max-mult-adds sets a cell's width, and {spec.name} has none to set.")

    def mult_adds(width: int) -> int:
        return measure_cost(build_network(replace(spec, init_channels=width))).mult_adds

    if spec.operations:
        return _search_width(mult_adds, limit, budget)
    # Mult-adds are quadratic in the width, so three small networks determine them for all widths.
    at_2, at_4, at_6 = map(mult_adds, (2, 4, 6))
    if at_2 > limit:
        raise ModelError(
            f"--max-mult-adds {budget} is too little: at width 2 the network needs {at_2:,}. "
            "Raise it, or lower --layers or --image-size."
        )
    first_difference, second_difference = at_4 - at_2, at_6 - 2 * at_4 + at_2
    return max(
        2 * n + 2
        for n in range(2048)
        if at_2 + n * first_difference + n * (n - 1) // 2 * second_difference <= limit
    )
