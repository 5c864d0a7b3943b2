"""Two distributed optimizers that send a gradient at every step (`--exchange sync` and `pull`)."""

import torch

from hvdarts.exchange.base import ControlFlags, UpdateResult, WorkerPosition
from hvdarts.exchange.methods.base import ExchangeMethod, ExchangeParts
from hvdarts.exchange.methods.codecs import CodecState
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting
from hvdarts.utils.rng import Purpose


class SyncExchange(ExchangeMethod):
    """Synchronous data-parallel training with gradient compression or fault-tolerant averaging."""

    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        pending_status = self._start_status_gather(control, position)
        received = self.channel.exchange(self.flat.gradient, self._message_context(position))
        self._update(self.optimizer, lr_setting, received.combined)
        return self._finish_status_gather(pending_status)


class PullExchange(ExchangeMethod):
    """Training in which each worker copies the global weights only at random steps (PRLC).

    The global weights are updated with all workers' mean gradient. Between copies, a worker updates
    its local weights with its own gradient. --pull-prob is the chance of a copy at each step.
    """

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(parts)
        self.weights, self.local_optimizer = self.flat.weights.clone(), self.optimizer
        self.optimizer = FlatOptimizer(self.flat, parts.settings, self.weights, self.flat.gradient)
        self.since_pull = 0

    def should_pull(self, position: WorkerPosition) -> bool:
        """Return whether this worker should now replace its local weights by the shared weights.

        The answer is a seeded random draw, which is True with probability --pull-prob.
        """
        generator = self._message_context(position).generator(Purpose.PULL, torch.device("cpu"))
        return bool(torch.rand((), generator=generator) < self.options.pull_prob)

    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        pending_status = self._start_status_gather(control, position)
        received = self.channel.exchange(self.flat.gradient, self._message_context(position))
        self._update(self.optimizer, lr_setting, received.combined)
        self._update(self.local_optimizer, lr_setting, received.local)
        pulled = self.should_pull(position)
        self.profiler.record(staleness=self.since_pull, pull_fraction=float(pulled))
        self.since_pull = 0 if pulled else self.since_pull + 1
        if pulled:
            self.flat.weights.copy_(self.weights)
        return self._finish_status_gather(pending_status)

    def finish_epoch(self) -> None:
        self.since_pull = 0
        super().finish_epoch()

    def _private_state(self) -> CodecState:
        return {
            "optimizer": self.local_optimizer.state_dict(),
            "weights": self.flat.to_stored(self.flat.weights),
            "since_pull": self.since_pull,
        }

    def _load_private(self, states: list[CodecState]) -> None:
        state = states[self.world.rank]
        self.local_optimizer.load_state_dict(state["optimizer"])
        self.flat.weights.copy_(self.flat.from_stored(state["weights"]))
        self.since_pull = state["since_pull"]
