"""The ranks of a job. `World` itself is one process on its own, with no Horovod."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from exchange.launcher import under_launcher
from utils.errors import UsageError

T = TypeVar("T")


class RankLost(Exception):
    """Another rank has failed, so no collective can finish."""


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

    def distribute(self, optimizer: torch.optim.Optimizer, fp16: bool, predivide: float) -> Any:
        """The optimizer, made ready for `average_gradients` and `step`."""
        return optimizer

    def average_gradients(self, optimizer: Any) -> None:
        """Replace each gradient by its mean over the ranks, in place."""

    def step(self, optimizer: Any) -> None:
        optimizer.step()


def installed_horovod() -> str:
    """What a lone process can say of Horovod, without joining anyone."""
    try:
        from exchange.horovod_world import describe_build
    except UsageError:
        return "no working Horovod (python scripts/install_horovod.py builds it)"
    return describe_build()


def join_world(stall_seconds: float = 600, start_seconds: float = 3600) -> World:
    if not under_launcher():
        return World()
    from exchange.horovod_world import HorovodWorld

    return HorovodWorld(stall_seconds, start_seconds)
