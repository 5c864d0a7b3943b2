"""Training with a parameter server on rank 0, to which the other ranks send their gradients.

Those ranks, the workers, run in lockstep (BSP), freely (ASP), or at most a few steps apart (SSP).

The server runs the training loop too, but with no data. Each of its steps lasts until the slowest
worker has sent a gradient, so the learning rate schedule follows the slowest worker.

Saving and validating need all ranks at once. Before either, the server holds back its replies until
every worker is waiting for a reply. It then tells them all together what to do next. The code calls
this "draining".
"""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdarts.exchange.base import ControlFlags, UpdateResult, WorkerDrift, WorkerPosition
from hvdarts.exchange.methods.base import ExchangeMethod, ExchangeParts
from hvdarts.exchange.methods.codecs import CodecState
from hvdarts.exchange.methods.point_to_point import PointToPoint
from hvdarts.exchange.methods.server_scheduler import (
    ServerReply,
    ServerScheduler,
    WorkerRequest,
    lead_limit,
)
from hvdarts.exchange.optimizer import LrSetting


class _ServerEndpoint(ExchangeMethod):
    """Base class of the parameter server and its workers, which opens their connection.

    Rank 0 is the server, and rank r is worker number r - 1.
    """

    connection: PointToPoint

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(parts)
        self.workers = self.world.size - 1
        self.worker = None if self.world.is_main else self.world.rank - 1

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        # The server must time out first, since only it knows which worker is late.
        self.connection = PointToPoint(
            self.world, self.options.server_timeout * (1 if self.world.is_main else 2)
        )

    def close(self) -> None:
        self.connection.close()


