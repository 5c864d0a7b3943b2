"""Logs each worker's timings and network traffic per step to exchange.jsonl, and averages them."""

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
    """Add per-step measurements, such as timings and bytes sent, to the running sums in `sums`.

    Each dict in `rows` holds one worker's measurements for one step. `sums` maps the name of a
    measurement to [total, count, maximum]. A measurement that is a list counts as its length.
    """
    for row in rows:
        for key, value in row.items():
            if value is not None and key not in _LABELS:
                number = len(value) if isinstance(value, list) else value
                total, count, largest = sums.get(key, (0, 0, number))
                sums[key] = [total + number, count + 1, max(largest, number)]


def epoch_means(sums: MeasurementSums) -> dict[str, float]:
    """Return an epoch's mean of each timing and network-traffic measurement.

    `sums` maps each measurement's name to its [total, count, maximum] over the epoch.
    """
    steps = sums["step_s"][1]
    means = {
        key: total / (steps if key in _PER_STEP else count)
        for key, (total, count, _) in sums.items()
    }
    # Staleness counts the global updates that a worker had missed. Lead counts the steps by which
    # a worker was ahead of the slowest worker.
    return means | {f"{key}_max": sums[key][2] for key in ("staleness", "lead") if key in sums}


def write_rows(folder: Path, rows: list[Measurement], size: int) -> int:
    """Append per-step timings and traffic to exchange.jsonl, and return the file's size in bytes.

    `size` is the size that the previous call returned. Write errors are ignored.
    """
    # If the disk is full, the next checkpoint save will report it.
    with suppress(OSError), (folder / MEASUREMENTS_FILE).open("ab") as file:
        file.truncate(size)  # Cut off anything that a failed write left behind.
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
        file.flush()
        size = os.fstat(file.fileno()).st_size
    return size


def truncate_measurements(folder: Path, saved_size: int) -> int:
    """Cut exchange.jsonl, the per-step communication log, back to `saved_size` bytes.

    `saved_size` is the file's size when the checkpoint was saved. A resumed run repeats the later
    steps, and would otherwise log them twice. Returns the file's new size.
    """
    path = folder / MEASUREMENTS_FILE
    size = path.stat().st_size if path.exists() else 0
    if size > saved_size:
        os.truncate(path, saved_size)
    return min(saved_size, size)
