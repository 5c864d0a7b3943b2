"""Stores a network's parameters, gradients and BatchNorm statistics in a few long 1-D tensors.

The all-reduce, gradient clipping and weight update then each take only a few large operations. It
also lets the weights be channels_last: Horovod rejects channels_last tensors, but accepts the 1-D
tensor that holds their data.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# cuDNN reads four floats at a time, and faults on a tensor that starts between them. The gaps
# that this leaves hold zeros, and are never stored.
ALIGNMENT = {"cuda": 4}


@dataclass(frozen=True, order=True)
class ParameterGroup:
    """Identifies an optimizer's parameter group, such as "classifier, with weight decay"."""

    has_decay: bool = True
    is_head: bool = False
    is_bias: bool = False  # Set only if biases have a learning rate of their own.
    is_matrix: bool = False  # Set only for the weights that Muon updates.


def _padded_size(tensor: Tensor) -> int:
    """Return the number of elements in `tensor`, rounded up to the alignment that cuDNN needs."""
    alignment = ALIGNMENT.get(tensor.device.type, 1) if tensor.is_floating_point() else 1
    return tensor.numel() + -tensor.numel() % alignment


def _move_into_buffer(
    tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Copy `tensors` into one new 1-D buffer, and make each a view of its part of the buffer.

    Returns the buffer. The tensors keep their values and strides.
    """
    buffer = torch.zeros(sum(map(_padded_size, tensors)), dtype=dtype, device=device)
    offset = 0
    for tensor in tensors:
        view = buffer.as_strided(tensor.shape, tensor.stride(), offset)
        tensor.data = view.copy_(tensor.detach())
        offset += _padded_size(tensor)
    return buffer


class FlatNetwork:
    """Holds a network's parameters, gradients and BatchNorm statistics, each in one 1-D tensor.

    The constructor turns the network's own tensors into views of these 1-D tensors. `group_of`
    assigns each parameter to an optimizer group, and each group occupies one contiguous slice.
    """

    def __init__(
        self,
        network: nn.Module,
        group_of: Callable[[str, Tensor], ParameterGroup] = lambda *_: ParameterGroup(),
    ) -> None:
        named = list(network.named_parameters())
        self.parameters = [parameter for _, parameter in named]
        self.group_of = [group_of(name, parameter) for name, parameter in named]
        shapes = [
            (len(parameter), parameter[0].numel()) if group.is_matrix else ()
            for parameter, group in zip(self.parameters, self.group_of, strict=True)
        ]
        order = sorted(range(len(named)), key=lambda i: (self.group_of[i], shapes[i]))
        self._matrix_counts = Counter(
            (*shapes[i], _padded_size(self.parameters[i])) for i in order if shapes[i]
        )
        dtype, device = self.parameters[0].dtype, self.parameters[0].device
        self.weights = _move_into_buffer([self.parameters[i] for i in order], dtype, device)
        self.gradient = torch.zeros_like(self.weights)

        self.offsets = [0] * len(named)
        self.spans: dict[ParameterGroup, slice] = {}
        offset = 0
        for i in order:
            self.offsets[i], group = offset, self.group_of[i]
            offset += _padded_size(self.parameters[i])
            start = self.spans[group].start if group in self.spans else self.offsets[i]
            self.spans[group] = slice(start, offset)
        for parameter, gradient in zip(self.parameters, self.views(self.gradient), strict=True):
            parameter.grad = gradient

        # Buffers that checkpoints hold are averaged over the ranks, or counted alike on all.
        stored = set(network.state_dict())
        state = [buffer for name, buffer in network.named_buffers() if name in stored]
        buffers = [buffer for buffer in state if buffer.dtype == dtype]
        counters = [buffer for buffer in state if buffer.dtype == torch.int64 and not buffer.ndim]
        self.statistics = _move_into_buffer(buffers, dtype, device)
        self.counters = _move_into_buffer(counters, torch.int64, device)
        indices = [b.storage_offset() + i for b in buffers for i in range(b.numel())]
        self._statistic_indices = torch.tensor(indices, dtype=torch.int64)

    def views(self, vector: Tensor) -> list[Tensor]:
        """Split `vector`, which has one value per network weight, into one view per parameter.

        `vector` must have the same length and order as `self.weights`. The views have the
        parameters' shapes, and are in the order of `network.parameters()`.
        """
        return [
            vector.as_strided(parameter.shape, parameter.stride(), vector.storage_offset() + offset)
            for parameter, offset in zip(self.parameters, self.offsets, strict=True)
        ]

    def matrix_stacks(self, part: Tensor) -> list[Tensor]:
        """Return views of `part` as matrices × rows × columns, with one view for each shape.

        `part` has one value for each weight of the group with `is_matrix`. A convolution's filter
        is a row, in the order of its memory.
        """
        stacks, offset = [], part.storage_offset()
        for (rows, columns, size), count in self._matrix_counts.items():
            stacks.append(part.as_strided((count, rows, columns), (size, columns, 1), offset))
            offset += count * size
        return stacks

    def to_stored(self, vector: Tensor) -> Tensor:
        """Convert `vector`, which has one value per network weight, to the checkpoint format.

        That format is a 1-D CPU tensor with no padding between parameters. Its element order is the
        same with or without channels_last.
        """
        return torch.cat([view.flatten() for view in self.views(vector.cpu())])

    def from_stored(self, stored: Tensor) -> Tensor:
        """Convert a per-weight vector from a checkpoint to the memory layout of `self.weights`.

        `self.weights` is one 1-D tensor that holds all parameters, with padding between them.
        """
        vector = stored.new_zeros(len(self.weights))
        pieces = stored.split([parameter.numel() for parameter in self.parameters])
        for view, piece in zip(self.views(vector), pieces, strict=True):
            view.copy_(piece.view(view.shape))
        return vector.to(self.weights.device)

    def unpad_statistics(self, statistics: Tensor) -> Tensor:
        """Return a CPU copy of the concatenated BatchNorm statistics, without alignment padding."""
        return statistics.cpu()[self._statistic_indices]

    def pad_statistics(self, row: Tensor) -> Tensor:
        """Return `row`, a vector of all BatchNorm statistics, with zeros inserted as padding.

        The zeros make each layer's statistics start at an aligned address, as cuDNN requires.
        """
        return row.new_zeros(len(self.statistics)).index_copy(0, self._statistic_indices, row)

    def copy_statistics(self) -> tuple[Tensor, Tensor]:
        """Return copies of the BatchNorm running statistics and batch counters."""
        return self.statistics.clone(), self.counters.clone()

    def restore_statistics(self, copy: tuple[Tensor, Tensor]) -> None:
        self.statistics.copy_(copy[0])
        self.counters.copy_(copy[1])
