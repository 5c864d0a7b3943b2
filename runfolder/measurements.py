"""exchange.jsonl, with a row for each worker and step, and the epoch means of those rows."""

import json
import os
from contextlib import suppress
from pathlib import Path

from hvdarts.exchange.base import Measurement

FILE = "exchange.jsonl"
_LABELS = ("epoch", "step", "rank", "time")
# These are summed over all rows and divided by the workers' steps, so that methods compare.
# The others are averaged over the rows that have them.
_PER_STEP = (
    *("step_s", "compute_s", "codec_s", "comm_s", "idle_s", "push_s", "pull_s"),
    *("bytes_sent", "bytes_received", "nonfinite"),
)
Sums = dict[str, list[float]]  # For each field: its total, its count and its largest value.


def add_rows(sums: Sums, rows: list[Measurement]) -> None:
    for row in rows:
        for key, value in row.items():
            if value is not None and key not in _LABELS:
                number = len(value) if isinstance(value, list) else value
                total, count, most = sums.get(key, (0, 0, number))
                sums[key] = [total + number, count + 1, max(most, number)]


def epoch_means(sums: Sums) -> dict[str, float]:
    steps = sums["step_s"][1]
    means = {
        key: total / (steps if key in _PER_STEP else count)
        for key, (total, count, _) in sums.items()
    }
    return means | {f"{key}_max": sums[key][2] for key in ("staleness", "lead") if key in sums}


def write_rows(folder: Path, rows: list[Measurement], size: int) -> int:
    """Returns the new size. A full disk loses rows here; it is for the next save to report."""
    with suppress(OSError), (folder / FILE).open("ab") as file:
        file.truncate(size)
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
        file.flush()
        size = os.fstat(file.fileno()).st_size
    return size


def rewind(folder: Path, saved: int) -> int:
    """Drop the rows of steps that the checkpoint lacks, since they will be taken again."""
    path = folder / FILE
    size = path.stat().st_size if path.exists() else 0
    if size > saved:
        os.truncate(path, saved)
    return min(saved, size)
