"""Schedules whose workers take several steps alone and exchange the change in their weights."""

from typing import Any

from torch import Tensor

from hvdarts.exchange.base import Outcome, Place, Votes
from hvdarts.exchange.methods.base import Method, Parts
from hvdarts.exchange.methods.channel import Transfer
from hvdarts.exchange.methods.codecs import State
from hvdarts.exchange.optimizer import Rates
from hvdarts.exchange.world import Pending
from hvdarts.utils.options import value_at

ALONE = Outcome(True, Votes(), False)  # The ranks have not met.


class Local(Method):
    """K-AVG."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.weights = self.flat.weights.clone()
        self.steps = 0  # In this round.

    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        self._update(self.optimizer, rates)
        self.steps += 1
        if not (self._round_over() or place.last):
            return ALONE
        self.gauge.note(local_steps=self.steps)
        self.steps = 0
        return self._end_round(votes, place)

    def _round_over(self) -> bool:
        return self.steps >= self.options.local_steps

    def _end_round(self, votes: Votes, place: Place) -> Outcome:
        roll_call = self._start_roll_call(votes, place)
        change = self.weights - self.flat.weights
        self.weights -= self.channel.exchange(change, self._turn(place)).combined
        self.flat.weights.copy_(self.weights)
        return self._read_roll_call(roll_call)

    def _private_state(self) -> State:
        return super()._private_state() | {"optimizer": self.optimizer.state_dict()}

    def _load_private(self, states: list[State]) -> None:
        super()._load_private(states)
        self.optimizer.load_state_dict(states[self.world.rank]["optimizer"])


class Overlap(Local):
    """OSP and LOSP: a round's exchange runs during the next round. So do its votes."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.round_start = self.flat.weights.clone()
        self._under_way: tuple[Transfer, Pending] | None = None
        self._steps_meanwhile = 0

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.round_start.copy_(self.weights)

    def _round_over(self) -> bool:
        arrived = self._under_way is None or self._under_way[0].ready()
        self._steps_meanwhile += not arrived
        return super()._round_over() or (self.options.adaptive_steps and arrived)

    def _receive(self, blocked: str) -> Outcome:
        if self._under_way is None:
            return ALONE
        (transfer, roll_call), self._under_way = self._under_way, None
        self.weights -= transfer.finish(blocked).combined
        return self._read_roll_call(roll_call, blocked)

    def _restart(self, weights: Tensor) -> None:
        self.flat.weights.copy_(weights)
        self.round_start.copy_(weights)

    def _end_round(self, votes: Votes, place: Place, blocked: str = "comm_s") -> Outcome:
        if self._under_way and blocked == "comm_s":
            self.gauge.note(staleness=self._steps_meanwhile)
        change, self._steps_meanwhile = self.round_start - self.flat.weights, 0
        before = self._receive(blocked)
        if before.done:
            self._restart(self.weights)
            return before
        # A report that is being granted now would otherwise be asked for a second time.
        votes = votes._replace(report=votes.report and not before.votes.report)
        transfer = self.channel.start(change, self._turn(place))
        self._under_way = transfer, self._start_roll_call(votes, place)
        all_at_end = place.last and not self.options.adaptive_steps
        if before.votes.stop or before.votes.save or all_at_end:
            now = self._receive(blocked)
            self._restart(self.weights)
            return now._replace(votes=before.votes | now.votes)
        self._restart(self.weights - value_at(self.options.compensation, place.epoch) * change)
        return before

    def wait(self, votes: Votes, place: Place) -> Outcome:
        """A round with no steps, whose change is zero."""
        self.gauge.begin()
        outcome = self._end_round(votes, place, "idle_s")
        self.gauge.end(place, stepped=False)
        return outcome
