"""Parameters and mult-adds."""

from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from .errors import ModelError
from .networks import Network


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
        if spec.cells:
            raise
        raise ModelError(
            f"{spec.name} cannot take {spec.image_size} px images ({str(error).splitlines()[0]}). "
            "Try --image-size 224."
        ) from None
    finally:
        network.train(training)
    return Cost(sum(sizes.values()) - auxiliary, auxiliary, counter.get_total_flops() // 2)
