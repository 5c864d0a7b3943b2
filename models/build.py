"""From a specification to a network."""

import torch

from .baselines import Baseline
from .networks import DartsNetwork, Network
from .operations import OPERATIONS
from .spec import NetworkSpec
from .wiring import Cells, Wiring


def build_network(spec: NetworkSpec) -> Network:
    return Baseline(spec) if spec.kind == "torchvision" else DartsNetwork(spec)


def initial_network(
    spec: NetworkSpec, seed: int, weights: dict[str, torch.Tensor], device: torch.device
) -> Network:
    """Drawn from `seed`, but for the `weights` that are given."""
    torch.manual_seed(seed)
    network = build_network(spec)
    network.load_state_dict(weights, strict=False)
    return network.placed(device)


def with_every_operation() -> NetworkSpec:
    """A small network that has each operation at both strides."""
    cell = Wiring(tuple(((name, 0),) for name in OPERATIONS), concat=(2,))
    cells = Cells(cell, cell)
    return NetworkSpec(name="all", cells=cells, init_channels=16, layers=3, auxiliary=True)
