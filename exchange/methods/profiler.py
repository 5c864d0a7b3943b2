"""Measures one rank's time and network traffic in each step, for the log file exchange.jsonl."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hvdarts.exchange.base import Measurement, WorkerPosition
from hvdarts.exchange.world import World

FIELDS = (
    *("step_s", "compute_s", "codec_s", "comm_s", "idle_s", "exchange_s", "push_s", "pull_s"),
    *("bytes_sent", "bytes_received", "sent_fraction", "pull_fraction"),
    *("staleness", "lead", "local_steps", "rejected", "nonfinite"),
)


class ExchangeProfiler:
    """Records this rank's timings and byte counts in each step, for the log file exchange.jsonl.

    If `slowdown` is above 1, it also simulates a slow rank by making each step that many times as
    long.
    """

    def __init__(self, world: World, device: torch.device, slowdown: float) -> None:
        self.world, self.device = world, device
        self.slowdown = slowdown
        self.data_wait: Callable[[], float] = float
        self._rows: list[Measurement] = []
        self._row: Measurement = dict.fromkeys(FIELDS)
        self._spans: list[tuple[str, int, Any, Any]] = []
        self._active_keys: tuple[str, ...] = ()

    def timestamp(self) -> Any:
        """Return a timestamp. On a GPU it is a CUDA event recorded after the queued work."""
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        """Return the seconds between two timestamps, waiting for the GPU if necessary."""
        if self.device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def begin(self) -> None:
        """Start measuring a new training step."""
        self._row, self._spans = {"time": time.time()} | dict.fromkeys(FIELDS), []
        self._started, self._waited = self.timestamp(), self.data_wait()

    def record(self, **values: Any) -> None:
        """Store each keyword's value as a measurement of the current training step.

        For example, `record(sent_fraction=0.1)` sets the measurement "sent_fraction" to 0.1.
        """
        self._row.update(values)

    def add(self, **values: float) -> None:
        """Add each keyword's value to the current training step's counter of the same name.

        For example, `add(bytes_sent=1024)` raises the counter "bytes_sent" by 1024.
        """
        self._row.update({key: (self._row[key] or 0) + value for key, value in values.items()})

    @contextmanager
    def timing(self, *keys: str) -> Iterator[None]:
        """Time the `with` block, and add the seconds to each per-step timer named in `keys`.

        If `timing` blocks are nested, the inner block's time is subtracted from the outer block's.
        """
        start, outer, self._active_keys = self.timestamp(), self._active_keys, keys
        yield
        end, self._active_keys = self.timestamp(), outer
        self._spans += [(key, 1, start, end) for key in keys]
        self._spans += [(key, -1, start, end) for key in outer]

    def _elapsed_seconds(self) -> tuple[float, float]:
        """Return (seconds since the step began, the same minus the time spent waiting for data)."""
        elapsed = self.seconds_between(self._started, self.timestamp())
        return elapsed, max(elapsed - (self.data_wait() - self._waited), 0)

    def simulate_straggler(self) -> None:
        """Simulate a slow rank: sleep to stretch this step's compute time by `self.slowdown`."""
        if self.slowdown > 1:
            time.sleep((self.slowdown - 1) * self._elapsed_seconds()[1])

    def end(self, position: WorkerPosition, *, stepped: bool = True) -> None:
        """Finish timing the current training step, and append its measurements to a buffer.

        Pass `stepped=False` if this rank computed no gradient, as on a parameter server. The step's
        total time and compute time are then left empty.
        """
        elapsed, busy = self._elapsed_seconds()
        for key, sign, start, end in self._spans:
            self.add(**{key: sign * self.seconds_between(start, end)})
        row = self._row
        if stepped:
            self.add(comm_s=0, bytes_sent=0, bytes_received=0, nonfinite=0)
            self.record(
                step_s=elapsed, compute_s=max(busy - row["comm_s"] - (row["codec_s"] or 0), 0)
            )
        rounded = {key: round(v, 6) if isinstance(v, float) else v for key, v in row.items()}
        self._rows.append(
            {"epoch": position.epoch + 1, "step": position.step, "rank": self.world.rank} | rounded
        )

    def collect_rows(self) -> list[Measurement]:
        """Gather every rank's buffered per-step measurements on rank 0, and empty the buffers.

        All ranks must call this. Returns the measurements on rank 0, and an empty list elsewhere.
        """
        rows, self._rows = self._rows, []
        return [row for rank_rows in self.world.collect(rows) for row in rank_rows]
