"""Local SGD: workers take several steps alone, and then exchange the change in their weights."""

from typing import Any

from torch import Tensor

from hvdarts.exchange.base import Outcome, Place, Votes
from hvdarts.exchange.methods.base import Method, Parts
from hvdarts.exchange.methods.channel import Transfer
from hvdarts.exchange.methods.codecs import State
from hvdarts.exchange.optimizer import Rates
from hvdarts.exchange.world import Pending
from hvdarts.utils.options import value_at

ALONE = Outcome(True, Votes(), False)  # The result of a step with no communication.


class Local(Method):
    """Local SGD (K-AVG): workers combine their weight changes after each round of local steps."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.weights = self.flat.weights.clone()
        self.steps = 0  # Local steps taken in the current round.

    def _advance(self, lr_setting: Rates, control: Votes, position: Place) -> Outcome:
        self._update(self.optimizer, lr_setting)
        self.steps += 1
        if not (self._round_over() or position.last):
            return ALONE
        self.gauge.note(local_steps=self.steps)
        self.steps = 0
        return self._end_round(control, position)

    def _round_over(self) -> bool:
        return self.steps >= self.options.local_steps

    def _end_round(self, control: Votes, position: Place) -> Outcome:
        """Combine the workers' weight changes, and continue from the new global weights."""
        pending_status = self._start_roll_call(control, position)
        change = self.weights - self.flat.weights
        self.weights -= self.channel.exchange(change, self._turn(position)).combined
        self.flat.weights.copy_(self.weights)
        return self._read_roll_call(pending_status)

    def _private_state(self) -> State:
        return super()._private_state() | {"optimizer": self.optimizer.state_dict()}

    def _load_private(self, states: list[State]) -> None:
        super()._load_private(states)
        self.optimizer.load_state_dict(states[self.world.rank]["optimizer"])


class Overlap(Local):
    """Local SGD that sends a round's weight changes while the next round runs (OSP and LOSP).

    Control flags travel with the changes, so they also arrive one round late.
    """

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

    def _receive(self, wait_field: str) -> Outcome:
        """Wait for the previous round's exchange, if any, and apply it to the global weights."""
        if self._under_way is None:
            return ALONE
        (transfer, pending_status), self._under_way = self._under_way, None
        self.weights -= transfer.finish(wait_field).combined
        return self._read_roll_call(pending_status, wait_field)

    def _restart(self, weights: Tensor) -> None:
        """Start the next round of local steps from `weights`."""
        self.flat.weights.copy_(weights)
        self.round_start.copy_(weights)

    def _end_round(self, control: Votes, position: Place, wait_field: str = "comm_s") -> Outcome:
        """Finish the previous round's exchange, and start sending this round's weight change.

        Before a stop, a save or a validation, the new exchange is awaited as well.
        """
        if self._under_way and wait_field == "comm_s":
            self.gauge.note(staleness=self._steps_meanwhile)
        change, self._steps_meanwhile = self.round_start - self.flat.weights, 0
        previous = self._receive(wait_field)
        if previous.done:
            self._restart(self.weights)
            return previous
        # A progress report that has just been agreed must not be requested a second time.
        control = control._replace(report=control.report and not previous.votes.report)
        transfer = self.channel.start(change, self._turn(position))
        self._under_way = transfer, self._start_roll_call(control, position)
        all_at_end = position.last and not self.options.adaptive_steps
        if previous.votes.stop or previous.votes.save or all_at_end:
            latest = self._receive(wait_field)
            self._restart(self.weights)
            return latest._replace(votes=previous.votes | latest.votes)
        self._restart(self.weights - value_at(self.options.compensation, position.epoch) * change)
        return previous

    def wait(self, control: Votes, position: Place) -> Outcome:
        """Take part in the next exchange with a zero weight change, while slower workers finish."""
        self.gauge.begin()
        result = self._end_round(control, position, "idle_s")
        self.gauge.end(position, stepped=False)
        return result
