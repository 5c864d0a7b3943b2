"""Writes and averages exchange.jsonl, the communication measurements of each worker and step."""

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
    """Add measurement rows to the running `sums`, in place. A list counts as its length."""
    for row in rows:
        for key, value in row.items():
            if value is not None and key not in _LABELS:
                number = len(value) if isinstance(value, list) else value
                total, count, largest = sums.get(key, (0, 0, number))
                sums[key] = [total + number, count + 1, max(largest, number)]


def epoch_means(sums: MeasurementSums) -> dict[str, float]:
    """Return the mean of each measured field, and the maximum of `staleness` and `lead`."""
    steps = sums["step_s"][1]
    means = {
        key: total / (steps if key in _PER_STEP else count)
        for key, (total, count, _) in sums.items()
    }
    return means | {f"{key}_max": sums[key][2] for key in ("staleness", "lead") if key in sums}


def write_rows(folder: Path, rows: list[Measurement], size: int) -> int:
    """Append rows to exchange.jsonl after its first `size` bytes, and return the new size.

    A full disk silently loses the rows. The next checkpoint save reports that problem.
    """
    with suppress(OSError), (folder / MEASUREMENTS_FILE).open("ab") as file:
        file.truncate(size)
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
        file.flush()
        size = os.fstat(file.fileno()).st_size
    return size


def truncate_measurements(folder: Path, saved_size: int) -> int:
    """Truncate exchange.jsonl to the size that the checkpoint recorded, and return its new size.

    The steps after the checkpoint will be run again, so their rows must go.
    """
    path = folder / MEASUREMENTS_FILE
    size = path.stat().st_size if path.exists() else 0
    if size > saved_size:
        os.truncate(path, saved_size)
    return min(saved_size, size)
