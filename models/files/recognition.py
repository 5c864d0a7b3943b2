"""Works out the architecture of a third-party checkpoint from its tensors' names and shapes."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.files.pt_darts import from_pt_darts
from hvdarts.models.files.timm_weights import convert_original_weights
from hvdarts.models.files.weights import StateDict
from hvdarts.models.genotype.arch import ResolvedArch
from hvdarts.models.genotype.catalog import canonical_name, cell_names, named_cells
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import timm_config, timm_preprocessing

_FAIRDARTS_KEY = re.compile(r"cells\.(\d+)\._ops\.(\d+)\.(\d+)\.(\d+)\.(.+)")


def _infer_darts_shape(state: StateDict) -> NetworkSpec | None:
    """Infer a DARTS network's width, depth and other settings from its state dict.

    The returned spec has no genotype. Return None if the state dict is not that of a DARTS network.
    """
    cifar = "stem.0.weight" in state
    stem = state.get("stem.0.weight" if cifar else "stem0.3.weight")
    cells = {match[1] for key in state if (match := re.match(r"cells\.(\d+)\.", key))}
    if stem is None or not cells or "classifier.weight" not in state:
        return None
    variant = "plain"
    if any(re.search(r"_ops(\.\d+)+\.op\.1\.running_mean$", key) for key in state):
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


def _spec_for(arch: ResolvedArch, shape: NetworkSpec | None, state: StateDict) -> NetworkSpec:
    """Return a spec for building the cells of `arch` so that they fit the state dict `state`.

    `shape` gives the network's width, depth and class count.
    """
    shape = shape or NetworkSpec(name="", cells=None)
    spec = replace(shape, name=arch.name, cells=arch.cells, operations=arch.operations)
    if arch.operations and spec.variant == "pool_bn":  # It may be a user-defined BatchNorm.
        fitting = (replace(spec, variant=variant) for variant in ("plain", "aux_bn"))
        return next((other for other in fitting if not first_mismatch(other, state)), spec)
    return spec


def _expected_state_dict(spec: NetworkSpec) -> StateDict:
    """Build a network from `spec` and return its state dict. Only the keys and shapes matter."""
    with torch.device("meta" if spec.kind == "darts" and not spec.operations else "cpu"):
        return build_network(spec).state_dict()


def _convert_fairdarts_keys(spec: NetworkSpec, state: StateDict) -> StateDict:
    """Return a FairDARTS state dict with its keys renamed to those of hvdarts.

    FairDARTS names an edge by its two end nodes (`_ops.TO.FROM.N`), and hvdarts numbers the edges
    (`_ops.INDEX`). If the edges do not fit the genotype in `spec`, return `state` unchanged.
    """
    keys = [match for key in state if (match := _FAIRDARTS_KEY.fullmatch(key))]
    if not keys or spec.cells is None or spec.cells.reduce is None:
        return state
    edges_with_weights = {
        tuple(key.split(".")[1:4:2]) for key in _expected_state_dict(spec) if "._ops." in key
    }
    stored_edges, spec_edges = sorted({tuple(map(int, match.groups()[:4])) for match in keys}), []
    reductions = (spec.layers // 3, 2 * spec.layers // 3)
    for cell in range(spec.layers):
        wiring = spec.cells.reduce if cell in reductions else spec.cells.normal
        ends = [(to, source) for to, node in enumerate(wiring.nodes, 2) for _, source in node]
        spec_edges += sorted(
            (cell, *pair, i)
            for i, pair in enumerate(ends)
            if (str(cell), str(i)) in edges_with_weights
        )
    # FairDARTS may skip a node's number, so edges are matched by their order.
    pairs = dict(zip(stored_edges, spec_edges, strict=False))
    numbers = {(a[0], a[end], b[0], b[end]) for a, b in pairs.items() for end in (1, 2)}
    one_to_one = len(numbers) == len({n[:2] for n in numbers}) == len({n[2:] for n in numbers})
    in_order = all(n[0] == n[2] and (n[1] == n[3] or n[1] > n[3] > 1) for n in numbers)
    if not (len(stored_edges) == len(spec_edges) and one_to_one and in_order):
        return state
    names = {
        key[0]: f"cells.{key[1]}._ops.{pairs[tuple(map(int, key.groups()[:4]))][3]}.{key[5]}"
        for key in keys
    }
    return {names.get(key, key): value for key, value in state.items()}


def first_mismatch(spec: NetworkSpec, state: StateDict) -> str | None:
    """Compare the keys and shapes of a state dict with those of the network that `spec` describes.

    Return a description of the first difference, or None if they match. `num_batches_tracked` is
    ignored, because old versions of torch did not store it.
    """
    expected = _expected_state_dict(spec)
    for key in (key for key in {**expected, **state} if not key.endswith("num_batches_tracked")):
        if key not in state:
            return f"it lacks {key}"
        if key not in expected:
            return f"it has an extra {key}"
        if state[key].shape != expected[key].shape:
            return f"its {key} is {list(state[key].shape)}, not {list(expected[key].shape)}"
    return None


def _arch_hint(shape: NetworkSpec | None, state: StateDict) -> str:
    """Return advice on what to pass as --arch, for a checkpoint whose architecture is unknown.

    If `state` holds the weights of a DARTS network, the advice lists the published genotypes that
    fit them.
    """
    if shape is None:
        return "It holds no DARTS network; give a classifier's name, as in resnet18 or timm/NAME."
    if any(
        re.search(r"^_?(alpha|arch_param)|\.(_ops|dag\.\d+)\.\d+\._ops\.", key) for key in state
    ):
        return "It is a search's supernet: take the genotype from the search's log, and train that."
    named = (
        ResolvedArch(name, named_cells(name))
        for name in dict.fromkeys(map(canonical_name, cell_names()))
    )
    archs = (arch for arch in named if arch.cells and arch.cells.operations <= set(OPERATIONS))
    specs = (_spec_for(arch, shape, state) for arch in archs)
    fitting = [
        s.name for s in specs if first_mismatch(s, _convert_fairdarts_keys(s, state)) is None
    ]
    if not fitting:
        return "No known cell fits its tensors; give the genotype that it was trained with."
    return f"Known cells that fit its tensors: {', '.join(fitting)}. Other wirings may fit too."


def _recognise_baseline(
    path: Path, state: StateDict, arch: ResolvedArch, image_size: int | None
) -> tuple[NetworkSpec, StateDict]:
    """Return the spec and state dict of a torchvision or timm model; see `recognise_network`."""
    is_timm = arch.kind == "timm"
    usual_size = timm_preprocessing(arch.name, for_testing=True).image_size if is_timm else 224
    spec = NetworkSpec(kind=arch.kind, name=arch.name, image_size=usual_size)
    head = state.get(f"{build_network(spec).head_names()[-1]}.weight")
    if head is not None:
        spec = replace(spec, classes=len(head))
    elif is_timm:  # Self-supervised weights have no classifier.
        spec = replace(spec, classes=0)
    # A transformer's position embedding may have been trained for the size that the user gives.
    requested = replace(spec, image_size=image_size or usual_size)
    if requested != spec and not first_mismatch(requested, state):
        return requested, state
    mismatch = first_mismatch(spec, state)
    if not mismatch:
        return spec, state
    if is_timm and state.keys() != _expected_state_dict(spec).keys():
        converted = convert_original_weights(spec, state)
        if converted:
            return converted
    advice = "Give the name of the model that it was saved from."
    if is_timm and timm_config(arch.name).fixed_input_size:
        advice += f" If that was trained at another size than {usual_size} px, pass --image-size."
    if _infer_darts_shape(state):
        advice = _arch_hint(_infer_darts_shape(state), state)
    raise ModelError(f"{path} does not fit --arch {spec.name}: {mismatch}. {advice}")


def recognise_network(
    path: Path, state: StateDict, arch: ResolvedArch | None, image_size: int | None = None
) -> tuple[NetworkSpec, StateDict]:
    """Check that the weights in a third-party checkpoint fit the architecture `arch`.

    Return (network spec, state dict). The spec's width, depth and class count are inferred from the
    weights, and the state dict's keys are renamed to those of hvdarts. Raise a ModelError if `arch`
    is None or does not fit. `image_size` is the value of --image-size, if the user gave one.
    """
    state = from_pt_darts(path, state)
    shape = _infer_darts_shape(state)
    if arch is None:
        raise ModelError(
            f"{path} does not record its cell, so name it with --arch. {_arch_hint(shape, state)}"
        )
    if arch.cells is None:
        return _recognise_baseline(path, state, arch, image_size)
    spec = _spec_for(arch, shape, state)
    renamed = _convert_fairdarts_keys(spec, state)
    mismatch = first_mismatch(spec, renamed)
    if mismatch:
        raise ModelError(
            f"{path} does not fit --arch {spec.name}: {mismatch}. {_arch_hint(shape, state)}"
        )
    return spec, renamed
