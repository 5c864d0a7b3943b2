"""The seam between the training loop and the way in which ranks share their updates.

The loop runs forward and backward, and never learns which method is behind this class.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exchange.flat import FlatNetwork
from exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from exchange.world import World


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


class Outcome(NamedTuple):
    applied: bool  # False: something was not finite, and the step left no trace.
    votes: Votes


class Exchange(ABC):
    """Owns the optimizer, the loss scaler and all traffic during an epoch."""

    def __init__(
        self, world: World, flat: FlatNetwork, settings: OptimizerSettings, loss_scaling: bool
    ) -> None:
        self.world, self.flat = world, flat
        self.worker, self.workers = world.rank, world.size  # This rank's share of the data.
        self.optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        self.scaler = torch.amp.GradScaler(flat.weights.device.type, enabled=loss_scaling)
        self.failures = 0  # Non-finite steps in a row that a lower loss scale does not explain.
        self._statistics = flat.copy_statistics()

    def begin_step(self) -> None:
        self.flat.gradient.zero_()
        self._statistics = self.flat.copy_statistics()

    @abstractmethod
    def step(self, rates: Rates, votes: Votes) -> Outcome:
        """Use the gradient that backward left in `flat`, and count the ranks' votes."""

    def _flag_bad_statistics(self) -> None:
        """Running statistics can overflow while the gradient does not; make it show there."""
        self.flat.gradient[:1].add_((self.flat.statistics * 0).sum())

    def _conclude(self, finite: bool) -> None:
        if finite:
            self.failures = 0
        else:
            self.flat.restore_statistics(self._statistics)
            self.failures += self.scaler.get_scale() <= 1
        self.scaler.update()

    def finish_epoch(self) -> None:
        """Give every rank the same weights and BatchNorm statistics."""
        self._share_statistics()

    def _share_statistics(self) -> Tensor:
        """Set the statistics to their mean over the workers, and return each worker's own."""
        rows = self.world.stack(self.flat.statistics.cpu())
        self.flat.statistics.copy_(rows.double().mean(0))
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
        return {"scaler": self.scaler.state_dict(), "failures": self.failures}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes `state_dict` and what `consensus` yielded, after the network was loaded."""
        if state.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])
        self.failures = state.get("failures", 0)
        if len(state.get("statistics", ())) == self.workers:
            self.flat.statistics.copy_(state["statistics"][self.worker])
