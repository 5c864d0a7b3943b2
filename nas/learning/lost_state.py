"""Finds the changes that a user's search method makes and that no checkpoint would save."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from hvdarts.models.ops.fingerprints import (
    Fingerprints,
    attribute_parts,
    fingerprints,
    first_difference,
    layer_attributes,
)
from hvdarts.models.ops.user_operation import user_defined_modules
from hvdarts.nas.learning.layer_settings import is_setting, transient_buffers
from hvdarts.nas.method import Method


def layers_of(method: Method, supernet: nn.Module) -> dict[str, nn.Module]:
    """Return the layers of the supernet, and those in the attributes of `method`, by path.

    A layer that should follow a candidate is missing from the supernet if the candidate is pruned.
    """
    layers = dict(supernet.named_modules(prefix="supernet"))
    known = set(layers.values())
    for name, value in vars(method).items():
        held = {f"self.{name}": value}
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            held = {f"self.{name}[{i}]": item for i, item in enumerate(items)}
        for path, item in held.items():
            if isinstance(item, nn.Module):
                layers |= item.named_modules(known, prefix=path)
    return layers


def _unsaved_attributes(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return the attributes of `layers` that are not settings, by their full names."""
    unsaved = {}
    for path, layer in layers.items():
        attributes = layer_attributes(layer)
        transient = attributes.pop("_non_persistent_buffers_set")
        attributes["_buffers"] = {k: v for k, v in layer._buffers.items() if k not in transient}
        for name, value in attributes.items():
            is_empty = isinstance(value, dict | set) and not value
            if not (is_empty or is_setting(value)):
                unsaved[f"{path}.{name}"] = value
    return unsaved


class LostStateFinder:
    """Watches everything that a search method can reach, except what a checkpoint saves.

    A checkpoint saves the method's `state()`, the supernet's state dict and the layers' settings.
    """

    def __init__(self, method: Method, supernet: nn.Module) -> None:
        self._method, self._supernet = method, supernet
        self._layers = layers = layers_of(method, supernet)
        self._method_layers = {path: layers[path] for path in layers if path.startswith("self.")}
        operations = user_defined_modules(supernet)  # These have a check of their own.
        self._supernet_layers = {
            path: layer
            for path, layer in layers.items()
            if path not in self._method_layers and layer not in operations
        }
        self._saved_when_built = self._saved_objects()
        self._in_method = self._method_fingerprints()
        self._in_supernet = self._supernet_fingerprints()

    def _saved_objects(self) -> list[object]:
        method, state = self._method, vars(self._method)["_state"]
        saved = [
            method,
            method.options,
            method.space,
            vars(method)["_logged_metrics"],
            state,
            *state.values(),
        ]
        saved += [*self._layers.values(), *self._supernet.parameters(), *self._supernet.buffers()]
        for layer in self._method_layers.values():
            saved += transient_buffers(layer).values()
        return saved

    def _method_fingerprints(self) -> Fingerprints:
        variables = dict(attribute_parts("self", self._method)) | {"its class": type(self._method)}
        variables |= _unsaved_attributes(self._method_layers)
        return fingerprints(variables, self._saved_when_built)

    def _supernet_fingerprints(self) -> Fingerprints:
        # Moving the supernet to a GPU replaces its buffers, so they are listed anew.
        return fingerprints(_unsaved_attributes(self._supernet_layers), self._saved_objects())

    def change_in_method(self) -> str | None:
        """Return the name of a changed variable of the method or its files, or None."""
        # The new fingerprints are kept, so that a cache may be filled once but not changed.
        before, self._in_method = self._in_method, self._method_fingerprints()
        return first_difference(before, self._in_method)

    def change_in_supernet(self) -> str | None:
        """Return the name of a changed attribute of the supernet's layers, or None."""
        before, self._in_supernet = self._in_supernet, self._supernet_fingerprints()
        return first_difference(before, self._in_supernet)
