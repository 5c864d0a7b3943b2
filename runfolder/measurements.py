"""Writes and averages exchange.jsonl, which logs each worker's timings and traffic per step."""

import json
import os
from contextlib import suppress
from pathlib import Path

from hvdarts.exchange.base import Measurement

MEASUREMENTS_FILE = "exchange.jsonl"
_LABELS = ("epoch", "step", "rank", "time")
# These fields are summed and divided by the total number of worker steps, so that exchange methods
# can be compared. The other fields are averaged over the rows that have them.
_PER_STEP = (
    *("step_s", "compute_s", "codec_s", "comm_s", "idle_s", "push_s", "pull_s"),
    *("bytes_sent", "bytes_received", "nonfinite"),
)
# For each field: its total, its count and its largest value.
MeasurementSums = dict[str, list[float]]


def add_rows(sums: MeasurementSums, rows: list[Measurement]) -> None:
    """Update each field's running total, count and maximum in `sums` with per-step measurements.

    If a field's value is a list, the length of the list is used.
    """
    for row in rows:
        for key, value in row.items():
            if value is not None and key not in _LABELS:
                number = len(value) if isinstance(value, list) else value
                total, count, largest = sums.get(key, (0, 0, number))
                sums[key] = [total + number, count + 1, max(largest, number)]


def epoch_means(sums: MeasurementSums) -> dict[str, float]:
    """Return the mean of each timing and communication measurement over an epoch.

    Two fields also get their maximum: `staleness` (global updates that a worker had missed) and
    `lead` (steps by which it was ahead of the slowest worker).
    """
    steps = sums["step_s"][1]
    means = {
        key: total / (steps if key in _PER_STEP else count)
        for key, (total, count, _) in sums.items()
    }
    return means | {f"{key}_max": sums[key][2] for key in ("staleness", "lead") if key in sums}


def write_rows(folder: Path, rows: list[Measurement], size: int) -> int:
    """Cut exchange.jsonl to `size` bytes, append the measurements, and return the new size.

    Write errors are ignored. If the disk is full, the next checkpoint save will report it.
    """
    with suppress(OSError), (folder / MEASUREMENTS_FILE).open("ab") as file:
        file.truncate(size)
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
        file.flush()
        size = os.fstat(file.fileno()).st_size
    return size


def truncate_measurements(folder: Path, saved_size: int) -> int:
    """Cut exchange.jsonl, the per-step communication log, back to `saved_size` bytes.

    A resumed run repeats the steps after its checkpoint, so their lines must go. Returns the file's
    new size.
    """
    path = folder / MEASUREMENTS_FILE
    size = path.stat().st_size if path.exists() else 0
    if size > saved_size:
        os.truncate(path, saved_size)
    return min(saved_size, size)
