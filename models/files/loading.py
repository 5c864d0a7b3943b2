"""From a checkpoint file, ours or another program's, to a network."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..build import build_network
from ..errors import ModelError
from ..genotype.arch import resolve_arch
from ..networks import Network
from ..ops.operations import OPERATIONS
from ..ops.user_file import read_operations
from ..photos import Preprocessing
from ..spec import NetworkSpec
from .class_names import imagenet_names, readable_names
from .conventions import read_description, usual_description
from .recognition import first_misfit, recognise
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

    def description(self) -> tuple[list[str], Preprocessing]:
        return read_description(self.content) if self.described else usual_description(self.spec)

    def labels(self, classes: list[str]) -> list[str]:
        """Its `classes` as people would call them. A thousand unnamed ones are ImageNet's."""
        if self.listed_classes:
            return list(readable_names(self.listed_classes))
        unnamed = not self.described and len(classes) == 1000
        return list(imagenet_names() if unnamed else readable_names(classes))


def with_operations(
    spec: NetworkSpec, state: State, operations: str | Path | None, source: object
) -> tuple[NetworkSpec, tuple[str, ...]]:
    """A stored network, tied to the file that the user names now; and warnings about that."""
    then, file = spec.operations, read_operations(operations)
    if then is None:
        unused = (
            f"warning: {source} is read with its built-in operations, not those of {operations}."
        )
        return spec, (unused,) * bool(file)
    if file is None:
        raise then.missing(source)
    spec = replace(spec, operations=file.used_by(spec.cells))
    if file.sha256 == then.sha256 and spec.operations == then:
        return spec, ()
    lacking = [name for name in then.names if name not in (*file.names, *OPERATIONS)]
    if misfit := f"OPS has no {lacking[0]}" if lacking else first_misfit(spec, state):
        raise ModelError(
            f"{source} does not fit --operations {operations}: {misfit}. Give the {then.name} "
            f"that it was trained with, whose SHA-256 starts with {then.sha256[:8]}."
        )
    changed = (
        f"warning: {operations} is not the {then.name} that {source} was trained with "
        f"(#{file.sha256[:8]}, was #{then.sha256[:8]}). It is used as it is now."
    )
    return spec, (changed,) * (file.sha256 != then.sha256)


def read_checkpoint(
    path: str | Path, arch: str | None = None, operations: str | Path | None = None
) -> Stored:
    """`path` may end in :KEY, to pick one of several networks in another program's file."""
    file, _, key = str(path).rpartition(":")
    picks = not os.path.exists(path) and os.path.isfile(file)
    path = Path(file if picks else path)
    content = read_file(path)
    state, notes = find_weights(path, content, key if picks else None)
    if not is_ours(content):
        spec, state = recognise(
            path, state, None if arch is None else resolve_arch(arch, operations)
        )
        return Stored(spec, state, content, notes, listed_classes(content, spec.classes))
    if (spec := NetworkSpec.from_content(content)).kind == "supernet":
        raise ModelError(
            f"{path} holds a search's supernet, not a trained network. Train its cell first: "
            "give the search's folder to --arch of train.py."
        )
    spec, notes = with_operations(spec, state, operations, path)
    if arch is not None and not (asked := resolve_arch(arch, operations)).builds(spec):
        raise ModelError(f"{path} holds {spec.name}, not {asked.name}. Leave out --arch.")
    return Stored(spec, state, content, notes, described=True)


def load_network(
    path: str | Path, arch: str | None = None, operations: str | Path | None = None
) -> Network:
    """The network in a checkpoint, on the CPU and in evaluation mode.

    `network.preprocess(photo)` gives one input, and `network.classes` labels the outputs.

    `arch` takes what `--arch` does. Only files from other programs need it. `operations` is the
    Python file of a network that has operations of your own, and is imported.
    """
    stored = read_checkpoint(path, arch, operations)
    for note in stored.notes:
        if note.startswith("warning: "):
            warnings.warn(note.removeprefix("warning: "), stacklevel=2)
    network = stored.network()
    classes, network.preprocess = stored.description()
    network.classes = stored.labels(classes)
    return network
