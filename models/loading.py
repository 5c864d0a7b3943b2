"""From a checkpoint file, ours or another program's, to a network."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .arch import resolve_arch
from .build import build_network
from .errors import ModelError
from .networks import Network
from .recognition import recognise
from .spec import NetworkSpec
from .storage import is_ours, read_file
from .weights import State, find_weights, listed_classes


@dataclass(frozen=True)
class Stored:
    spec: NetworkSpec
    state: State
    content: dict[str, Any]  # The whole file.
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.
    listed_classes: list[str] | None = None  # Those that another program's file happens to name.
    described: bool = False  # It is ours, and so names its classes and preprocessing.

    def network(self) -> Network:
        network = build_network(self.spec)
        network.load_state_dict(network.state_dict() | self.state)
        return network.eval()


def read_checkpoint(path: str | Path, arch: str | None = None) -> Stored:
    """`path` may end in :KEY, to pick one of several networks in another program's file."""
    file, _, key = str(path).rpartition(":")
    picks = not os.path.exists(path) and os.path.isfile(file)
    path = Path(file if picks else path)
    content = read_file(path)
    state, notes = find_weights(path, content, key if picks else None)
    if not is_ours(content):
        spec, state = recognise(path, state, arch)
        return Stored(spec, state, content, notes, listed_classes(content, spec.classes))
    spec = NetworkSpec.from_content(content)
    if arch is not None and not (asked := resolve_arch(arch)).builds(spec):
        raise ModelError(f"{path} holds {spec.name}, not {asked.name}. Leave out --arch.")
    return Stored(spec, state, content, described=True)


def load_network(path: str | Path, arch: str | None = None) -> Network:
    """The network in a checkpoint, on the CPU and in evaluation mode.

    `arch` takes what `--arch` does. Only files from other programs need it.
    """
    return read_checkpoint(path, arch).network()
