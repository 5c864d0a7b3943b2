"""A parameter server on rank 0, and its workers: BSP, ASP and SSP.

The server runs the training loop too, with no data. One of its steps lasts until the slowest
worker has pushed, so its rate and progress are that worker's. Horovod's collectives run only
after a drain, when every worker's request is open and all are answered with the same votes.
"""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdarts.exchange.base import Drift, Outcome, Place, Votes
from hvdarts.exchange.methods.base import Method, Parts
from hvdarts.exchange.methods.codecs import State
from hvdarts.exchange.methods.hub import Hub, Reply, Request, lead_limit
from hvdarts.exchange.methods.wire import Wire
from hvdarts.exchange.optimizer import Rates


class _End(Method):
    wire: Wire

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.workers = self.world.size - 1
        self.worker = None if self.world.leads else self.world.rank - 1

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        # The server must be the first to lose patience, since only it knows who is late.
        self.wire = Wire(self.world, self.options.server_timeout * (1 if self.world.leads else 2))

    def close(self) -> None:
        self.wire.close()


class Server(_End):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.hub = Hub(self.options, self.workers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"version": self.hub.version}

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.hub.version = state.get("version", 0)

    def _load_private(self, states: list[State]) -> None:
        self.hub.pushes = [state.get("lead", 0) for state in states]

    def step(self, rates: Rates, votes: Votes, place: Place = Place()) -> Outcome:
        outcome = self._advance(rates, votes, place)
        self.gauge.end(place, stepped=False)
        return outcome

    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        hub = self.hub
        hub.votes = votes
        while True:
            self._serve_one(rates)
            draining = any(hub.votes) or (place.last and min(hub.pushes) > 0)
            if min(hub.pushes) and not (draining and hub.awaited()):
                break
            self._answer([w for w in hub.free_to_go() if not (draining and hub.pushes[w])])
        hub.pushes = [count - 1 for count in hub.pushes]
        outcome = Outcome(True, hub.votes, place.last)
        if draining:
            self.failures = max(min(hub.failures), self.channel.overflows)
            self._answer(list(hub.open), outcome)
        else:
            # Workers that are done hear back once a step, and so can vote, and see it alive.
            self._answer(hub.free_to_go() + [w for w, request in hub.open.items() if request.last])
        return outcome

    def _serve_one(self, rates: Rates) -> None:
        header = self.wire.header(len(Request._fields), [w + 1 for w in self.hub.awaited()])
        request, message = Request._make(map(int, header)), None
        if request.push:
            payload = self.wire.body(request.length, torch.uint8, request.worker + 1)
            with self.gauge.timing("codec_s"):
                message = self.channel.codec.decode(payload.to(self.weights.device), request.worker)

        def update(messages: list[Tensor], share: float) -> None:
            with self.gauge.timing("codec_s"):
                combined = self.channel.combine(messages)
            self._update(self.optimizer, replace(rates, rate=rates.rate * share), combined)

        self.hub.take(request, message, update)

    def _answer(self, workers: list[int], meeting: Outcome | None = None) -> None:
        hub, norm = self.hub, self.channel.codec.previous_norm
        _, votes, done = meeting or Outcome(True, Votes(), False)
        weights, replies = self.weights.cpu() if workers else None, {}
        for worker in workers:
            needs = not hub.open.pop(worker).last or meeting is not None
            own = (needs, hub.staleness[worker], hub.lead(worker), -1 if norm is None else norm)
            reply = Reply._make((hub.version, *own, self.failures, done, *votes))
            replies[worker + 1] = (reply, weights if needs else None)
        self.wire.send(dict(replies))


class Client(_End):
    version = 0

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.version = state.get("version", 0)

    @property
    def drift(self) -> Drift:
        """A drain answers everyone, also a worker that ssp would still hold back."""
        return super().drift._replace(held_back=self.lead > lead_limit(self.options))

    def _send(self, votes: Votes, place: Place, payload: Tensor | None) -> None:
        length = 0 if payload is None else len(payload)
        own = (self.world.rank - 1, payload is not None, self.version, length, place.last)
        self.wire.send({0: (Request(*own, self.own_failures, *votes), payload)})

    def _hear(self) -> tuple[Reply, Outcome]:
        reply = Reply._make(self.wire.header(len(Reply._fields), [0]))
        if reply.weights:
            self.weights.copy_(self.wire.body(len(self.weights), self.weights.dtype, 0))
            self.gauge.add(bytes_received=self.weights.nbytes)
            self.version = int(reply.version)
        self.lead, self.failures = int(reply.lead), int(reply.failures)
        self.channel.codec.previous_norm = None if reply.previous_norm < 0 else reply.previous_norm
        votes = Votes(bool(reply.stop), bool(reply.save), bool(reply.report))
        return reply, Outcome(True, votes, bool(reply.done))

    def _advance(self, rates: Rates, votes: Votes, place: Place) -> Outcome:
        self.gauge.note(lead=self.lead)
        payload = self.channel.encode(self.flat.gradient, self._turn(place)).cpu()
        started = time.perf_counter()
        with self.gauge.timing("comm_s", "push_s"):
            self._send(votes, place, payload)
        with self.gauge.timing("comm_s", "pull_s"):
            reply, outcome = self._hear()
        self.gauge.note(exchange_s=time.perf_counter() - started, staleness=int(reply.staleness))
        return outcome

    def wait(self, votes: Votes, place: Place) -> Outcome:
        self.gauge.begin()
        with self.gauge.timing("idle_s" if place.last else "comm_s"):
            self._send(votes, place, None)
            _, outcome = self._hear()
        self.gauge.end(place, stepped=False)
        return outcome