class ParameterServer(_ServerEndpoint):
    """The parameter server on rank 0. It applies workers' gradients and sends back new weights."""

    def __init__(self, parts: ExchangeParts) -> None:
        super().__init__(parts)
        self.scheduler = ServerScheduler(self.options, self.workers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"version": self.scheduler.version}

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.scheduler.version = state.get("version", 0)

    def _load_private(self, states: list[CodecState]) -> None:
        self.scheduler.pushes = [state.get("lead", 0) for state in states]

    def step(
        self,
        lr_setting: LrSetting,
        control: ControlFlags,
        position: WorkerPosition = WorkerPosition(),
    ) -> UpdateResult:
        result = self._exchange_and_update(lr_setting, control, position)
        self.profiler.end(position, stepped=False)
        return result

    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        scheduler = self.scheduler
        scheduler.control = control
        while True:
            self._serve_request(lr_setting)
            draining = any(scheduler.control) or (position.is_last and min(scheduler.pushes) > 0)
            if min(scheduler.pushes) and not (draining and scheduler.awaited_workers()):
                break
            self._answer(
                [w for w in scheduler.ready_workers() if not (draining and scheduler.pushes[w])]
            )
        scheduler.pushes = [count - 1 for count in scheduler.pushes]
        result = UpdateResult(True, scheduler.control, position.is_last)
        if draining:
            self.failures = max(min(scheduler.failures), self.channel.overflows)
            self._answer(list(scheduler.unanswered), result)
        else:
            # Workers that are done get an answer at every step, so that they can send control
            # flags and do not time out.
            self._answer(
                scheduler.ready_workers()
                + [w for w, request in scheduler.unanswered.items() if request.is_last]
            )
        return result

    def _serve_request(self, lr_setting: LrSetting) -> None:
        """Receive the next message from any worker, and update the weights with its gradient.

        In synchronous mode, the update is put off until every worker's gradient has arrived.
        """
        header = self.connection.receive_header(
            len(WorkerRequest._fields), [w + 1 for w in self.scheduler.awaited_workers()]
        )
        request, message = WorkerRequest._make(map(int, header)), None
        if request.has_gradient:
            payload = self.connection.receive_body(request.length, torch.uint8, request.worker + 1)
            with self.profiler.timing("codec_s"):
                message = self.channel.codec.decode(payload.to(self.weights.device), request.worker)

        def update(messages: list[Tensor], lr_fraction: float) -> None:
            with self.profiler.timing("codec_s"):
                combined = self.channel.combine(messages)
            self._update(
                self.optimizer, replace(lr_setting, lr=lr_setting.lr * lr_fraction), combined
            )

        self.scheduler.handle_request(request, message, update)

    def _answer(self, workers: list[int], agreed: UpdateResult | None = None) -> None:
        """Send the parameter server's reply, normally with the current weights, to `workers`.

        `agreed` is an optional instruction to stop, save or log progress. Pass it only when
        replying to all workers at once.
        """
        scheduler, norm = self.scheduler, self.channel.codec.previous_norm
        _, control, done = agreed or UpdateResult(True, ControlFlags(), False)
        weights = self.weights.cpu() if workers else None
        replies = {}
        for worker in workers:
            request = scheduler.unanswered.pop(worker)
            needs_weights = not request.is_last or agreed is not None
            reply = ServerReply(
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
        self.connection.send(dict(replies))


class ParameterServerWorker(_ServerEndpoint):
    """A worker that sends its gradients to the parameter server and receives the weights."""

    version = 0

    def _start(self, state: dict[str, Any]) -> None:
        super()._start(state)
        self.version = state.get("version", 0)

    @property
    def drift(self) -> WorkerDrift:
        """Return how many steps this worker is ahead of the slowest, and whether it must pause."""
        # The server normally holds back a worker that is too far ahead by not answering it. Before
        # a save or a report it answers every worker, so the worker must check the limit too.
        return super().drift._replace(must_wait=self.lead > lead_limit(self.options))

    def _send(
        self, control: ControlFlags, position: WorkerPosition, payload: Tensor | None
    ) -> None:
        """Send the parameter server this worker's status, and its compressed gradient `payload`.

        `payload` is None if the worker is only waiting and has no gradient to send.
        """
        length = 0 if payload is None else len(payload)
        header = (self.world.rank - 1, payload is not None, self.version, length, position.is_last)
        self.connection.send({0: (WorkerRequest(*header, self.local_failures, *control), payload)})

    def _receive_reply(self) -> tuple[ServerReply, UpdateResult]:
        """Wait for the parameter server's reply, and load any weights that come with it.

        Returns the reply's header, and the server's instruction to stop, save or log progress.
        """
        reply = ServerReply._make(self.connection.receive_header(len(ServerReply._fields), [0]))
        if reply.has_weights:
            self.weights.copy_(
                self.connection.receive_body(len(self.weights), self.weights.dtype, 0)
            )
            self.profiler.add(bytes_received=self.weights.nbytes)
            self.version = int(reply.version)
        self.lead, self.failures = int(reply.lead), int(reply.failures)
        self.channel.codec.previous_norm = None if reply.previous_norm < 0 else reply.previous_norm
        control = ControlFlags(bool(reply.stop), bool(reply.save), bool(reply.report))
        return reply, UpdateResult(True, control, bool(reply.done))

    def _exchange_and_update(
        self, lr_setting: LrSetting, control: ControlFlags, position: WorkerPosition
    ) -> UpdateResult:
        self.profiler.record(lead=self.lead)
        payload = self.channel.encode(self.flat.gradient, self._message_context(position)).cpu()
        started = time.perf_counter()
        with self.profiler.timing("comm_s", "push_s"):
            self._send(control, position, payload)
        with self.profiler.timing("comm_s", "pull_s"):
            reply, result = self._receive_reply()
        self.profiler.record(
            exchange_s=time.perf_counter() - started, staleness=int(reply.staleness)
        )
        return result

    def wait(self, control: ControlFlags, position: WorkerPosition) -> UpdateResult:
        self.profiler.begin()
        with self.profiler.timing("idle_s" if position.is_last else "comm_s"):
            self._send(control, position, None)
            _, result = self._receive_reply()
        self.profiler.end(position, stepped=False)
        return result
