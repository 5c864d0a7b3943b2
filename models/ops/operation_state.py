"""Checks that a checkpoint holds everything that a user-defined operation depends on."""

import torch
from torch import nn

from hvdarts.models.errors import ModelError
from hvdarts.models.ops.fingerprints import Fingerprints, fingerprints, first_difference
from hvdarts.models.ops.operations import Operation
from hvdarts.models.ops.seeding import seeded
from hvdarts.models.ops.user_file import OperationsFile, all_operations
from hvdarts.models.ops.user_operation import UserModuleMixin


def _unsaved_values(module: nn.Module) -> Fingerprints:
    return fingerprints({"self": module}, ignored=module.state_dict(keep_vars=True).values())


def _find_problem(operation: Operation, stride: int, shape: tuple[int, ...]) -> str | None:
    """Return why a checkpoint could not restore `operation`, or None. `shape` is one input's."""
    modules = []
    for seed in (0, 1):
        with seeded(seed):
            modules.append(operation.build(shape[0], stride, True))
    name = first_difference(*map(_unsaved_values, modules))
    if name:
        return (
            f"gives {name} another value each time it is built, and a checkpoint does not save "
            "that value. Keep it in a buffer: self.register_buffer(...)."
        )
    after_calls = []  # The first call may fill a cache, so only the second must change nothing.
    for _ in range(2):
        # Once seeded, the forward pass's own check also notices `np.random.default_rng()`.
        with seeded(0), torch.no_grad():
            modules[0](torch.randn(2, *shape))
        after_calls.append(_unsaved_values(modules[0]))
    name = first_difference(*after_calls)
    return name and (
        f"changes {name} in each forward pass, which a resume would lose. Keep such state in a "
        "buffer, and draw random numbers from torch's global generator."
    )


def check_resumable(file: OperationsFile, network: nn.Module) -> None:
    """Raise a ModelError if a user-defined operation has state that no checkpoint would save.

    `network` must have run a forward pass, which records the size of each operation's input.
    """
    inputs = {
        (layer._edge_of_cell[0], layer._edge_of_cell[2]): shape[1:]
        for layer in network.modules()
        if isinstance(layer, UserModuleMixin)
        for shape in layer._checked_inputs
    }
    operations = all_operations(file)
    for (name, stride), shape in inputs.items():
        problem = _find_problem(operations[name], stride, shape)
        if problem:
            raise ModelError(f"--operations {file.path}: {name} {problem}")
