"""Defines `Exchange`, the distributed optimizer interface that the training loop calls.

The interface hides how the ranks combine their updates: by all-reduce, local SGD or a parameter
server.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from hvdarts.exchange.world import World


class ControlFlags(NamedTuple):
    """Three flags that ask the training loop to stop, save a checkpoint or log its progress.

    All ranks must act on a flag at the same step, so the flags are ORed across the ranks.
    """

    stop: bool = False
    save: bool = False
    report: bool = False

    def to_tensor(self) -> Tensor:
        return torch.tensor(self, dtype=torch.int32)

    @classmethod
    def from_sum(cls, total: Tensor) -> "ControlFlags":
        """Build the flags (stop, save, report) from `total`, their sum over all ranks.

        A flag is true in the result if at least one rank set it.
        """
        return cls(*map(bool, total.tolist()))

    def __or__(self, other: "ControlFlags") -> "ControlFlags":
        return ControlFlags(*(ours or theirs for ours, theirs in zip(self, other, strict=True)))


class WorkerPosition(NamedTuple):
    """How far one training rank has got: its finished epochs and its current step."""

    epoch: int = 0  # Epochs finished.
    step: int = 0
    is_last: bool = False  # The worker has no further step before the next validation.
    is_provisional: bool = False  # Only --max-steps asks for that validation.


class UpdateResult(NamedTuple):
    """The outcome of one optimizer step, which tells the training loop what to do next."""

    applied: bool  # False if a value was not finite, so that the step was skipped.
    control: ControlFlags  # The agreed flags. A rank repeats its request until it appears here.
    done: bool  # All workers have taken their last step before validation.


class WorkerDrift(NamedTuple):
    """How many steps this rank is ahead of the slowest rank, and whether it must wait to continue.

    In synchronous training, no rank is ever ahead.
    """

    lead: int = 0  # As of the last time that the ranks communicated.
    initial_gap: int = (
        0  # The largest lead of any worker in the checkpoint that the launch resumed.
    )
    must_wait: bool = False  # The worker is too far ahead, and must call `wait` instead of `step`.


Measurement = dict[str, Any]  # A row of exchange.jsonl.


class Exchange(ABC):
    """A distributed optimizer: it combines the ranks' gradients or weights and updates the network.

    It owns the torch optimizer, the loss scaler and all communication during an epoch. A "worker"
    is a rank that trains on data, which is every rank except a parameter server.
    """

    def __init__(
        self, world: World, flat: FlatNetwork, settings: OptimizerSettings, loss_scaling: bool
    ) -> None:
        self.world, self.flat = world, flat
        self.workers = world.size
        self.worker: int | None = world.rank  # None on a parameter server.
        self.weights = flat.weights  # The global weights. A worker's local ones may differ.
        self.optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        self.scaler = torch.amp.GradScaler(flat.weights.device.type, enabled=loss_scaling)
        self.failures = 0  # Non-finite steps in a row that a lower loss scale does not explain.
        self.gradient_norm = 0.0  # Of the last step, before the clip.
        self._statistics_backup = flat.copy_statistics()
        self._gradient_views = flat.views(flat.gradient)

    def begin_step(self) -> None:
        """Start a training step: zero the gradient, and back up the BatchNorm statistics.

        The backup is restored if the step is later skipped because its gradient is not finite.
        """
        self.flat.gradient.zero_()
        self._statistics_backup = self.flat.copy_statistics()

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss`, and add the result to the gradient accumulated in this step."""
        statistics, scaled = self.flat.copy_statistics(), self.scaler.scale(loss)
        trained = [i for i, parameter in enumerate(self.flat.parameters) if parameter.requires_grad]
        parameters = [self.flat.parameters[i] for i in trained]
        gradients = torch.autograd.grad(scaled, parameters, materialize_grads=True)
        # A few kernels, where backward() would launch one for each of hundreds of parameters.
        torch._foreach_add_([self._gradient_views[i] for i in trained], gradients)
        # Gradient checkpointing runs cells again, which updates their statistics a second time.
        self.flat.restore_statistics(statistics)

    @abstractmethod
    def step(
        self,
        lr_setting: LrSetting,
        control: ControlFlags,
        position: WorkerPosition = WorkerPosition(),
    ) -> UpdateResult:
        """Update the weights from the accumulated gradient, together with the other ranks.

        `control` holds this rank's requests to stop, save or report progress. The result holds the
        requests that all ranks have agreed to act on.
        """

    @property
    def steps_per_round(self) -> int:
        """The steps between two exchanges. A pause between exchanges would change the weights."""
        return 1

    @property
    def drift(self) -> WorkerDrift:
        return WorkerDrift()

    def wait(self, control: ControlFlags, position: WorkerPosition) -> UpdateResult:
        """Communicate with the other ranks without sending a gradient or training.

        A rank that is too far ahead calls this instead of `step`. The result says whether any rank
        asks to stop, save or log progress.
        """
        raise RuntimeError("This exchange is synchronous, so no worker ever waits for the others.")

    def take_measurements(self) -> list[Measurement]:
        """Return the per-step timings and byte counts recorded since this method was last called.

        All ranks must call this, and rank 0 receives every rank's measurements. This base class
        records none, so it returns an empty list.
        """
        return []

    def exclude_data_wait(self, data_wait: Callable[[], float]) -> None:  # noqa: B027
        """Exclude the time spent waiting for batches from the measured step times.

        `data_wait` returns the total seconds waited so far. This base class measures nothing, so it
        ignores the call.
        """

    def measurement_warnings(self, rows: list[Measurement]) -> list[str]:
        """Return a warning for each step in which a rank replaced NaN or infinity by zeros.

        `rows` holds the measurements of each rank and step. This base class returns no warnings.
        """
        return []

    def close(self) -> None:  # noqa: B027
        """Close any extra connections between the ranks, such as those to a parameter server."""

    def _propagate_nonfinite_statistics(self) -> None:
        """Put NaN into the gradient if any BatchNorm running statistic is not finite.

        The NaN makes the optimizer skip this step.
        """
        zero_or_nan = (self.flat.statistics * 0).sum()
        for span in self.flat.spans.values():  # Every group: a frozen one's gradient is zeroed.
            self.flat.gradient[span.start].add_(zero_or_nan)

    def _update_scaler(self, finite: bool, failures: int) -> int:
        """Update the AMP loss scale, and return the new count of consecutive failed steps.

        If the gradient was not finite, this step's changes to the BatchNorm statistics are undone.
        """
        if not finite:
            self.flat.restore_statistics(self._statistics_backup)
            # Above a scale of 1, the scale itself may have caused the overflow.
            failures += self.scaler.get_scale() <= 1
        self.scaler.update()
        return 0 if finite else failures

    def finish_epoch(self) -> None:
        """At the end of an epoch, give every rank the same weights and BatchNorm statistics."""
        self._average_statistics()

    def _average_statistics(self) -> Tensor:
        """Replace the BatchNorm statistics by their mean over the training ranks.

        Returns a matrix of the statistics before the averaging, with one row per training rank.
        """
        rows = self.world.stack(self.flat.unpad_statistics(self.flat.statistics))[-self.workers :]
        self.flat.statistics.copy_(self.flat.pad_statistics(rows.double().mean(0)))
        return rows

    @contextmanager
    def consensus(self) -> Iterator[dict[str, Any]]:
        """Give every rank the same weights and BatchNorm statistics within a `with` block.

        Yields a dict for the checkpoint. If the ranks' BatchNorm statistics differed before the
        block, the dict holds every rank's original statistics.
        """
        local_statistics = self.flat.copy_statistics()
        rows = self._average_statistics()
        try:
            yield {} if (rows == rows[0]).all() else {"statistics": rows}
        finally:
            self.flat.restore_statistics(local_statistics)

    def state_dict(self) -> dict[str, Any]:
        """Return the AMP loss scaler's state and the count of non-finite steps, for a checkpoint.

        All ranks must call this, since subclasses gather further state on rank 0.
        """
        return {"scaler": self.scaler.state_dict(), "failures": self.failures}

    def _load_scaler(self, state: dict[str, Any]) -> None:
        if state.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])

    def optimizer_state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state in the format of `torch.optim.Optimizer.state_dict`."""
        return self.optimizer.state_dict()

    def is_finite(self) -> bool:
        """Return whether the weights, BatchNorm statistics and optimizer state are all finite."""
        moments = (
            value for state in self.optimizer.inner.state.values() for value in state.values()
        )
        vectors = (self.flat.weights, self.flat.statistics, *moments)
        return all(bool(vector.isfinite().all()) for vector in vectors if vector is not None)

    def start(self, state: dict[str, Any], optimizer_state: dict[str, Any] | None = None) -> None:
        """Prepare for the first training step, and restore any state loaded from a checkpoint.

        `state` is empty for a new run. All ranks must call this, and must already hold the same
        weights.
        """
        if optimizer_state:
            self.optimizer.load_state_dict(optimizer_state)
        self._start(state)  # On resuming, `state` merges the dicts of `state_dict` and `consensus`.

    def adopt_weights(self) -> None:  # noqa: B027
        """Take the network's weights as the starting point. They must be equal on all ranks.

        Call this before the first step, after changing the weights by other means.
        """

    def _start(self, state: dict[str, Any]) -> None:
        self._load_scaler(state)
        self.failures = state.get("failures", 0)
        if self.worker is not None and len(state.get("statistics", ())) == self.workers:
            self.flat.statistics.copy_(self.flat.pad_statistics(state["statistics"][self.worker]))
