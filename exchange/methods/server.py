"""A parameter server on rank 0 and its workers, with BSP, ASP or SSP consistency.

The server runs the training loop too, but with no data. Each of its steps lasts until the slowest
worker has sent a gradient, so its learning rate and progress are that worker's. Collectives may run
only after a "drain": the server waits until every worker has an unanswered request, and then
answers them all with the same control flags.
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
    """What the parameter server and its workers share: worker numbering and the connection."""

    wire: Wire

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.workers = self.world.size - 1
        self.worker = None if self.world.leads else self.world.rank - 1

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        # The server must time out first, since only it knows which worker is late.
        self.wire = Wire(self.world, self.options.server_timeout * (1 if self.world.leads else 2))

    def close(self) -> None:
        self.wire.close()


class Server(_End):
    """The parameter server on rank 0, which applies workers' gradients and returns weights."""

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

    def step(self, lr_setting: Rates, control: Votes, position: Place = Place()) -> Outcome:
        result = self._advance(lr_setting, control, position)
        self.gauge.end(position, stepped=False)
        return result

    def _advance(self, lr_setting: Rates, control: Votes, position: Place) -> Outcome:
        scheduler = self.hub
        scheduler.votes = control
        while True:
            self._serve_one(lr_setting)
            draining = any(scheduler.votes) or (position.last and min(scheduler.pushes) > 0)
            if min(scheduler.pushes) and not (draining and scheduler.awaited()):
                break
            self._answer(
                [w for w in scheduler.free_to_go() if not (draining and scheduler.pushes[w])]
            )
        scheduler.pushes = [count - 1 for count in scheduler.pushes]
        result = Outcome(True, scheduler.votes, position.last)
        if draining:
            self.failures = max(min(scheduler.failures), self.channel.overflows)
            self._answer(list(scheduler.open), result)
        else:
            # Workers that are done get an answer at every step, so that they can send control
            # flags and do not time out.
            self._answer(
                scheduler.free_to_go()
                + [w for w, request in scheduler.open.items() if request.last]
            )
        return result

    def _serve_one(self, lr_setting: Rates) -> None:
        """Receive one request from any worker, and update the weights if a step is due."""
        header = self.wire.header(len(Request._fields), [w + 1 for w in self.hub.awaited()])
        request, message = Request._make(map(int, header)), None
        if request.push:
            payload = self.wire.body(request.length, torch.uint8, request.worker + 1)
            with self.gauge.timing("codec_s"):
                message = self.channel.codec.decode(payload.to(self.weights.device), request.worker)

        def update(messages: list[Tensor], lr_fraction: float) -> None:
            with self.gauge.timing("codec_s"):
                combined = self.channel.combine(messages)
            self._update(
                self.optimizer, replace(lr_setting, rate=lr_setting.rate * lr_fraction), combined
            )

        self.hub.take(request, message, update)

    def _answer(self, workers: list[int], agreed: Outcome | None = None) -> None:
        """Reply to `workers`, with the current weights for those that need them.

        `agreed` is given when all workers are answered at once, and holds their control flags.
        """
        scheduler, norm = self.hub, self.channel.codec.previous_norm
        _, control, done = agreed or Outcome(True, Votes(), False)
        weights = self.weights.cpu() if workers else None
        replies = {}
        for worker in workers:
            request = scheduler.open.pop(worker)
            needs_weights = not request.last or agreed is not None
            reply = Reply(
                scheduler.version,
                needs_weights,
                scheduler.staleness[worker],
                scheduler.lead(worker),
                -1 if norm is None else norm,
                self.failures,
                done,
                *control,
            )
            replies[worker + 1] = (reply, weights if needs_weights else None)
        self.wire.send(dict(replies))


class Client(_End):
    """A worker that sends its gradients to the parameter server and receives the weights."""

    version = 0

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.version = state.get("version", 0)

    @property
    def drift(self) -> Drift:
        """Return this worker's lead over the slowest worker, and whether it must wait.

        Before a save or a report the server answers every worker, even one that SSP would hold
        back, so the worker must check the limit too.
        """
        return super().drift._replace(held_back=self.lead > lead_limit(self.options))

    def _send(self, control: Votes, position: Place, payload: Tensor | None) -> None:
        """Send the server a request, with an encoded gradient if `payload` is given."""
        length = 0 if payload is None else len(payload)
        header = (self.world.rank - 1, payload is not None, self.version, length, position.last)
        self.wire.send({0: (Request(*header, self.own_failures, *control), payload)})

    def _hear(self) -> tuple[Reply, Outcome]:
        """Wait for the server's reply, and load the weights if the reply includes them."""
        reply = Reply._make(self.wire.header(len(Reply._fields), [0]))
        if reply.weights:
            self.weights.copy_(self.wire.body(len(self.weights), self.weights.dtype, 0))
            self.gauge.add(bytes_received=self.weights.nbytes)
            self.version = int(reply.version)
        self.lead, self.failures = int(reply.lead), int(reply.failures)
        self.channel.codec.previous_norm = None if reply.previous_norm < 0 else reply.previous_norm
        control = Votes(bool(reply.stop), bool(reply.save), bool(reply.report))
        return reply, Outcome(True, control, bool(reply.done))

    def _advance(self, lr_setting: Rates, control: Votes, position: Place) -> Outcome:
        self.gauge.note(lead=self.lead)
        payload = self.channel.encode(self.flat.gradient, self._turn(position)).cpu()
        started = time.perf_counter()
        with self.gauge.timing("comm_s", "push_s"):
            self._send(control, position, payload)
        with self.gauge.timing("comm_s", "pull_s"):
            reply, result = self._hear()
        self.gauge.note(exchange_s=time.perf_counter() - started, staleness=int(reply.staleness))
        return result

    def wait(self, control: Votes, position: Place) -> Outcome:
        self.gauge.begin()
        with self.gauge.timing("idle_s" if position.last else "comm_s"):
            self._send(control, position, None)
            _, result = self._hear()
        self.gauge.end(position, stepped=False)
        return result
