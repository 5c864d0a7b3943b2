"""From a checkpoint file to a network."""

from pathlib import Path

from .build import build_network
from .errors import ModelError
from .networks import Network
from .spec import NetworkSpec
from .storage import is_ours, read_file


def load_network(path: str | Path) -> Network:
    """The network in a checkpoint, on the CPU and in evaluation mode."""
    content = read_file(Path(path))
    if not is_ours(content):
        raise ModelError(f"{path} was not written by hvdarts.")
    network = build_network(NetworkSpec.from_dict(content["network"]))
    network.load_state_dict(content["state_dict"])
    return network.eval()
