"""Local SGD: workers take several steps alone, and then exchange the change in their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hvdarts.exchange.base import ControlFlags, UpdateResult, WorkerPosition
from hvdarts.exchange.methods.base import ExchangeMethod, ExchangeParts
from hvdarts.exchange.methods.channel import PendingTransfer
from hvdarts.exchange.methods.codecs import CodecState
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.world import PendingCollective
from hvdarts.utils.options import value_at

# The result of a step with no communication.
LOCAL_STEP_RESULT = UpdateResult(True, ControlFlags(), False)


class LocalSGD(ExchangeMethod):
    """Local SGD (K-AVG): workers take several steps alone, and then merge their weight changes."""

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(parts)
        self.weights = self.flat.weights.clone()
        self.steps = 0  # Local steps taken in the current round.

    @property
    def steps_per_round(self) -> int:
        return 1 if self.options.adaptive_steps else self.options.local_steps

    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        self._update(self.optimizer, lr_setting)
        self.steps += 1
        if not (self._is_round_over() or position.is_last):
            return LOCAL_STEP_RESULT
        self.profiler.record(local_steps=self.steps)
        self.steps = 0
        return self._end_round(control, position)

    def _is_round_over(self) -> bool:
        return self.steps >= self.options.local_steps

    def _end_round(self, control: ControlFlags, position: WorkerPosition) -> UpdateResult:
        """After several local steps, average the workers' weight changes and apply the average.

        Every worker then holds the same weights. Returns the ranks' requests to stop, save or log
        progress.
        """
        pending_status = self._start_status_gather(control, position)
        change = self.weights - self.flat.weights
        self.weights -= self.channel.exchange(change, self._message_context(position)).combined
        self.flat.weights.copy_(self.weights)
        return self._finish_status_gather(pending_status)

    def _private_state(self) -> CodecState:
        return super()._private_state() | {"optimizer": self.optimizer.state_dict()}

    def _load_private(self, states: list[CodecState]) -> None:
        super()._load_private(states)
        self.optimizer.load_state_dict(states[self.world.rank]["optimizer"])


class OverlappedLocalSGD(LocalSGD):
    """Local SGD that overlaps communication with computation (the OSP and LOSP methods).

    Each worker takes several steps alone. It then sends its weight change in the background while
    it continues to train.
    """

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(parts)
        self.round_start = self.flat.weights.clone()
        # Requests to stop or save travel with the weight change, so they act several steps late.
        self._in_flight: tuple[PendingTransfer, PendingCollective] | None = None
        self._steps_in_flight = 0
        # The global weights after a change that has arrived early, for a stop or a save. Training
        # sees them only at the end of the round, as it would have without that pause.
        self._next_weights: Tensor | None = None

    def adopt_weights(self) -> None:
        super().adopt_weights()
        self.round_start.copy_(self.flat.weights)

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.round_start.copy_(self.flat.weights)  # Loading `state` may have changed the weights.

    def _private_state(self) -> CodecState:
        if self._next_weights is None:
            return super()._private_state()
        return super()._private_state() | {
            "round_start": self.flat.to_stored(self.round_start),
            "previous_weights": self.flat.to_stored(self.weights),
        }

    def _load_private(self, states: list[CodecState]) -> None:
        super()._load_private(states)
        state = states[self.world.rank]
        if "round_start" in state:
            self._next_weights = self.weights.clone()
            self.weights.copy_(self.flat.from_stored(state["previous_weights"]))
            self.flat.weights.copy_(self.flat.from_stored(state["round_start"]))

    @contextmanager
    def consensus(self) -> Iterator[dict[str, Any]]:
        with super().consensus() as per_worker:
            if self._next_weights is not None:
                self.flat.weights.copy_(self._next_weights)
            yield per_worker

    def _is_round_over(self) -> bool:
        arrived = self._in_flight is None or self._in_flight[0].is_ready()
        self._steps_in_flight += not arrived
        return super()._is_round_over() or (self.options.adaptive_steps and arrived)

    def _wait_for_changes(self, wait_field: str) -> UpdateResult:
        """Wait for the workers' weight changes to arrive, and compute the next global weights.

        The result says whether any worker asks to stop, save or log progress.
        """
        if self._in_flight is None:
            return LOCAL_STEP_RESULT
        (transfer, pending_status), self._in_flight = self._in_flight, None
        self._next_weights = self.weights - transfer.finish(wait_field).combined
        return self._finish_status_gather(pending_status, wait_field)

    def _apply_changes(self) -> None:
        """Apply the weight changes that have arrived to the global weights."""
        if self._next_weights is not None:
            self.weights.copy_(self._next_weights)
            self._next_weights = None

    def _start_round(self, weights: Tensor) -> None:
        """Load `weights` into the network as the starting point of this worker's next steps."""
        self.flat.weights.copy_(weights)
        self.round_start.copy_(weights)

    def _end_round(
        self, control: ControlFlags, position: WorkerPosition, wait_field: str = "comm_s"
    ) -> UpdateResult:
        """Apply the weight changes that the workers sent last time, and send this worker's new one.

        The new change is normally sent in the background. The result says whether any worker asks
        to stop, save or log progress.
        """
        if self._in_flight and wait_field == "comm_s":
            self.profiler.record(staleness=self._steps_in_flight)
        change, self._steps_in_flight = self.round_start - self.flat.weights, 0
        previous = self._wait_for_changes(wait_field)
        self._apply_changes()
        if previous.done:
            self._start_round(self.weights)
            return previous
        # A progress report that has just been agreed must not be requested a second time.
        control = control._replace(report=control.report and not previous.control.report)
        transfer = self.channel.start(change, self._message_context(position))
        self._in_flight = transfer, self._start_status_gather(control, position)
        self._start_round(
            self.weights - value_at(self.options.compensation, position.epoch) * change
        )
        adaptive = self.options.adaptive_steps
        all_at_end = position.is_last and not adaptive
        if not (previous.control.stop or previous.control.save or all_at_end):
            return previous
        # Before a stop, a save or a validation, no change may be on its way.
        latest = self._wait_for_changes(wait_field)
        if adaptive or (all_at_end and not position.is_provisional):
            self._apply_changes()
            self._start_round(self.weights)
        return latest._replace(control=previous.control | latest.control)

    def wait(self, control: ControlFlags, position: WorkerPosition) -> UpdateResult:
        """Join the next exchange of weight changes with a change of zero, without training.

        A worker that has finished its steps calls this, since slower workers need it to take part.
        """
        self.profiler.begin()
        result = self._end_round(control, position, "idle_s")
        self.profiler.end(position, stepped=False)
        return result
