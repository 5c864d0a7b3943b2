"""Finds the state dict in a checkpoint, under whichever keys and prefixes it was saved."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from hvdarts.models.errors import ModelError

StateDict = dict[str, Tensor]
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "network")
_MAX_DEPTH = 20
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# thop's counts of operations, and AveragedModel's count of updates.
_COUNTERS = re.compile(r"(?<![^.])(total_ops|total_params|n_averaged)$")
_AVERAGED_COPY = re.compile(
    r"(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher)(?![a-z])", re.IGNORECASE
)
_NETWORK_PREFIX = re.compile(r"(.*?)(?<![^.])cells\.0\.|((?:\w*(?:model|net|network)\w*\.)+)")


def _module_state_dict(module: Any, visited: set[int], depth: int = 0) -> StateDict:
    """Return the state dict of an `nn.Module` that was saved whole, with `torch.save(model)`.

    `module` was unpickled without its real class, so it has no `state_dict` method. The tensors are
    collected from its attributes instead.
    """
    if id(module) in visited or depth > _MAX_DEPTH:
        return {}
    visited.add(id(module))
    fields = getattr(module, "__dict__", {})
    tensors = fields.get("_parameters", {}) | fields.get("_buffers", {})
    state = {key: value.detach() for key, value in tensors.items() if isinstance(value, Tensor)}
    for name, child in fields.get("_modules", {}).items():
        state |= {
            f"{name}.{k}": v for k, v in _module_state_dict(child, visited, depth + 1).items()
        }
    return state


def _find_state_dicts(value: Any, name: str = "", depth: int = 0) -> dict[str, StateDict]:
    """Search nested dicts for state dicts, and return a mapping from location to state dict.

    A location is the dotted path of keys within `value`, such as "ema.model".
    """
    if not isinstance(value, dict) or depth > 2:
        return {}
    value = _module_state_dict(value, set()) or value
    tensors = {k: v for k, v in value.items() if type(k) is str and isinstance(v, Tensor)}
    state_dicts = {name: tensors} if any(key.endswith(".weight") for key in tensors) else {}
    for key, inner in value.items():
        state_dicts |= _find_state_dicts(inner, f"{name}.{key}".lstrip("."), depth + 1)
    return state_dicts


def _find_networks(content: dict[str, Any]) -> dict[str, StateDict]:
    """Return a mapping from name to state dict for every network in a loaded checkpoint.

    Key prefixes added by wrappers such as DataParallel or Lightning are removed. If one state dict
    holds several networks under different prefixes, each network gets its own entry.
    """
    networks = {}
    for name, state_dict in _find_state_dicts(content).items():
        state = {_WRAPPERS.sub("", k): v for k, v in state_dict.items() if not _COUNTERS.search(k)}
        prefixes = (
            match[1] or match[2] or "" for key in state if (match := _NETWORK_PREFIX.match(key))
        )
        for prefix in dict.fromkeys(prefixes) or [""]:
            unprefixed = {
                k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)
            }
            networks[f"{name}.{prefix}".strip(".")] = unprefixed
    return networks


def find_weights(
    path: Path, content: dict[str, Any], pick: str | None
) -> tuple[StateDict, tuple[str, ...]]:
    """Return the state dict to load from a checkpoint, and any notes for the user about the choice.

    If the file holds several networks, `pick` names the one to take. By default, common keys such
    as "state_dict" are preferred, and averaged copies such as an EMA are skipped. Raise a
    ModelError if the choice is still ambiguous.
    """
    networks = _find_networks(content)
    if not networks:
        raise ModelError(f"{path} holds no weights. Give a checkpoint or a bare state dict.")
    if pick is None:
        names = [name for name in networks if not _AVERAGED_COPY.search(name)] or list(networks)
        usual = ([n for n in names if n.partition(".")[0] == key] for key in _USUAL_KEYS)
        names = next(filter(None, usual), names)
    else:
        names = [pick] if pick in networks else []
    if len(names) != 1:
        problem = "holds several networks" if pick is None else f"has no network {pick}"
        raise ModelError(
            f"{path} {problem}. Add :KEY to the file name, from: {', '.join(list(networks)[:12])}."
        )
    others = [name for name in networks if name != names[0]][:12] if pick is None else []
    note = (
        f"Took the weights under {names[0] or 'no key'}. For the others in {path}, add "
        f"{' or '.join(f':{name}' for name in others)} to the file name."
    )
    return networks[names[0]], (note,) if others else ()


def listed_classes(content: dict[str, Any], count: int) -> list[str] | None:
    """Return the class names that another program's checkpoint lists, in output order.

    They come from `class_to_idx`, `classes` or `class_names`. Return None unless there are exactly
    `count` distinct names.
    """
    indices = content.get("class_to_idx")
    names = content.get("classes", content.get("class_names"))
    if isinstance(indices, dict) and all(type(index) is int for index in indices.values()):
        names = sorted(indices, key=indices.__getitem__)
    if not isinstance(names, list | tuple) or not all(type(name) is str for name in names):
        return None
    return list(names) if len(set(names)) == len(names) == count else None
