"""From a specification to a network."""

from .baselines import Baseline
from .networks import DartsNetwork, Network
from .operations import OPERATIONS
from .spec import NetworkSpec
from .wiring import Cells, Wiring


def build_network(spec: NetworkSpec) -> Network:
    return DartsNetwork(spec, spec.cells) if spec.cells else Baseline(spec)


def with_every_operation() -> NetworkSpec:
    """A small network that has each operation at both strides."""
    cell = Wiring(tuple(((name, 0),) for name in OPERATIONS), concat=(2,))
    cells = Cells(cell, cell)
    return NetworkSpec(name="all", cells=cells, init_channels=16, layers=3, auxiliary=True)
