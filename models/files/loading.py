"""From a checkpoint file, ours or another program's, to a network."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.models.build import build_network
from hvdarts.models.errors import Caution, ModelError
from hvdarts.models.files.class_names import imagenet_names, readable_names
from hvdarts.models.files.conventions import read_description, usual_description
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.onnx_network import OnnxNetwork
from hvdarts.models.files.recognition import first_misfit, recognise
from hvdarts.models.files.storage import is_ours
from hvdarts.models.files.weights import State, find_weights, listed_classes
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.networks import Network
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.photos import Preprocessing
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec


@dataclass(frozen=True)
class Stored:
    spec: NetworkSpec
    state: State
    content: dict[str, Any]  # The whole file.
    provenance: Provenance
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.
    listed_classes: list[str] | None = None  # Those that another program's file happens to name.
    onnx: bytes | None = None  # In place of the `state`.

    @property
    def described(self) -> bool:
        """It names its classes."""
        return "classes" not in self.provenance.guessed

    def network(self) -> Network:
        if self.onnx:
            return OnnxNetwork(self.spec, self.onnx).eval()
        network = build_network(self.spec)
        network.load_state_dict(network.state_dict() | self.state)
        return network.eval()

    def description(self) -> tuple[list[str], Preprocessing]:
        ours = is_ours(self.content)
        return read_description(self.content) if ours else usual_description(self.spec)

    def labels(self, classes: list[str]) -> list[str]:
        """Its `classes` as people would call them. A thousand unnamed ones are ImageNet's."""
        if self.listed_classes:
            return list(readable_names(self.listed_classes))
        unnamed = not self.described and len(classes) == 1000
        return list(imagenet_names() if unnamed else readable_names(classes))


def with_operations(
    spec: NetworkSpec, state: State, operations: str | Path | None, source: object, accepted: bool
) -> tuple[NetworkSpec, list[str]]:
    """A stored network, tied to the file that the user names now; and how that has changed."""
    then, file = spec.operations, read_operations(operations)
    if then is None:
        if file and file.used_by(spec.cells):
            raise ModelError(
                f"{source} has the built-in operations, not those of {operations}. Leave out "
                "--operations."
            )
        return spec, []
    if file is None:
        raise then.missing(source)
    spec = replace(spec, operations=file.used_by(spec.cells))
    if not (changes := file.changes_since(then)):
        return spec, []
    lacking = [name for name in then.names if name not in (*file.names, *OPERATIONS)]
    if misfit := f"OPS has no {lacking[0]}" if lacking else state and first_misfit(spec, state):
        raise ModelError(
            f"{source} does not fit --operations {operations}: {misfit}. Give the {then.name} "
            f"that it was trained with, whose SHA-256 starts with {then.sha256[:8]}."
        )
    return spec, code_change(changes, f"--operations {operations}", source, accepted)


def code_change(changes: list[str], flag: str, source: object, accepted: bool) -> list[str]:
    """The event for a run's history."""
    if changes and not accepted:
        raise ModelError(
            f"{flag} is not the code that {source} was made with: {', '.join(changes)} changed. "
            "Put that back. If the change is meant, add --accept-changed-code, which records it."
        )
    return [f"code changed: {', '.join(changes)}"] * bool(changes)


def split_key(name: str | Path) -> tuple[Path, str | None]:
    """FILE:KEY picks one of several networks in another program's file."""
    file, _, key = str(name).rpartition(":")
    picks = not os.path.exists(name) and os.path.isfile(file)
    return (Path(file), key) if picks else (Path(name), None)


def read_checkpoint(
    path: str | Path,
    arch: str | None = None,
    operations: str | Path | None = None,
    accept_changed_code: bool = False,
    takes: tuple[str, ...] = (),
) -> Stored:
    """Of the exports that hold no weights for torch, it `takes` those with these suffixes."""
    path, key = split_key(path)
    content, exported = read_content(path), path.suffix in (".onnx", ".pt2")
    if exported and path.suffix not in takes:
        raise ModelError(
            f"{path} is an export for other programs, and holds no weights that this command can "
            "use. Give the run's checkpoint, or a .safetensors export."
        )
    state, notes = ({}, ()) if exported else find_weights(path, content, key)
    if not is_ours(content):
        found = None if arch is None else resolve_arch(arch, operations)
        spec, state = recognise(path, state, found)
        known = Provenance(cell=spec.identity, code=spec.code, guessed=("classes", "preprocessing"))
        return Stored(spec, state, content, known, notes, listed_classes(content, spec.classes))
    if (spec := NetworkSpec.from_content(content)).kind == "supernet":
        raise ModelError(
            f"{path} holds a search's supernet, not a trained network. Train its cell first: "
            "give the search's folder to --arch of train.py."
        )
    known = Provenance.from_dict(content["provenance"])
    if operations or "onnx" not in content:
        spec, events = with_operations(spec, state, operations, path, accept_changed_code)
        known = replace(known.after(*events), code=spec.code)
    if arch is not None and not (asked := resolve_arch(arch, operations)).builds(spec):
        raise ModelError(f"{path} holds {spec.name}, not {asked.name}. Leave out --arch.")
    notes = tuple(Caution(f"{path}: {remark}.") for remark in known.remarks())
    listed = content.get("listed_classes")
    return Stored(spec, state, content, known, notes, listed, content.get("onnx"))


def load_network(
    path: str | Path,
    arch: str | None = None,
    operations: str | Path | None = None,
    accept_changed_code: bool = False,
) -> Network:
    """The network in a checkpoint, on the CPU and in evaluation mode.

    `network.preprocess(photo)` gives one input, and `network.classes` labels the outputs.

    `arch` takes what `--arch` does. Only files from other programs need it. `operations` is the
    Python file of a network that has operations of your own, and is imported.
    """
    stored = read_checkpoint(path, arch, operations, accept_changed_code)
    for note in stored.notes:
        if isinstance(note, Caution):
            warnings.warn(note.words, stacklevel=2)
    network = stored.network()
    classes, network.preprocess = stored.description()
    network.classes = stored.labels(classes)
    return network
