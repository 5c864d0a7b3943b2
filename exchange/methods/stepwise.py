"""The exchange methods that send the gradient at every step: `sync` and `pull`."""

import torch

from hvdarts.exchange.base import Outcome, Place, Votes
from hvdarts.exchange.methods.base import Method, Parts
from hvdarts.exchange.methods.codecs import State
from hvdarts.exchange.optimizer import FlatOptimizer, Rates
from hvdarts.utils.draws import Purpose


class Sync(Method):
    """Synchronous training that sends gradients through a codec and merges them with a combiner."""

    def _advance(self, lr_setting: Rates, control: Votes, position: Place) -> Outcome:
        pending_status = self._start_roll_call(control, position)
        received = self.channel.exchange(self.flat.gradient, self._turn(position))
        self._update(self.optimizer, lr_setting, received.combined)
        return self._read_roll_call(pending_status)


class Pull(Method):
    """Workers step on their local gradients, and copy the global weights at random steps (PRLC).

    The global weights are updated from the combined gradient at every step.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.weights, self.own_optimizer = self.flat.weights.clone(), self.optimizer
        self.optimizer = FlatOptimizer(self.flat, parts.settings, self.weights, self.flat.gradient)
        self.since_pull = 0

    def pulls(self, position: Place) -> bool:
        """Return whether this worker copies the global weights at this step, a seeded random
        choice.
        """
        generator = self._turn(position).generator(Purpose.PULL, torch.device("cpu"))
        return bool(torch.rand((), generator=generator) < self.options.pull_prob)

    def _advance(self, lr_setting: Rates, control: Votes, position: Place) -> Outcome:
        pending_status = self._start_roll_call(control, position)
        received = self.channel.exchange(self.flat.gradient, self._turn(position))
        self._update(self.optimizer, lr_setting, received.combined)
        self._update(self.own_optimizer, lr_setting, received.own)
        pulled = self.pulls(position)
        self.gauge.note(staleness=self.since_pull, pull_fraction=float(pulled))
        self.since_pull = 0 if pulled else self.since_pull + 1
        if pulled:
            self.flat.weights.copy_(self.weights)
        return self._read_roll_call(pending_status)

    def finish_epoch(self) -> None:
        self.since_pull = 0
        super().finish_epoch()

    def _private_state(self) -> State:
        return {
            "optimizer": self.own_optimizer.state_dict(),
            "weights": self.flat.to_stored(self.flat.weights),
            "since_pull": self.since_pull,
        }

    def _load_private(self, states: list[State]) -> None:
        state = states[self.world.rank]
        self.own_optimizer.load_state_dict(state["optimizer"])
        self.flat.weights.copy_(self.flat.from_stored(state["weights"]))
        self.since_pull = state["since_pull"]
