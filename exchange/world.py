"""The ranks of a job. `World` itself is one process on its own, with no launcher."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Pending:
    """A collective under way. Calling it waits for the result."""

    result: Callable[[], Tensor]
    ready: Callable[[], bool] = lambda: True

    def __call__(self) -> Tensor:
        return self.result()


class World:
    rank, size, local_rank, local_size = 0, 1, 0, 1
    launched = False  # Output then goes through a launcher's pipes.
    has_nccl = False
    backend = "no Horovod"

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def start_sum(self, values: Tensor) -> Pending:
        """Begin adding `values` up over the ranks."""
        return Pending(lambda: values)

    def sum(self, values: Tensor) -> Tensor:
        return self.start_sum(values)()

    def barrier(self) -> None:
        self.sum(torch.zeros(1, dtype=torch.int32))

    def start_concatenate(self, rows: Tensor) -> Pending:
        """Begin collecting every rank's rows, in rank order. Their numbers may differ."""
        return Pending(lambda: rows)

    def concatenate(self, rows: Tensor) -> Tensor:
        return self.start_concatenate(rows)()

    def stack(self, vector: Tensor) -> Tensor:
        """A new tensor with each rank's vector as a row."""
        if self.size == 1 or not len(vector):
            return vector.expand(self.size, -1).clone()
        return self.concatenate(vector[None])

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on rank 0 only. This is for large ones."""
        return [value]
