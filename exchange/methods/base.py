"""The base class of the alternatives to a plain all-reduce, such as local SGD or compression."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.base import (
    ControlFlags,
    Exchange,
    Measurement,
    UpdateResult,
    WorkerDrift,
    WorkerPosition,
)
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.channel import MessageChannel
from hvdarts.exchange.methods.codecs import CodecState, MessageContext
from hvdarts.exchange.methods.combiners import finite_or_zeros
from hvdarts.exchange.methods.profiler import ExchangeProfiler
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import state_signature
from hvdarts.exchange.world import PendingCollective, World


class ExchangeParts(NamedTuple):
    """A bundle of the arguments needed to construct a distributed optimizer, such as local SGD."""

    world: World
    flat: FlatNetwork
    settings: OptimizerSettings
    loss_scaling: bool
    options: ExchangeOptions
    seed: int
    profiler: ExchangeProfiler


class ExchangeMethod(Exchange):
    """Base class for distributed optimizers that do more than a plain gradient all-reduce.

    At each step, it unscales this rank's gradient and zeroes it if it is not finite. It then calls
    `_exchange_and_update`, which a subclass implements. It also records timings, and saves each
    rank's own state in checkpoints.
    """

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(*parts[:4])
        self.options, self.seed, self.profiler = parts.options, parts.seed, parts.profiler
        self.channel = MessageChannel(self.world, self.flat, self.options, self.seed, self.profiler)
        self.local_failures = 0  # This worker's count. `failures` uses the workers' minimum.
        self.lead = 0  # Steps ahead of the slowest worker when the ranks last communicated.
        self._initial_gap = 0

    @property
    def drift(self) -> WorkerDrift:
        return WorkerDrift(self.lead, self._initial_gap)

    def exclude_data_wait(self, data_wait: Callable[[], float]) -> None:
        self.profiler.data_wait = data_wait

    def measurement_warnings(self, rows: list[Measurement]) -> list[str]:
        return [
            f"Rank {row['rank']} replaced values that are not finite by zeros, first at step "
            f"{row['step']:,}. The field nonfinite in exchange.jsonl lists all cases."
            for row in rows
            if row["nonfinite"] and not self.scaler.is_enabled()
        ]

    def begin_step(self) -> None:
        self.profiler.begin()
        super().begin_step()

    def step(
        self,
        lr_setting: LrSetting,
        control: ControlFlags,
        position: WorkerPosition = WorkerPosition(),
    ) -> UpdateResult:
        self.profiler.simulate_straggler()
        self._propagate_nonfinite_statistics()
        self.scaler.unscale_(self.optimizer.inner)
        self.gradient_norm = self.optimizer.compute_gradient_norm(lr_setting).item()
        finite = math.isfinite(self.gradient_norm)
        self.local_failures = self._update_scaler(finite, self.local_failures)
        if not finite:
            self.flat.gradient.zero_()
            self.profiler.add(nonfinite=1)
        result = self._exchange_and_update(lr_setting, control, position)
        self.profiler.end(position)
        return result

    @abstractmethod
    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        """Communicate with the other ranks, and update the weights. Subclasses implement this.

        On entry, `self.flat.gradient` holds this rank's gradient, already unscaled and finite.
        """

    def _message_context(self, position: WorkerPosition) -> MessageContext:
        return MessageContext(self.seed, self.worker or 0, position.epoch, position.step)

    def _update(
        self, optimizer: FlatOptimizer, lr_setting: LrSetting, gradient: Tensor | None = None
    ) -> None:
        """Take one step of `optimizer`, using `gradient` if given and else this rank's gradient."""
        if gradient is not None:
            self.flat.gradient.copy_(finite_or_zeros(gradient))
        optimizer.step(lr_setting, optimizer.compute_gradient_norm(lr_setting))

    def _start_status_gather(
        self, control: ControlFlags, position: WorkerPosition
    ) -> PendingCollective:
        """Start an all-gather of each rank's progress and its requests to stop, save or log.

        Returns a handle to wait on.
        """
        row = torch.tensor([[*control, position.is_last, position.step, self.local_failures]])
        return self.world.start_concatenate(row)

    def _finish_status_gather(
        self, pending: PendingCollective, wait_field: str = "comm_s"
    ) -> UpdateResult:
        """Wait for `pending`, an all-gather of each rank's status, and return a summary of it.

        The summary says whether any rank asks to stop, save or log progress, and whether all ranks
        have taken their last step. The time spent waiting is logged under the name `wait_field`.
        """
        with self.profiler.timing(wait_field):
            rows = pending()
        done, steps, failures = rows[:, len(ControlFlags()) :].T.tolist()
        self.failures = max(min(failures), self.channel.overflows)
        self.lead = steps[self.world.rank] - min(steps)
        return UpdateResult(
            True, ControlFlags.from_sum(rows[:, : len(ControlFlags())].sum(0)), all(done)
        )

    def take_measurements(self) -> list[Measurement]:
        return self.profiler.collect_rows()

    def finish_epoch(self) -> None:
        self.flat.weights.copy_(self.weights)
        super().finish_epoch()

    def _average_statistics(self) -> Tensor:
        self.flat.counters.copy_(self.world.stack(self.flat.counters.cpu())[-self.workers])
        return super()._average_statistics()

    @contextmanager
    def consensus(self) -> Iterator[dict[str, Any]]:
        local_weights = self.flat.weights.clone()
        self.flat.weights.copy_(self.weights)
        try:
            with super().consensus() as per_worker:
                yield per_worker
        finally:
            self.flat.weights.copy_(local_weights)

    def _private_state(self) -> CodecState:
        """Return the checkpoint data that is specific to this rank.

        An example is the number of steps by which this rank is ahead of the slowest rank.
        """
        return {"lead": self.lead} if self.lead else {}

    def _load_private(self, states: list[CodecState]) -> None:
        """Restore the state that differs between workers, such as unsent gradient residuals.

        `states` is the checkpoint's list of those states, with one entry for each worker.
        """
        self.lead = 0 if self.worker is None else states[self.worker].get("lead", 0)

    def state_dict(self) -> dict[str, Any]:
        codec, worker_state = self.channel.codec, None
        if self.worker is not None:
            # Unlike the private state, the "minor" state is dropped without asking if a resume
            # changes the workers or the method.
            minor = {
                "scaler": self.scaler.state_dict(),
                "failures": self.local_failures,
                "counters": self.flat.counters.to("cpu", copy=True),
            }
            worker_state = minor, self._private_state() | codec.private_state(self.worker)
        states = self.world.collect(worker_state)
        if not states:
            return {}
        minors, privates = zip(*filter(None, states), strict=True)
        return {
            "scaler": minors[0]["scaler"],
            "failures": self.failures,
            "signature": state_signature(self.options, self.workers),
            "shared": codec.shared_state(),
            "minor": list(minors),
            "private": list(privates),
        }

    def adopt_weights(self) -> None:
        self.weights.copy_(self.flat.weights)

    def _start(self, state: dict[str, Any]) -> None:
        self.adopt_weights()
        super()._start(state)
        saved_signature = state.get("signature", {})
        current_signature = state_signature(self.options, self.workers)
        if saved_signature.get("codec") == current_signature["codec"]:
            self.channel.codec.load_shared(state["shared"])
        if saved_signature != current_signature:
            return
        self._initial_gap = max(worker_state.get("lead", 0) for worker_state in state["private"])
        self._load_private(state["private"])
        self.channel.codec.load_private(state["private"], self.worker)
        if self.worker is not None:
            minor = state["minor"][self.worker]
            self._load_scaler(minor)
            self.local_failures = minor["failures"]
            self.flat.counters.copy_(minor["counters"])
