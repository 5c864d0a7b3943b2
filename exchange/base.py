"""The seam between the training loop and the way in which ranks share their updates.

The loop runs forward and backward, and never learns which method is behind this class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from hvdarts.exchange.world import World


class Votes(NamedTuple):
    """Wishes that all ranks must act on at the same step. One rank's wish is enough."""

    stop: bool = False
    save: bool = False
    report: bool = False

    def tensor(self) -> Tensor:
        return torch.tensor(self, dtype=torch.int32)

    @classmethod
    def counted(cls, total: Tensor) -> "Votes":
        return cls(*map(bool, total.tolist()))

    def __or__(self, other: "Votes") -> "Votes":
        return Votes(*(own or theirs for own, theirs in zip(self, other, strict=True)))


class Place(NamedTuple):
    """Where this worker is, its present step included."""

    epoch: int = 0  # Epochs finished.
    step: int = 0
    last: bool = False  # It has no further step before the next validation.


class Outcome(NamedTuple):
    applied: bool  # False: something was not finite, and the step left no trace.
    votes: Votes  # Wishes may have to be repeated until the ranks meet and grant them.
    done: bool  # All workers have taken their last step.


class Drift(NamedTuple):
    """How far apart the workers are. Most methods keep them in step."""

    lead: int = 0  # This worker's steps ahead of the slowest, when the ranks last met.
    first_gap: int = 0  # The greatest lead in the checkpoint that they started from.
    held_back: bool = False  # It must `wait` in place of a step.


Measurement = dict[str, Any]


class Exchange(ABC):
    """Owns the optimizer, the loss scaler and all traffic during an epoch."""

    def __init__(
        self, world: World, flat: FlatNetwork, settings: OptimizerSettings, loss_scaling: bool
    ) -> None:
        self.world, self.flat = world, flat
        self.workers = world.size
        self.worker: int | None = world.rank  # This rank's share of the data, if it has one.
        self.weights = flat.weights  # The global ones. A worker's own may differ from them.
        self.optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        self.scaler = torch.amp.GradScaler(flat.weights.device.type, enabled=loss_scaling)
        self.failures = 0  # Non-finite steps in a row that a lower loss scale does not explain.
        self.gradient_norm = 0.0  # Of the last step, before the clip.
        self._statistics = flat.copy_statistics()
        self._gradients = flat.views(flat.gradient)

    def begin_step(self) -> None:
        self.flat.gradient.zero_()
        self._statistics = self.flat.copy_statistics()

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to the step's."""
        statistics, scaled = self.flat.copy_statistics(), self.scaler.scale(loss)
        found = torch.autograd.grad(scaled, self.flat.parameters, materialize_grads=True)
        # A few kernels, where backward() would launch one for each of hundreds of parameters.
        torch._foreach_add_(self._gradients, found)
        self.flat.restore_statistics(statistics)  # Cells that ran again have updated them twice.

    @abstractmethod
    def step(self, rates: Rates, votes: Votes, place: Place = Place()) -> Outcome:
        """Use the gradient that backward left in `flat`, and count the ranks' votes."""

    @property
    def drift(self) -> Drift:
        return Drift()

    def wait(self, votes: Votes, place: Place) -> Outcome:
        """Stay in touch without a step, while slower workers catch up."""
        raise RuntimeError("These workers keep in step, so none can be ahead.")

    def take_measurements(self) -> list[Measurement]:
        """A collective, if this exchange measures: rank 0 gets all rows since the last call."""
        return []

    def discount(self, data_wait: Callable[[], float]) -> None:  # noqa: B027
        """Leave the seconds that `data_wait` counts out of the measurements."""

    def warnings_about(self, rows: list[Measurement]) -> list[str]:
        return []

    def close(self) -> None:  # noqa: B027
        """Release what `start` has opened."""

    def _flag_bad_statistics(self) -> None:
        """Running statistics can overflow while the gradient does not; make it show there."""
        flag = (self.flat.statistics * 0).sum()
        for span in self.flat.spans.values():  # Any of them may be frozen, and so get cleared.
            self.flat.gradient[span.start].add_(flag)

    def _conclude(self, finite: bool, failures: int) -> int:
        """Returns the new count of failures in a row."""
        if not finite:
            self.flat.restore_statistics(self._statistics)
            failures += self.scaler.get_scale() <= 1
        self.scaler.update()
        return 0 if finite else failures

    def finish_epoch(self) -> None:
        """Give every rank the same weights and BatchNorm statistics."""
        self._share_statistics()

    def _share_statistics(self) -> Tensor:
        """Set the statistics to their mean over the workers, and return each worker's own."""
        rows = self.world.stack(self.flat.to_row(self.flat.statistics))[-self.workers :]
        self.flat.statistics.copy_(self.flat.from_row(rows.double().mean(0)))
        return rows

    @contextmanager
    def consensus(self) -> Iterator[dict[str, Any]]:
        """Within this block, every rank's network is the one to score or save.

        It yields what each worker holds apart from that. Afterwards training goes on as if
        nothing had happened.
        """
        own = self.flat.copy_statistics()
        rows = self._share_statistics()
        try:
            yield {} if (rows == rows[0]).all() else {"statistics": rows}
        finally:
            self.flat.restore_statistics(own)

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this together; the result on rank 0 is the one to save."""
        return {"scaler": self.scaler.state_dict(), "failures": self.failures}

    def _load_scaler(self, state: dict[str, Any]) -> None:
        if state.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])

    def moments(self) -> dict[str, Any]:
        """The optimizer's state, as torch's own would write it."""
        return self.optimizer.state_dict()

    def is_finite(self) -> bool:
        moments = (v for own in self.optimizer.inner.state.values() for v in own.values())
        vectors = (self.flat.weights, self.flat.statistics, *moments)
        return all(bool(vector.isfinite().all()) for vector in vectors if vector is not None)

    def start(self, state: dict[str, Any], moments: dict[str, Any] | None = None) -> None:
        """All ranks call this together, once their networks hold the same weights.

        `state` is `state_dict` with what `consensus` yielded; a new run has none.
        """
        if moments:
            self.optimizer.load_state_dict(moments)
        self._start(state)

    def _start(self, state: dict[str, Any]) -> None:
        self._load_scaler(state)
        self.failures = state.get("failures", 0)
        if self.worker is not None and len(state.get("statistics", ())) == self.workers:
            self.flat.statistics.copy_(self.flat.from_row(state["statistics"][self.worker]))
