"""Builds a network from a `NetworkSpec`, the plain-data description of an architecture."""

from pathlib import Path

import torch

from hvdarts.models.baselines import Baseline
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.models.networks import DartsNetwork, Network
from hvdarts.models.ops.operation_state import check_resumable
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_operation import describe_error
from hvdarts.models.spec import NetworkSpec


def build_network(spec: NetworkSpec) -> Network:
    return Baseline(spec) if spec.is_baseline else DartsNetwork(spec)


def initial_network(
    spec: NetworkSpec, seed: int, weights: dict[str, torch.Tensor], device: torch.device
) -> Network:
    """Build a network on `device`, initialised from `seed`, and load the given `weights` into it.

    `weights` may be empty, or cover only some of the layers.
    """
    torch.manual_seed(seed)
    network = build_network(spec)
    network.load_state_dict(weights, strict=False)
    return network.to_device(device)


def check_user_operations(spec: NetworkSpec) -> None:
    """Test a network's user-defined operations with one forward and backward pass.

    Raise a ModelError if an operation fails, so that the user sees the fault before training
    starts. Do nothing if the network has only built-in operations.
    """
    if spec.operations is None:
        return
    file, size = Path(str(spec.operations.path)), spec.image_size
    network = build_network(spec).train()
    logits, _ = network(torch.randn(2, 3, size, size))
    try:
        logits.sum().backward()
    except Exception as error:
        raise ModelError(
            f"--operations {file}: the gradient of {' or '.join(spec.operations.names)} fails "
            f"with {describe_error(error, file)}. Correct the operation."
        ) from None
    check_resumable(spec.operations, network)


def spec_with_every_operation() -> NetworkSpec:
    """Return the spec of a small network that uses each built-in operation at strides 1 and 2.

    The `noise` operation is left out, because its output is random.
    """
    cell = Wiring(tuple(((name, 0),) for name in OPERATIONS if name != "noise"), concat=(2,))
    cells = Cells(cell, cell)
    return NetworkSpec(name="all", cells=cells, init_channels=16, layers=3, auxiliary=True)
