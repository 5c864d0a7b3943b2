"""What all methods off the default path share: each worker's own gradient, votes and state."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.base import Drift, Exchange, Measurement, Outcome, Place, Votes
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.channel import Channel
from hvdarts.exchange.methods.codecs import State, Turn
from hvdarts.exchange.methods.combiners import finite_or_zeros
from hvdarts.exchange.methods.gauge import Gauge
from hvdarts.exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import signature
from hvdarts.exchange.world import Pending, World


class Parts(NamedTuple):
    world: World
    flat: FlatNetwork
    settings: OptimizerSettings
    loss_scaling: bool
    options: ExchangeOptions
    seed: int
    gauge: Gauge


class Method(Exchange):
    def __init__(self, parts: Parts) -> None:
        super().__init__(*parts[:4])
        self.options, self.seed, self.gauge = parts.options, parts.seed, parts.gauge
        self.channel = Channel(self.world, self.flat, self.options, self.seed, self.gauge)
        self.own_failures = 0  # `failures` is the least of these over the workers.
        self.lead = 0  # Steps by which it was ahead of the slowest worker when the ranks met.
        self._first_gap = 0

    @property
    def drift(self) -> Drift:
        return Drift(self.lead, self._first_gap)

    def discount(self, data_wait: Callable[[], float]) -> None:
        self.gauge.data_wait = data_wait

    def warnings_about(self, rows: list[Measurement]) -> list[str]:
        return [
            f"Rank {row['rank']} met values that are not finite: they count as zeros, first at "
            f"step {row['step']:,}. The field nonfinite in exchange.jsonl has all cases."
            for row in rows
            if row["nonfinite"] and not self.scaler.is_enabled()
        ]

    def begin_step(self) -> None:
        self.gauge.begin()
        super().begin_step()

    def step(self, rates: Rates, votes: Votes, place: Place = Place()) -> Outcome:
        self.gauge.straggle()
        self._flag_bad_statistics()
        self.scaler.unscale_(self.optimizer.inner)
        self.gradient_norm = self.optimizer.norm(rates).item()
        finite = math.isfinite(self.gradient_norm)
        self.own_failures = self._conclude(finite, self.own_failures)
        if not finite:
            self.flat.gradient.zero_()
            self.gauge.add(nonfinite=1)
        outcome = self._advance(rates, votes, place)
        self.gauge.end(place)
        return outcome

    @abstractmethod
    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        """Use this worker's gradient, which is unscaled and finite."""

    def _turn(self, place: Place) -> Turn:
        return Turn(self.seed, self.worker or 0, place.epoch, place.step)

    def _update(
        self, optimizer: FlatOptimizer, rates: Rates, gradient: Tensor | None = None
    ) -> None:
        if gradient is not None:
            self.flat.gradient.copy_(finite_or_zeros(gradient))
        optimizer.step(rates, optimizer.norm(rates))

    def _start_roll_call(self, votes: Votes, place: Place) -> Pending:
        row = torch.tensor([[*votes, place.last, place.step, self.own_failures]])
        return self.world.start_concatenate(row)

    def _read_roll_call(self, pending: Pending, blocked: str = "comm_s") -> Outcome:
        with self.gauge.timing(blocked):
            rows = pending()
        done, steps, failures = rows[:, len(Votes()) :].T.tolist()
        self.failures = max(min(failures), self.channel.overflows)
        self.lead = steps[self.world.rank] - min(steps)
        return Outcome(True, Votes.counted(rows[:, : len(Votes())].sum(0)), all(done))

    def take_measurements(self) -> list[Measurement]:
        return self.gauge.take()

    def finish_epoch(self) -> None:
        self.flat.weights.copy_(self.weights)
        super().finish_epoch()

    def _share_statistics(self) -> Tensor:
        self.flat.counters.copy_(self.world.stack(self.flat.counters.cpu())[-self.workers])
        return super()._share_statistics()

    @contextmanager
    def consensus(self) -> Iterator[dict[str, Any]]:
        own = self.flat.weights.clone()
        self.flat.weights.copy_(self.weights)
        try:
            with super().consensus() as per_worker:
                yield per_worker
        finally:
            self.flat.weights.copy_(own)

    def _private_state(self) -> State:
        """What this worker alone holds, and no run of another shape can take over."""
        return {"lead": self.lead} if self.lead else {}

    def _load_private(self, states: list[State]) -> None:
        self.lead = 0 if self.worker is None else states[self.worker].get("lead", 0)

    def state_dict(self) -> dict[str, Any]:
        codec, own = self.channel.codec, None
        if self.worker is not None:
            minor = {
                "scaler": self.scaler.state_dict(),
                "failures": self.own_failures,
                "counters": self.flat.counters.to("cpu", copy=True),
            }
            own = minor, self._private_state() | codec.private_state(self.worker)
        if not (states := self.world.collect(own)):
            return {}
        minors, privates = zip(*filter(None, states), strict=True)
        return {
            "scaler": minors[0]["scaler"],
            "failures": self.failures,
            "signature": signature(self.options, self.workers),
            "shared": codec.shared_state(),
            "minor": list(minors),
            "private": list(privates),
        }

    def _start(self, state: dict[str, Any]) -> None:
        self.weights.copy_(self.flat.weights)
        super()._start(state)
        then, now = state.get("signature", {}), signature(self.options, self.workers)
        if then.get("codec") == now["codec"]:
            self.channel.codec.load_shared(state["shared"])
        if then != now:
            return
        self._first_gap = max(own.get("lead", 0) for own in state["private"])
        self._load_private(state["private"])
        self.channel.codec.load_private(state["private"], self.worker)
        if self.worker is not None:
            minor = state["minor"][self.worker]
            self._load_scaler(minor)
            self.own_failures = minor["failures"]
            self.flat.counters.copy_(minor["counters"])
