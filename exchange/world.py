"""The World class: the ranks of a job, and the collective operations between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class PendingCollective:
    """A handle to a collective that is running. Calling the handle waits for the result."""

    result: Callable[[], Tensor]
    is_ready: Callable[[], bool] = lambda: True

    def __call__(self) -> Tensor:
        return self.result()


class World:
    """Holds this process's rank and the number of ranks, and runs collectives between them.

    All ranks must call the collectives in the same order. This base class handles the case of a
    single process. Subclasses use Horovod or torch.distributed.
    """

    rank, size, local_rank, local_size = 0, 1, 0, 1
    launched = False  # Whether a launcher started this process. If so, it pipes the output.
    has_nccl = False
    backend = "no Horovod"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def start_sum(self, values: Tensor) -> PendingCollective:
        """Start summing `values` over all ranks, without waiting for the result."""
        return PendingCollective(lambda: values)

    def sum(self, values: Tensor) -> Tensor:
        return self.start_sum(values)()

    def barrier(self) -> None:
        self.sum(torch.zeros(1, dtype=torch.int32))

    def start_concatenate(self, rows: Tensor) -> PendingCollective:
        """Start concatenating every rank's rows in rank order. The ranks' row counts may differ."""
        return PendingCollective(lambda: rows)

    def concatenate(self, rows: Tensor) -> Tensor:
        return self.start_concatenate(rows)()

    def stack(self, vector: Tensor) -> Tensor:
        """All-gather `vector`, and return a new matrix whose row r is rank r's vector."""
        if self.size == 1 or not len(vector):
            return vector.expand(self.size, -1).clone()
        return self.concatenate(vector[None])

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        return value

    def gather(self, value: T) -> list[T]:
        """All-gather `value`: every rank gets the list of all ranks' values, in rank order."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Return the list of all ranks' values on rank 0, and an empty list on the other ranks.

        Use this instead of `gather` for large values.
        """
        return [value]
