"""The parameter server's message headers, and its rules for when to update and whom to answer."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.options import ExchangeOptions


class WorkerRequest(NamedTuple):
    """The header of a worker's message to the parameter server. A gradient usually follows it.

    After sending a message, a worker waits for the reply before it sends another.
    """

    worker: int
    has_gradient: bool  # Whether a gradient follows. If not, the worker is only waiting.
    version: int = 0  # The version of the weights that the gradient was computed at.
    length: int = 0  # The payload's size in bytes.
    is_last: bool = False  # The worker has no further step before the next validation.
    failures: int = 0
    stop: bool = False
    save: bool = False
    report: bool = False


class ServerReply(NamedTuple):
    """The header of the parameter server's answer to a worker."""

    version: int
    has_weights: bool  # Whether the weights follow this header.
    staleness: int
    lead: int
    previous_norm: float  # For the change codec's threshold; negative if there is none.
    failures: int
    done: bool
    stop: bool
    save: bool
    report: bool


def lead_limit(options: ExchangeOptions) -> float:
    """Return how many steps a worker may be ahead of the slowest one under --consistency."""
    return {"bsp": 0, "asp": math.inf, "ssp": options.staleness}[options.consistency]


class ServerScheduler:
    """Decides when the parameter server updates the weights and which workers may continue.

    Workers run in lockstep (BSP), freely (ASP), or at most a few steps apart (SSP). This class does
    no communication itself.
    """

    def __init__(self, options: ExchangeOptions, workers: int) -> None:
        self.is_bulk_synchronous, self.max_lead = options.consistency == "bsp", lead_limit(options)
        self.version = 0
        self.pushes = [0] * workers  # Gradients sent beyond the steps that all have finished.
        self.staleness, self.failures = [0] * workers, [0] * workers
        self.unanswered: dict[int, WorkerRequest] = {}
        self.control = ControlFlags()
        self._messages: dict[int, Tensor] = {}

    def handle_request(
        self,
        request: WorkerRequest,
        message: Tensor | None,
        update: Callable[[list[Tensor], float], None],
    ) -> None:
        """Record a worker's request to the parameter server, and apply the worker's gradient.

        `message` is the gradient, if any. It is applied by calling `update(gradients, lr_factor)`.
        In synchronous mode, that call is put off until every worker has sent a gradient.
        """
        worker, workers = request.worker, len(self.pushes)
        self.unanswered[worker] = request
        self.control |= ControlFlags(request.stop, request.save, request.report)
        if message is None:
            return
        self.pushes[worker] += 1
        self.staleness[worker] = self.version - request.version
        self.failures[worker], self._messages[worker] = request.failures, message
        if not self.is_bulk_synchronous or len(self._messages) == workers:
            messages = [self._messages.pop(sender) for sender in sorted(self._messages)]
            update(messages, len(messages) / workers)
            self.version += 1

    def lead(self, worker: int) -> int:
        """Return how many steps `worker` is ahead of the slowest worker."""
        # Finished workers need not be excluded: they have taken the most steps.
        return self.pushes[worker] - min(self.pushes)

    def ready_workers(self) -> list[int]:
        """Return the workers that are waiting for the server's reply and may take another step.

        A worker may do so if it has steps left and is not too far ahead of the slowest worker.
        """
        return [
            worker
            for worker, request in self.unanswered.items()
            if not request.is_last and self.lead(worker) <= self.max_lead
        ]

    def awaited_workers(self) -> list[int]:
        """Return the workers from which the parameter server is still expecting a message."""
        return [worker for worker in range(len(self.pushes)) if worker not in self.unanswered]
