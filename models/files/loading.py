"""Loads a network from a checkpoint or export, written by hvdarts or by another program."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.models.baselines import Baseline
from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError, WarningText
from hvdarts.models.files.class_names import imagenet_names, readable_names
from hvdarts.models.files.conventions import (
    assumed_training_images,
    default_classes_and_preprocessing,
    stored_classes_and_preprocessing,
)
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.onnx_network import OnnxNetwork
from hvdarts.models.files.recognition import first_mismatch, recognise_network
from hvdarts.models.files.storage import is_hvdarts_file
from hvdarts.models.files.timm_weights import resize_timm_weights
from hvdarts.models.files.weights import StateDict, find_weights, listed_classes
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.networks import Network
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec


@dataclass(frozen=True)
class StoredNetwork:
    """A network that has been read from a checkpoint or export, but not yet built.

    Call `build` to get the torch module.
    """

    spec: NetworkSpec
    state: StateDict
    content: dict[str, Any]  # The whole file.
    provenance: Provenance
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.
    listed_classes: list[str] | None = None  # Class names found in another program's file.
    onnx: bytes | None = None  # The model of an ONNX export, whose `state` is empty.

    @property
    def has_class_names(self) -> bool:
        """Whether the network's classes have real names, rather than the defaults "0", "1", ..."""
        return "classes" not in self.provenance.guessed

    def build(self) -> Network:
        """Build the network with the stored weights, in evaluation mode."""
        if self.onnx:
            return OnnxNetwork(self.spec, self.onnx).eval()
        network = build_network(self.spec)
        network.load_state_dict(network.state_dict() | self.state)
        return network.eval()

    def with_image_size(self, size: int) -> "StoredNetwork":
        """Return a copy for images of `size` pixels. timm resamples any position embedding.

        Raise a ModelError if a torchvision or timm model cannot take that size.
        """
        spec, state, before = replace(self.spec, image_size=size), self.state, self.spec.image_size
        if spec.is_baseline and not self.onnx:
            if size != before and first_mismatch(spec, state):
                if spec.kind != "timm":
                    raise ModelError(
                        f"These weights of {spec.name} take only {before} px images. Pass "
                        f"--image-size {before}."
                    )
                state = resize_timm_weights(spec, state, (before, before))
            Baseline(spec).check_image_size()
        return replace(self, spec=spec, state=state)

    def classes_and_preprocessing(self) -> tuple[list[str], Preprocessing]:
        """Return the network's class names and image preprocessing, as stored in its checkpoint.

        If another program wrote the checkpoint, return numbered classes and standard preprocessing.
        """
        if is_hvdarts_file(self.content):
            return stored_classes_and_preprocessing(self.content)
        return default_classes_and_preprocessing(self.spec)

    def labels(self, classes: list[str]) -> list[str]:
        """Return the names to display for the network's `classes`.

        For example, the ImageNet id "n01440764" becomes "tench".
        """
        if self.listed_classes:  # Names from another program's checkpoint replace `classes`.
            return list(readable_names(self.listed_classes))
        # A network with 1,000 unnamed classes is assumed to be an ImageNet classifier.
        unnamed = not self.has_class_names and len(classes) == 1000
        return list(imagenet_names() if unnamed else readable_names(classes))


def attach_operations(
    spec: NetworkSpec,
    state: StateDict,
    operations: str | Path | None,
    source: object,
    accepted: bool,
) -> tuple[NetworkSpec, list[str]]:
    """Add the user's --operations file to a checkpoint's network `spec`. Return (spec, notes).

    If the file was edited after the checkpoint was saved, raise a ModelError. With `accepted`,
    report the edit in the notes instead, provided that the operations still fit the weights in
    `state`.
    """
    stored_file, file = spec.operations, read_operations(operations)
    if stored_file is None:
        if file and file.used_by(spec.cells):
            raise ModelError(
                f"{source} has the built-in operations, not those of {operations}. Leave out "
                "--operations."
            )
        return spec, []
    if file is None:
        raise stored_file.missing_error(source)
    spec = replace(spec, operations=file.used_by(spec.cells))
    changes = file.changes_since(stored_file)
    if not changes:
        return spec, []
    missing = [name for name in stored_file.names if name not in (*file.names, *OPERATIONS)]
    mismatch = None
    if missing:
        mismatch = f"OPS has no {missing[0]}"
    elif state:
        mismatch = first_mismatch(spec, state)
    if mismatch:
        raise ModelError(
            f"{source} does not fit --operations {operations}: {mismatch}. Give the "
            f"{stored_file.name} that it was trained with, whose SHA-256 starts with "
            f"{stored_file.sha256[:8]}."
        )
    return spec, check_code_change(changes, f"--operations {operations}", source, accepted)


