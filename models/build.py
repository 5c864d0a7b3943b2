"""From a specification to a network."""

from pathlib import Path

import torch

from hvdarts.models.baselines import Baseline
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.models.networks import DartsNetwork, Network
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_operation import failure
from hvdarts.models.spec import NetworkSpec


def build_network(spec: NetworkSpec) -> Network:
    return Baseline(spec) if spec.is_baseline else DartsNetwork(spec)


def initial_network(
    spec: NetworkSpec, seed: int, weights: dict[str, torch.Tensor], device: torch.device
) -> Network:
    """Drawn from `seed`, but for the `weights` that are given."""
    torch.manual_seed(seed)
    network = build_network(spec)
    network.load_state_dict(weights, strict=False)
    return network.placed(device)


def try_own_operations(spec: NetworkSpec) -> None:
    """One pass of training, so that a fault in a user's operation shows before a run starts."""
    if spec.operations is None:
        return
    file, size = Path(str(spec.operations.path)), spec.image_size
    logits, _ = build_network(spec).train()(torch.randn(2, 3, size, size))
    try:
        logits.sum().backward()
    except Exception as error:
        raise ModelError(
            f"--operations {file}: the gradient of {' or '.join(spec.operations.names)} fails "
            f"with {failure(error, file)}. Correct the operation."
        ) from None


def with_every_operation() -> NetworkSpec:
    """A small network that has each operation at both strides, but for the one that draws."""
    cell = Wiring(tuple(((name, 0),) for name in OPERATIONS if name != "noise"), concat=(2,))
    cells = Cells(cell, cell)
    return NetworkSpec(name="all", cells=cells, init_channels=16, layers=3, auxiliary=True)
