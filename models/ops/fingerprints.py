"""Records the values that a user's objects hold, to find changes that no checkpoint would save."""

import functools
import hashlib
import inspect
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from hvdarts.models.ops.importing import is_user_module

Fingerprints = dict[str, list[Any]]  # For each variable's name, a summary of what it holds.
Parts = list[tuple[str, Any]]  # The objects inside another object, each with its variable's name.

CACHE_SUFFIX = " (cached)"  # Ends the name of an attribute that a `cached_property` has filled in.
_ATOMS = (type(None), int, float, complex, str, bytes, np.generic)
# Objects of these packages write logs and plots. They change, but hold nothing that a run reads.
_OUTPUT_PACKAGES = (
    "_csv.", "_io.", "csv.", "logging.", "matplotlib.", "mlflow.", "rich.", "tensorboardX.",
    "torch.utils.tensorboard.", "tqdm.", "wandb.",
)  # fmt: skip
_HOOK_DICTS = {name for name in vars(nn.Module()) if "_hooks" in name}


def digest(value: Any) -> bytes:
    """Return a hash of a tensor's or array's contents, or of any other value's `repr`."""
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        content = dense.view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        content = value.tobytes()
    else:
        content = repr(value).encode()
    return hashlib.blake2b(content, digest_size=8).digest()


def _variables(prefix: str, namespace: Mapping[str, Any]) -> Parts:
    """Return the variables of a module or class, without Python's own, such as `__builtins__`."""
    return [
        (prefix + name, value)
        for name, value in namespace.items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    ]


def _function_parts(name: str, function: FunctionType) -> Parts:
    """Return a function's defaults, attributes, closure variables and global variables."""
    if not is_user_module(function.__globals__.get("__name__")):
        return [(name, getattr(function, "__wrapped__", None))]  # A library's decorator.
    defaults = f"a default argument of {function.__name__}"
    parts: Parts = [(defaults, function.__defaults__), (defaults, function.__kwdefaults__)]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for variable, cell in cells:
        with suppress(ValueError):  # The variable has no value yet.
            parts.append((variable, cell.cell_contents))
    parts += [(f"{function.__name__}.{key}", value) for key, value in vars(function).items()]
    return [*parts, (name, function.__globals__)]


def _recomputed_tensor(hook: object) -> str | None:
    """Return the name of the tensor that one of torch's hooks sets before each forward pass."""
    if isinstance(hook, BasePruningMethod):
        return hook._tensor_name
    return hook.name if isinstance(hook, SpectralNorm | WeightNorm) else None


def layer_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return a layer's attributes, except those that torch computes from its state dict.

    Hooks are listed without their keys, which count the hooks of the whole process.
    """
    recomputed = set(map(_recomputed_tensor, layer._forward_pre_hooks.values()))
    if isinstance(layer, nn.RNNBase):
        recomputed |= {"_flat_weights", "_flat_weight_refs"}
    attributes = {}
    for name, value in vars(layer).items():
        if name not in _HOOK_DICTS and name not in recomputed:
            attributes[name] = value
        elif name in _HOOK_DICTS and value:
            attributes[name] = [hook for hook in value.values() if not _recomputed_tensor(hook)]
    return attributes


def attribute_parts(name: str, instance: object) -> Parts:
    """Return the attributes of `instance`, which is called `name`."""
    attributes = layer_attributes(instance) if isinstance(instance, nn.Module) else vars(instance)
    parts = []
    for key, value in attributes.items():
        descriptor = inspect.getattr_static(type(instance), key, None)
        is_cache = isinstance(
            descriptor, functools.cached_property | torch.distributions.utils.lazy_property
        )
        parts.append((f"{name}.{key}{CACHE_SUFFIX if is_cache else ''}", value))
    return parts


def _instance_parts(name: str, instance: Any) -> Parts:
    """Return an object's class, and the state that pickle would store for it."""
    cls = type(instance)
    if f"{cls.__module__}.".startswith(_OUTPUT_PACKAGES) or cls is RemovableHandle:
        return []
    if isinstance(instance, nn.Module):
        return [(name, cls), *attribute_parts(name, instance)]
    attributes = getattr(instance, "__dict__", None)
    parts = attribute_parts(name, instance) if isinstance(attributes, dict) else []
    with suppress(Exception):  # Pickle refuses some objects, such as locks.
        reduced = instance.__reduce_ex__(4)
        for piece in () if isinstance(reduced, str) else reduced[1:3]:
            # The attributes are listed already, under their own names.
            is_listed = isinstance(piece, dict) and piece.keys() == (attributes or {}).keys()
            if piece is not None and not is_listed:
                parts.append((name, piece))
    return [(name, cls), *parts]


def _parts(name: str, value: Any) -> Parts:
    """Return the objects that `value`, which is called `name`, holds."""
    if isinstance(value, Tensor | np.ndarray):
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object
        return [(name, value.tolist() if holds_objects else digest(value))]
    if isinstance(value, ModuleType):
        return [(name, vars(value))] if is_user_module(value.__name__) else []
    if isinstance(value, dict):
        if "__builtins__" in value or "__spec__" in value:  # A module's global variables.
            return _variables("", value)
        return [(name, item) for pair in value.items() for item in pair]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(name, item) for item in value]
    if isinstance(value, type):
        if not is_user_module(value.__module__):
            return []
        return [(name, value.__bases__), *_variables(f"{value.__name__}.", vars(value))]
    if isinstance(value, FunctionType):
        return _function_parts(name, value)
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    if isinstance(value, property):
        return [(name, value.fget)]
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return [(name, frame and (frame.f_lasti, *frame.f_locals.values()))]
    return _instance_parts(name, value)


def fingerprints(variables: Mapping[str, Any], ignored: Iterable[object] = ()) -> Fingerprints:
    """Return a summary of `variables`, and of every value that they lead to.

    That covers containers, attributes, closures, random generators, and the classes and global
    variables of the user's files. It leaves out the objects in `ignored`, the global random
    generators, and what `functools.cache` holds.
    """
    global_generators = inspect.getattr_static(random, "_inst"), vars(np.random.mtrand)["_rand"]
    # Each object is kept alive here, so that no later object gets the same id.
    seen = {id(value): ("", value) for value in (*ignored, *global_generators)}
    summaries: Fingerprints = defaultdict(list)
    pending = deque(variables.items())
    while pending:
        name, value = pending.popleft()
        if isinstance(value, _ATOMS):
            summaries[name].append(repr(value))  # Unlike NaN, its text equals itself.
        elif id(value) in seen:
            summaries[name].append(("the same as", seen[id(value)][0]))
        else:
            if not isinstance(value, tuple):
                seen[id(value)] = name, value
            summaries[name].append(type(value).__name__)
            pending.extend(_parts(name, value))
    return dict(summaries)


def first_difference(before: Fingerprints, after: Fingerprints) -> str | None:
    """Return the name of a variable that differs, or None. A newly filled cache does not count."""
    new_caches = tuple(name for name in after if name.endswith(CACHE_SUFFIX) and name not in before)
    for name in before | after:
        if before.get(name) != after.get(name) and not name.startswith(new_caches):
            return name.replace(CACHE_SUFFIX, "")
    return None
