"""Schedules that exchange the gradient at every step: `sync` and `pull`."""

import torch

from hvdarts.exchange.base import Outcome, Place, Votes
from hvdarts.exchange.methods.base import Method, Parts
from hvdarts.exchange.methods.codecs import State
from hvdarts.exchange.optimizer import FlatOptimizer, Rates
from hvdarts.utils.draws import Purpose


class Sync(Method):
    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        roll_call = self._start_roll_call(votes, place)
        received = self.channel.exchange(self.flat.gradient, self._turn(place))
        self._update(self.optimizer, rates, received.combined)
        return self._read_roll_call(roll_call)


class Pull(Method):
    """PRLC: workers step on their own gradients, and only now and then take the global weights."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.weights, self.own_optimizer = self.flat.weights.clone(), self.optimizer
        self.optimizer = FlatOptimizer(self.flat, parts.settings, self.weights, self.flat.gradient)
        self.since_pull = 0

    def pulls(self, place: Place) -> bool:
        draws = self._turn(place).generator(Purpose.PULL, torch.device("cpu"))
        return bool(torch.rand((), generator=draws) < self.options.pull_prob)

    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        roll_call = self._start_roll_call(votes, place)
        received = self.channel.exchange(self.flat.gradient, self._turn(place))
        self._update(self.optimizer, rates, received.combined)
        self._update(self.own_optimizer, rates, received.own)
        pulled = self.pulls(place)
        self.gauge.note(staleness=self.since_pull, pull_fraction=float(pulled))
        self.since_pull = 0 if pulled else self.since_pull + 1
        if pulled:
            self.flat.weights.copy_(self.weights)
        return self._read_roll_call(roll_call)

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
        own = states[self.world.rank]
        self.own_optimizer.load_state_dict(own["optimizer"])
        self.flat.weights.copy_(self.flat.from_stored(own["weights"]))
        self.since_pull = own["since_pull"]
