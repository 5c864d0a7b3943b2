"""Parameters and mult-adds."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec


@dataclass(frozen=True)
class Cost:
    parameters: int  # Without the auxiliary head, as papers count.
    auxiliary_parameters: int
    mult_adds: int  # Convolutions and matrix products for one image, without that head.


def measure_cost(network: Network) -> Cost:
    spec, training = network.spec, network.training
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    auxiliary = sum(size for name, size in sizes.items() if name.startswith("auxiliary_head."))
    device = next(network.parameters()).device
    image = torch.zeros(1, 3, spec.image_size, spec.image_size, device=device)
    try:
        with FlopCounterMode(display=False) as counter:
            network.eval()(image)
    except (RuntimeError, AssertionError) as error:
        if not spec.is_baseline:
            raise
        raise ModelError(
            f"{spec.name} cannot take {spec.image_size} px images ({str(error).splitlines()[0]}). "
            "Try --image-size 224."
        ) from None
    finally:
        network.train(training)
    return Cost(sum(sizes.values()) - auxiliary, auxiliary, counter.get_total_flops() // 2)


def parse_budget(text: str, flag: str = "--max-mult-adds") -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:E\+?\d{1,2})?) ?([KMGB]?)", text.strip().upper())
    if not found:
        raise ModelError(f"{flag} {text} is not a count. Write it like 3.3M, 600M or 1.2G.")
    return round(float(found[1]) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}[found[2]])


def _widest_by_trial(mult_adds: Callable[[int], int], most: int, budget: str) -> int:
    """A user's operation may cost anything, and refuse some widths, as groups of channels do."""
    refusals = []

    def first_built(widths: range) -> tuple[int, int] | None:
        for width in widths[:16]:
            try:
                return width, mult_adds(width)
            except ModelError as error:
                refusals.append(error)
        return None

    best, low, high = None, 2, 4096
    while low <= high:
        start = min(2 * low, (low + high) // 4 * 2)
        found = first_built(range(start, high + 1, 2))
        if found and found[1] <= most:
            best, low = found[0], found[0] + 2
        else:
            high = start - 2
    if best is None:
        too_little = f"--max-mult-adds {budget} is too little for any width. Raise it."
        raise ModelError(f"{too_little} {refusals[0]}" if refusals else too_little)
    return best


def widest_within(spec: NetworkSpec, budget: str) -> int:
    """The largest even width whose mult-adds do not pass the budget."""
    most = parse_budget(budget)
    if spec.is_baseline:
        raise ModelError(f"--max-mult-adds sets a cell's width, and {spec.name} has none to set.")

    def mult_adds(width: int) -> int:
        return measure_cost(build_network(replace(spec, init_channels=width))).mult_adds

    if spec.operations:
        return _widest_by_trial(mult_adds, most, budget)
    # The count is a quadratic in the width, so three small networks give it for all.
    at_2, at_4, at_6 = map(mult_adds, (2, 4, 6))
    if at_2 > most:
        raise ModelError(
            f"--max-mult-adds {budget} is too little: at width 2 the network needs {at_2:,}. "
            "Raise it, or lower --layers or --image-size."
        )
    rise, bend = at_4 - at_2, at_6 - 2 * at_4 + at_2
    return max(2 * n + 2 for n in range(2048) if at_2 + n * rise + n * (n - 1) // 2 * bend <= most)
