"""Writes a run's metrics to metrics.jsonl, to one text file per metric, and to TensorBoard.

Each checkpoint stores the metrics of all epochs so far. The files are rewritten from that history,
so a crash can neither duplicate an epoch in them nor lose one.
"""

import hashlib
import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdarts.config.options import ResolvedOptions
from hvdarts.runfolder.progress import MetricsRow, RunProgress, balanced_top1_suffix
from hvdarts.runfolder.step_metrics import append_step_row
from hvdarts.utils.files import write_atomically

# Returns a task's extra files, as name to text.
ResultFiles = Callable[[RunProgress], dict[str, str]]
TEXT_FILES = {
    "learning_rate.txt": "lr",
    "train_acc.txt": "train_top1",
    "train_loss.txt": "train_loss",
    "test_acc_1.txt": "val_top1",
    "test_acc_5.txt": "val_top5",
    "test_loss.txt": "val_loss",
}
# Each TensorBoard tag, its key in a metrics row, and the factor to multiply the value by.
EPOCH_TAGS = (
    ("learning_rate", "lr", 1),
    ("Train/Avg_Loss", "train_loss", 1),
    ("Train/Avg_Top1", "train_top1", 0.01),
    ("Train/Avg_Top5", "train_top5", 0.01),
    ("Val/Avg_Loss", "val_loss", 1),
    ("Val/Avg_Top1", "val_top1", 0.01),
    ("Val/Avg_Top5", "val_top5", 0.01),
    ("Val/Balanced_Top1", "val_balanced_top1", 0.01),
    ("Speed/Images_per_s", "images_per_s", 1),
    ("Speed/Data_wait", "data_wait", 1),
)
STEP_TAGS = {"Step/Loss": "loss", "Step/Learning_rate": "lr", "Step/Gradient_norm": "grad_norm"}


def validation_scalars(row: MetricsRow, options: ResolvedOptions) -> dict[str, float]:
    """Return the metrics of one validation as a map from TensorBoard tag to value."""
    tags = (*EPOCH_TAGS, *options.curves)
    values = {tag: row[key] * factor for tag, key, factor in tags if row.get(key) is not None}
    logged = row.get("method", {}).items()
    values |= {f"Method/{name}": mean for name, mean in logged if mean is not None}
    return values | {f"Exchange/{key}": mean for key, mean in row.get("exchange", {}).items()}


def step_scalars(row: MetricsRow) -> dict[str, float]:
    """Return the metrics of one training step as a map from TensorBoard tag to value."""
    return {tag: row[key] for tag, key in STEP_TAGS.items() if row.get(key) is not None}


def json_line(row: MetricsRow) -> str:
    """Return a dict of metrics as one line of JSON, with null in place of NaN and infinity."""
    clean = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(clean) + "\n"


def epoch_line(row: MetricsRow, epochs: int) -> str:
    """Return the line that summarises a finished epoch in the log."""

    def formatted(key: str, format_spec: str) -> str:
        return "?" if row.get(key) is None else format(row[key], format_spec)

    left_out = f" ({row['val_damaged']:,} damaged left out)" if row.get("val_damaged") else ""
    return (
        f"Epoch {row['epoch']}/{epochs} done: train loss {formatted('train_loss', '.4f')}, "
        f"top-1 {formatted('train_top1', '.2f')}% | val loss {formatted('val_loss', '.4f')}, "
        f"top-1 {formatted('val_top1', '.2f')}%, top-5 {formatted('val_top5', '.2f')}% "
        f"on {formatted('val_images', ',')} images{left_out}{balanced_top1_suffix(row)} | "
        f"{formatted('images_per_s', ',.0f')} images/s"
        + (f" | genotype = {row['genotype']}" if "genotype" in row else "")
    )


class MetricsWriter:
    """Writes a run's metrics files and TensorBoard events."""

    def __init__(
        self,
        folder: Path,
        options: ResolvedOptions,
        results: ResultFiles,
        earlier_rows: list[MetricsRow],
    ) -> None:
        """Set up the writing of a run's metrics to files in `folder` and to TensorBoard.

        `results` is a function that returns extra files to write, such as a search's genotype.
        `earlier_rows` holds the per-step metrics that were logged before the run was resumed.
        """
        self.folder, self.options, self.results = folder, options, results
        self.log_dir = log_dir = Path(options.log_dir or folder)
        # Runs may share a --log-dir; each replaces only its own events.
        folder_hash = hashlib.sha256(os.fsencode(os.path.relpath(folder, log_dir))).hexdigest()[:8]
        self._suffix = f".hvdarts-{folder_hash}"
        self._events: Any = None
        # A resumed run replaces its TensorBoard event file, so these rows are written again.
        self._unwritten_step_rows = list(earlier_rows)
        self._events_lock = threading.Lock()  # Rows come from the thread that saves.
        self._written: tuple[int, int] | None = None

    def write(self, progress: RunProgress) -> None:
        """Rewrite metrics.jsonl and the other metrics files from the history in `progress`.

        Epochs that are not yet in TensorBoard are added there. Nothing is written if there has been
        no validation since the last call.
        """
        history = progress.history
        if self._written == (len(history), len(progress.evaluations)):
            return
        write_atomically(self.folder / "metrics.jsonl", "".join(map(json_line, history)))
        for name, key in TEXT_FILES.items():
            values = (math.nan if row.get(key) is None else row[key] for row in history)
            write_atomically(self.folder / name, "".join(f"{value}\n" for value in values))
        for name, text in self.results(progress).items():
            write_atomically(self.folder / name, text)
        evaluations_file = self.folder / "evaluations.jsonl"
        if progress.evaluations:
            write_atomically(evaluations_file, "".join(map(json_line, progress.evaluations)))
        else:
            evaluations_file.unlink(missing_ok=True)
        self._write_events(history[self._written[0] if self._written else 0 :])
        self._written = (len(history), len(progress.evaluations))

    def log_step_metrics(self, row: MetricsRow) -> None:
        """Append one step's metrics to steps.jsonl and to TensorBoard, ignoring write errors."""
        with suppress(OSError):  # If the disk is full, the next checkpoint save will report it.
            append_step_row(self.folder, json_line(row))
            self._write_events([], row)

    def _write_events(self, epoch_rows: list[MetricsRow], *step_rows: MetricsRow) -> None:
        """Write epoch metrics and step metrics to TensorBoard.

        The first call deletes the event files that this run wrote before it was resumed.
        """
        # Unlike SummaryWriter, EventsWriter has no background thread that could die unnoticed.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        def write(values: dict[str, float], step: int, wall_time: float | None) -> None:
            for tag, value in values.items():
                event = Event(
                    summary=scalar(tag, value), step=step, wall_time=wall_time or time.time()
                )
                self._events.write_event(event)

        with self._events_lock:
            if self._events is None:
                self.log_dir.mkdir(parents=True, exist_ok=True)
                for earlier in self.log_dir.glob(f"events.out.tfevents.*{self._suffix}"):
                    earlier.unlink()
                self._events = EventsWriter(str(self.log_dir.absolute() / "events"), self._suffix)
            earlier_rows, self._unwritten_step_rows = self._unwritten_step_rows, []
            for step_row in (*earlier_rows, *step_rows):
                write(step_scalars(step_row), step_row["step"], step_row.get("time"))
            for row in epoch_rows:
                write(validation_scalars(row, self.options), row["epoch"], row.get("time"))
            self._events.flush()
