"""Saves the layer settings that a user's search method changes, such as a dropout rate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN_TYPES, _NUMPY_TYPES = {type(None), bool, int, float, str}, (np.number, np.bool_)


def is_setting(value: Any) -> bool:
    """Return whether `value` is a number, a string or None, which a checkpoint can hold."""
    return type(value) in _PLAIN_TYPES or isinstance(value, _NUMPY_TYPES)


def transient_buffers(layer: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of `layer` itself that were registered with `persistent=False`."""
    buffers = layer.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name in layer._non_persistent_buffers_set}


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return repr(first) == repr(second)


class LayerSettings:
    """The values of some layers that `nn.Module.state_dict` leaves out.

    They are the attributes that hold numbers or strings, the non-persistent buffers, and each
    parameter's `requires_grad`. A setting's key is "LAYER:ATTRIBUTE".
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.layers = layers
        self._as_built = self._values()

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for path, layer in self.layers.items():
            for name, value in vars(layer).items():
                if is_setting(value) and name != "training":
                    is_numpy = isinstance(value, np.generic)
                    values[f"{path}:{name}"] = value.item() if is_numpy else value
            for name in sorted(layer._non_persistent_buffers_set):
                values[f"{path}:{name}"] = None  # A buffer that is filled later starts as None.
            for name, buffer in transient_buffers(layer).items():
                values[f"{path}:{name}"] = buffer.detach().to("cpu", copy=True)
            for name, parameter in layer.named_parameters(recurse=False):
                values[f"{path}:{name}"] = parameter.requires_grad
        return values

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the settings that have changed since the layers were built."""
        return {
            key: value
            for key, value in self._values().items()
            if key not in self._as_built or not _is_equal(value, self._as_built[key])
        }

    def load_state_dict(self, changed: Mapping[str, Any]) -> None:
        """Apply the `changed` settings, and reset all others to the values they were built with."""
        wanted = self._as_built | dict(changed)
        for key in self.state_dict().keys() | changed.keys():
            path, _, name = key.rpartition(":")
            layer = self.layers.get(path)
            if layer is None:  # The method's file was edited, with --accept-changed-code.
                continue
            current, value = getattr(layer, name, None), wanted.get(key)
            if key not in wanted:
                delattr(layer, name)
            elif isinstance(current, nn.Parameter):
                current.requires_grad_(bool(value))
            elif not isinstance(value, Tensor):
                setattr(layer, name, value)
            elif isinstance(current, Tensor) and current.shape == value.shape:
                current.detach().copy_(value)  # In place, since a CUDA graph may read it.
            else:
                device = current.device if isinstance(current, Tensor) else self._device_of(path)
                layer.register_buffer(name, value.to(device, copy=True), persistent=False)

    def _device_of(self, path: str) -> torch.device:
        """Return the device of a layer's tensors, or else that of the layers around it."""
        while path:
            layer = self.layers.get(path)
            tensor = (
                None if layer is None else next(chain(layer.parameters(), layer.buffers()), None)
            )
            if tensor is not None:
                return tensor.device
            path = path.rpartition(".")[0]
        return torch.device("cpu")

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo any change that a `with` block makes to the settings."""
        changed = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(changed)
