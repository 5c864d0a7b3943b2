"""Adapts a user-defined operation so that it behaves in a cell as it does in plain PyTorch.

The rest of the network uses channels_last tensors, and shares inputs between edges. A user-defined
operation instead gets its own contiguous copy of its input, and keeps contiguous weights. So it may
work in place or call `view`, and torch's channels_last bugs do not affect it.
"""

import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.kernels.channels_last import to_channels_last
from hvdarts.models.ops.operations import OPERATIONS, Operation, UserDefinedForm
from hvdarts.models.ops.seeding import python_and_numpy_seeded, python_and_numpy_state


def describe_error(error: BaseException, file: Path) -> str:
    """Summarise an exception in one line, such as "KeyError: 'x' (line 12)".

    The line number refers to `file`. It is left out if `file` is not in the traceback.
    """
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == file.resolve()]
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {text}" + (f" (line {lines[-1]})" if lines else "")


class UserModuleMixin(nn.Module):
    """A mixin that wraps the `forward` of a user-defined operation, to make it safe in a cell.

    The operation gets a contiguous copy of its input. Its output is validated and converted to
    channels_last. A wrapper module could do the same, but would change the state-dict keys.
    """

    _edge_of_cell: tuple[str, Path, int]  # The operation's name, its file and the stride.
    _checked_inputs: set[tuple[Any, ...]]
    _user_class: type[nn.Module]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # pickle cannot look up a class that was made at run time, so it stores the user's class.
        return _new_user_module, (self._user_class,), self.__getstate__()

    def forward(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        if torch.compiler.is_compiling() or (self.training, *x.shape[1:]) in self._checked_inputs:
            return to_channels_last(super().forward(x))
        return to_channels_last(self._checked_forward(x))

    def _checked_forward(self, x: Tensor) -> Tensor:
        """Run a user-defined operation's `forward`, check its behaviour, and return its output.

        Raise a ModelError if the output has the wrong shape, dtype or device. Also raise it if the
        operation uses Python's or NumPy's random generator, or assigns a new tensor to a buffer.
        """
        # This runs on the first real input of each size, so the operation need not support others.
        (name, file, stride), shape = self._edge_of_cell, list(x.shape)
        expected = [*shape[:2], *(-(-side // stride) for side in shape[2:])]
        where = f"--operations {file}: {name}, at stride {stride} on an input of {shape},"
        random_state, buffers = python_and_numpy_state(), dict(self.named_buffers())
        try:
            result = super().forward(x)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            odd = stride == 2 and shape[2] % 2
            fix = ", or choose an --image-size that keeps the maps even" if odd else ""
            raise ModelError(
                f"{where} raises {describe_error(error, file)}. Correct it{fix}."
            ) from None
        actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        if actual != expected:
            raise ModelError(
                f"{where} gives {actual}, not a tensor of {expected}. It must keep the channels, "
                "and divide height and width by the stride, rounding up."
            )
        device, allowed_dtypes = x.device.type, {x.dtype, torch.float32}
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            allowed_dtypes.add(torch.get_autocast_dtype(device))
        if result.dtype not in allowed_dtypes or (result.device, result.layout) != (
            x.device,
            x.layout,
        ):
            sparse = "sparse " if result.layout != x.layout else ""
            raise ModelError(
                f"{where} gives {sparse}{result.dtype} on {result.device} for {x.dtype} on "
                f"{x.device}. It must give a tensor like its input: end it with "
                f"{'.to_dense()' if sparse else ''}.to(x)."
            )
        if random_state != python_and_numpy_state():
            raise ModelError(
                f"{where} draws from the generator of Python or NumPy, which neither a resumed "
                "run nor a CUDA graph repeats. Draw with torch, on the input's device."
            )
        stored = self.state_dict()
        for key, buffer in self.named_buffers():
            if key in stored and buffers.get(key) is not buffer:
                raise ModelError(
                    f"{where} replaces its buffer {key}, which the ranks then cannot share. "
                    f"Change it in place: self.{key}.copy_(...)."
                )
        self._checked_inputs.add((self.training, *shape[1:]))
        return result


def _with_mixin(user_class: type[nn.Module]) -> Any:
    """Return a new class that inherits from both `UserModuleMixin` and `user_class`.

    The new class has the same `__name__` as `user_class`.
    """
    return type(user_class.__name__, (UserModuleMixin, user_class), {"_user_class": user_class})


def _new_user_module(user_class: type[nn.Module]) -> nn.Module:
    """Create an uninitialised user-defined module, for pickle or deepcopy to fill in."""
    cls = _with_mixin(user_class)
    return cls.__new__(cls)


def _prepare_tensors(module: nn.Module) -> None:
    """Turn a module's frozen parameters into buffers, and make all its tensors contiguous.

    Raise a TypeError if the module has a lazy layer.
    """
    # hvdarts's optimizer assumes that every parameter is trainable and has no gaps in memory.
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if isinstance(parameter, nn.UninitializedParameter):
                raise TypeError("a lazy layer has no weights yet, so give it its channels")
            if not parameter.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, parameter.data)
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.contiguous()


def _call_seeded(make: Callable[..., Any], *args: Any) -> Any:
    """Call `make`, with Python's and NumPy's generators seeded from the state of torch's."""
    with python_and_numpy_seeded(zlib.crc32(torch.get_rng_state().numpy().tobytes())):
        before, module = python_and_numpy_state(), make(*args)
        if python_and_numpy_state() != before:
            torch.rand(())  # So that the next operation gets other numbers.
    return module


def wrap_user_operation(name: str, make: Callable[[int, int, bool], Any], file: Path) -> Operation:
    """Return an `Operation` for the user-defined operation `name`, so that cells can build it.

    `make(channels, stride, affine)` is the user's function that creates the module. `file` is the
    user's Python file, which error messages name.
    """

    def build(channels: int, stride: int, affine: bool) -> nn.Module:
        try:
            module = _call_seeded(make, channels, stride, affine)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it gives a {type(module).__name__}")
            _prepare_tensors(module)
            if not isinstance(module, UserModuleMixin):
                module.__class__ = _with_mixin(type(module))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise ModelError(
                f"--operations {file}: OPS[{name!r}]({channels}, {stride}, {affine}) fails with "
                f"{describe_error(error, file)}. It must take (C, stride, affine) and give an "
                "nn.Module."
            ) from None
        vars(module).update(_edge_of_cell=(name, file, stride), _checked_inputs=set())
        return module

    # A replacement for a built-in pool gets the same BatchNorm after it, unless it has any state.
    pool = name in OPERATIONS and OPERATIONS[name].is_pool and not build(2, 1, True).state_dict()
    return Operation(build, UserDefinedForm(pool))


def user_defined_modules(network: nn.Module) -> set[nn.Module]:
    """Return the user-defined operations in a network, together with all of their submodules."""
    return {
        layer
        for op in network.modules()
        if isinstance(op, UserModuleMixin)
        for layer in op.modules()
    }
