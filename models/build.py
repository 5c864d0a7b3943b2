"""From a specification to a network."""

from .baselines import Baseline
from .networks import DartsNetwork, Network
from .spec import NetworkSpec


def build_network(spec: NetworkSpec) -> Network:
    return DartsNetwork(spec, spec.cells) if spec.cells else Baseline(spec)
