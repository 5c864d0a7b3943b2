"""From a checkpoint file, ours or another program's, to a network."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .arch import resolve_arch
from .build import build_network
from .errors import ModelError
from .networks import Network
from .recognition import State, recognise
from .spec import NetworkSpec
from .storage import is_ours, read_file


@dataclass(frozen=True)
class Stored:
    spec: NetworkSpec
    state: State
    content: dict[str, Any]  # The whole file.
    described: bool = False  # It is ours, and so names its classes and preprocessing.

    def network(self) -> Network:
        network = build_network(self.spec)
        network.load_state_dict(network.state_dict() | self.state)
        return network.eval()


def _state_in(path: Path, content: dict[str, Any]) -> State:
    inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = next((value for value in inner if isinstance(value, dict)), content)
    if not state or not all(type(k) is str and isinstance(v, Tensor) for k, v in state.items()):
        raise ModelError(
            f"{path} holds no weights under state_dict, model_state_dict or model. "
            "Give a checkpoint or a bare state dict."
        )
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in state.items()}


def read_checkpoint(path: str | Path, arch: str | None = None) -> Stored:
    path = Path(path)
    content = read_file(path)
    state = _state_in(path, content)
    if not is_ours(content):
        return Stored(recognise(path, state, arch), state, content)
    spec = NetworkSpec.from_content(content)
    if arch is not None and not (asked := resolve_arch(arch)).builds(spec):
        raise ModelError(f"{path} holds {spec.name}, not {asked.name}. Leave out --arch.")
    return Stored(spec, state, content, described=True)


def load_network(path: str | Path, arch: str | None = None) -> Network:
    """The network in a checkpoint, on the CPU and in evaluation mode.

    `arch` takes what `--arch` does. Only files from other programs need it.
    """
    return read_checkpoint(path, arch).network()
