"""Reading a network's shape from the tensors of a checkpoint that does not describe itself."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from .arch import Arch, resolve_arch
from .build import build_network
from .catalog import cell_names, first_name
from .errors import ModelError
from .spec import NetworkSpec

State = dict[str, Tensor]


def _darts_shape(state: State) -> NetworkSpec | None:
    """All but the wiring."""
    cifar = "stem.0.weight" in state
    stem = state.get("stem.0.weight" if cifar else "stem0.3.weight")
    cells = {found[1] for key in state if (found := re.match(r"cells\.(\d+)\.", key))}
    if stem is None or not cells or "classifier.weight" not in state:
        return None
    variant = "plain"
    if any(re.search(r"_ops\.\d+\.op\.1\.running_mean$", key) for key in state):
        variant = "pool_bn"
    elif not cifar and "auxiliary_head.features.6.weight" in state:
        variant = "aux_bn"
    return NetworkSpec(
        name="",
        cells=None,
        classes=len(state["classifier.weight"]),
        network="cifar" if cifar else "imagenet",
        init_channels=len(stem) // 3 if cifar else len(stem),
        layers=len(cells),
        auxiliary="auxiliary_head.classifier.weight" in state,
        variant=variant,
        image_size=32 if cifar else 224,
    )


def _spec_for(arch: Arch, shape: NetworkSpec | None, state: State) -> NetworkSpec:
    if arch.cells is not None:
        return replace(shape or NetworkSpec(name="", cells=None), name=arch.name, cells=arch.cells)
    spec = NetworkSpec(kind="torchvision", name=arch.name)
    head = state.get(f"{build_network(spec).head_names()[-1]}.weight")
    return spec if head is None else replace(spec, classes=len(head))


def first_misfit(spec: NetworkSpec, state: State) -> str | None:
    """Old versions of torch kept no batch counters, so those are not compared."""
    with torch.device("meta" if spec.kind == "darts" else "cpu"):
        wanted = build_network(spec).state_dict()
    for key in (key for key in {**wanted, **state} if not key.endswith("num_batches_tracked")):
        if key not in state:
            return f"it lacks {key}"
        if key not in wanted:
            return f"it has an extra {key}"
        if state[key].shape != wanted[key].shape:
            return f"its {key} is {list(state[key].shape)}, not {list(wanted[key].shape)}"
    return None


def _advice(shape: NetworkSpec | None, state: State) -> str:
    if shape is None:
        return "It holds no DARTS network; for a torchvision classifier, give its name (resnet18)."
    archs = map(resolve_arch, dict.fromkeys(map(first_name, cell_names())))
    fitting = [a.name for a in archs if first_misfit(_spec_for(a, shape, state), state) is None]
    if not fitting:
        return "No known cell fits its tensors; give the genotype that it was trained with."
    return f"Known cells that fit its tensors: {', '.join(fitting)}. Other wirings may fit too."


def recognise(path: Path, state: State, arch: str | None) -> NetworkSpec:
    shape = _darts_shape(state)
    if arch is None:
        raise ModelError(
            f"{path} does not record its cell, so name it with --arch. {_advice(shape, state)}"
        )
    spec = _spec_for(resolve_arch(arch), shape, state)
    if misfit := first_misfit(spec, state):
        raise ModelError(
            f"{path} does not fit --arch {spec.name}: {misfit}. {_advice(shape, state)}"
        )
    return spec