def check_code_change(changes: list[str], flag: str, source: object, accepted: bool) -> list[str]:
    """Raise a ModelError if the user edited their Python files after a checkpoint was saved.

    `changes` lists the edited files. With `accepted`, do not raise. Return a list with one message
    that names the edited files, or [] if nothing was edited.
    """
    if changes and not accepted:
        raise ModelError(
            f"{flag} is not the code that {source} was made with: {', '.join(changes)} changed. "
            "Restore the earlier code. If the change is meant, add --accept-changed-code, which "
            "records it (in Python, pass accept_changed_code=True)."
        )
    return [f"code changed: {', '.join(changes)}"] if changes else []


def split_key(name: str | Path) -> tuple[Path, str | None]:
    """Split "FILE:KEY" into (path, key). KEY names a network in a checkpoint that holds several.

    The key is None if `name` has no ":KEY" part, or if the whole of `name` is an existing path.
    """
    file, _, key = str(name).rpartition(":")
    has_key = not os.path.exists(name) and os.path.isfile(file)
    return (Path(file), key) if has_key else (Path(name), None)


def read_checkpoint(
    path: str | Path,
    arch: str | None = None,
    operations: str | Path | None = None,
    accept_changed_code: bool = False,
    allowed_exports: tuple[str, ...] = (),
    image_size: int | None = None,
    needs_classifier: bool = True,
) -> StoredNetwork:
    """Read a network's architecture and weights from a checkpoint or an exported model.

    For a checkpoint that hvdarts did not write, `arch` must name the architecture, and `image_size`
    may give the size that a transformer was built for. A .onnx or .pt2 file is accepted only if
    `allowed_exports` lists its suffix.
    """
    path, key = split_key(path)
    content, exported = read_content(path), path.suffix in (".onnx", ".pt2")
    if exported and path.suffix not in allowed_exports:  # Such files hold no state dict.
        raise ModelError(
            f"{path} is an export for other programs, and holds no weights that this command can "
            "use. Give the run's checkpoint, or a .safetensors export."
        )
    state, notes = ({}, ()) if exported else find_weights(path, content, key)
    if not is_hvdarts_file(content):
        resolved = None if arch is None else resolve_arch(arch, operations)
        spec, state = recognise_network(path, state, resolved, image_size)
        if needs_classifier and not spec.classes:
            raise ModelError(
                f"{path} holds {spec.name} without a classifier layer. Fine-tune it first, with "
                "train.py --init-from."
            )
        listed = listed_classes(content, spec.classes)
        provenance = Provenance(
            trained=assumed_training_images(spec, listed),
            cell=spec.identity,
            code=spec.code,
            guessed=("classes", "preprocessing"),
        )
        return StoredNetwork(spec, state, content, provenance, notes, listed)
    spec = NetworkSpec.from_content(content)
    if spec.kind == "supernet":
        raise ModelError(
            f"{path} holds a search's supernet, not a trained network. Train its cell first: "
            "give the search's folder to --arch of train.py."
        )
    provenance = Provenance.from_dict(content["provenance"])
    if operations or "onnx" not in content:
        spec, events = attach_operations(spec, state, operations, path, accept_changed_code)
        provenance = replace(provenance.with_events(*events), code=spec.code)
    if arch is not None:
        requested = resolve_arch(arch, operations)
        if not requested.matches(spec):
            raise ModelError(f"{path} holds {spec.name}, not {requested.name}. Leave out --arch.")
    notes = tuple(WarningText(f"{path}: {remark}.") for remark in provenance.warnings())
    listed = content.get("listed_classes")
    return StoredNetwork(spec, state, content, provenance, notes, listed, content.get("onnx"))


def load_network(
    path: str | Path,
    arch: str | None = None,
    operations: str | Path | None = None,
    accept_changed_code: bool = False,
) -> Network:
    """Load a network from a checkpoint or .safetensors export, on the CPU and in evaluation mode.

    On the returned network, `preprocess(photo)` turns an image into an input tensor, and `classes`
    lists the label of each output.

    `arch` names the architecture, as `--arch` does. It is needed only for checkpoints from other
    programs. If the network has user-defined operations, `operations` is the path of the Python
    file that defines them. If that file has changed since training, loading fails unless
    `accept_changed_code` is set.
    """
    stored = read_checkpoint(path, arch, operations, accept_changed_code)
    for note in stored.notes:
        if isinstance(note, WarningText):
            warnings.warn(note.text, stacklevel=2)
    network = stored.build()
    classes, network.preprocess = stored.classes_and_preprocessing()
    network.classes = stored.labels(classes)
    return network
