"""Parameters and mult-adds."""

import re
from dataclasses import dataclass, replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from .build import build_network
from .errors import ModelError
from .networks import Network
from .spec import NetworkSpec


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
        if spec.kind != "torchvision":
            raise
        raise ModelError(
            f"{spec.name} cannot take {spec.image_size} px images ({str(error).splitlines()[0]}). "
            "Try --image-size 224."
        ) from None
    finally:
        network.train(training)
    return Cost(sum(sizes.values()) - auxiliary, auxiliary, counter.get_total_flops() // 2)


def parse_budget(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([KMGB]?)", text.strip().upper())
    if not found:
        raise ModelError(f"--max-mult-adds {text} is not a count. Write it like 600M or 1.2G.")
    return round(float(found[1]) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}[found[2]])


def widest_within(spec: NetworkSpec, budget: str) -> int:
    """The largest even width whose mult-adds do not pass the budget."""
    most = parse_budget(budget)
    if spec.kind == "torchvision":
        raise ModelError(f"--max-mult-adds sets a cell's width, and {spec.name} has none to set.")

    def mult_adds(width: int) -> int:
        return measure_cost(build_network(replace(spec, init_channels=width))).mult_adds

    # The count is a quadratic in the width, so three small networks give it for all.
    at_2, at_4, at_6 = map(mult_adds, (2, 4, 6))
    if at_2 > most:
        raise ModelError(
            f"--max-mult-adds {budget} is too little: at width 2 the network needs {at_2:,}. "
            "Raise it, or lower --layers or --image-size."
        )
    rise, bend = at_4 - at_2, at_6 - 2 * at_4 + at_2
    return max(2 * n + 2 for n in range(2048) if at_2 + n * rise + n * (n - 1) // 2 * bend <= most)
