"""Times and counts what one rank does in each step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hvdarts.exchange.base import Measurement, Place
from hvdarts.exchange.world import World

FIELDS = (
    *("step_s", "compute_s", "codec_s", "comm_s", "idle_s", "exchange_s", "push_s", "pull_s"),
    *("bytes_sent", "bytes_received", "sent_fraction", "pull_fraction"),
    *("staleness", "lead", "local_steps", "rejected", "nonfinite"),
)


class Gauge:
    def __init__(self, world: World, device: torch.device, slowdown: float) -> None:
        self.world, self.device = world, device
        self.slowdown = slowdown
        self.data_wait: Callable[[], float] = float
        self._rows: list[Measurement] = []
        self._row: Measurement = dict.fromkeys(FIELDS)
        self._spans: list[tuple[str, int, Any, Any]] = []
        self._open: tuple[str, ...] = ()

    def mark(self) -> Any:
        """This moment: on a GPU, the moment at which it has done all that it was given."""
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if self.device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def begin(self) -> None:
        self._row, self._spans = {"time": time.time()} | dict.fromkeys(FIELDS), []
        self._started, self._waited = self.mark(), self.data_wait()

    def note(self, **values: Any) -> None:
        self._row.update(values)

    def add(self, **values: float) -> None:
        self._row.update({key: (self._row[key] or 0) + value for key, value in values.items()})

    @contextmanager
    def timing(self, *keys: str) -> Iterator[None]:
        """A block inside another does not count towards the outer one."""
        start, outer, self._open = self.mark(), self._open, keys
        yield
        end, self._open = self.mark(), outer
        self._spans += [(key, 1, start, end) for key in keys]
        self._spans += [(key, -1, start, end) for key in outer]

    def _busy(self) -> tuple[float, float]:
        """Seconds since the step began, with and without its waits for data."""
        whole = self.seconds(self._started, self.mark())
        return whole, max(whole - (self.data_wait() - self._waited), 0)

    def straggle(self) -> None:
        if self.slowdown > 1:
            time.sleep((self.slowdown - 1) * self._busy()[1])

    def end(self, place: Place, *, stepped: bool = True) -> None:
        """A row without `step_s` is the server's, or a worker's wait for the slower ones."""
        whole, busy = self._busy()
        for key, sign, start, end in self._spans:
            self.add(**{key: sign * self.seconds(start, end)})
        row = self._row
        if stepped:
            self.add(comm_s=0, bytes_sent=0, bytes_received=0, nonfinite=0)
            self.note(step_s=whole, compute_s=max(busy - row["comm_s"] - (row["codec_s"] or 0), 0))
        short = {key: round(v, 6) if isinstance(v, float) else v for key, v in row.items()}
        self._rows.append(
            {"epoch": place.epoch + 1, "step": place.step, "rank": self.world.rank} | short
        )

    def take(self) -> list[Measurement]:
        rows, self._rows = self._rows, []
        return [row for own in self.world.collect(rows) for row in own]
