"""The parameter server's messages, and its rules for when to update and whom to answer."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hvdarts.exchange.base import Votes
from hvdarts.exchange.options import ExchangeOptions


class Request(NamedTuple):
    """A worker's header. Each worker has at most one request open."""

    worker: int
    push: bool  # Otherwise it has nothing to send, and only waits.
    version: int = 0  # Of the weights that its gradient was computed at.
    length: int = 0  # Of the payload, in bytes.
    last: bool = False  # It is done until the next validation.
    failures: int = 0
    stop: bool = False
    save: bool = False
    report: bool = False


class Reply(NamedTuple):
    version: int
    weights: bool  # Whether they follow.
    staleness: int
    lead: int
    previous_norm: float  # For the change codec's threshold; negative if there is none.
    failures: int
    done: bool
    stop: bool
    save: bool
    report: bool


def lead_limit(options: ExchangeOptions) -> float:
    return {"bsp": 0, "asp": math.inf, "ssp": options.staleness}[options.consistency]


class Hub:
    def __init__(self, options: ExchangeOptions, workers: int) -> None:
        self.together, self.limit = options.consistency == "bsp", lead_limit(options)
        self.version = 0
        self.pushes = [0] * workers  # Beyond the steps that all workers have finished.
        self.staleness, self.failures = [0] * workers, [0] * workers
        self.open: dict[int, Request] = {}
        self.votes = Votes()
        self._messages: dict[int, Tensor] = {}

    def take(
        self,
        request: Request,
        message: Tensor | None,
        update: Callable[[list[Tensor], float], None],
    ) -> None:
        """`update` gets the messages to combine, and the share of the rate to step with."""
        worker, workers = request.worker, len(self.pushes)
        self.open[worker] = request
        self.votes |= Votes(request.stop, request.save, request.report)
        if message is None:
            return
        self.pushes[worker] += 1
        self.staleness[worker] = self.version - request.version
        self.failures[worker], self._messages[worker] = request.failures, message
        if not self.together or len(self._messages) == workers:
            messages = [self._messages.pop(sender) for sender in sorted(self._messages)]
            update(messages, len(messages) / workers)
            self.version += 1

    def lead(self, worker: int) -> int:
        """A worker that is done has taken the most steps, so it never sets the minimum."""
        return self.pushes[worker] - min(self.pushes)

    def free_to_go(self) -> list[int]:
        return [
            worker
            for worker, request in self.open.items()
            if not request.last and self.lead(worker) <= self.limit
        ]

    def awaited(self) -> list[int]:
        return [worker for worker in range(len(self.pushes)) if worker not in self.open]
