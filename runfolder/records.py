"""The files of per-epoch figures. They are always written from the checkpoint's own history,
so no crash can double an epoch or lose one."""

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

from hvdarts.config.options import Resolved
from hvdarts.runfolder.points import add_point
from hvdarts.runfolder.progress import Progress, Row, balanced_words
from hvdarts.utils.files import write_atomically

Results = Callable[[Progress], dict[str, str]]  # A task's own files: their names and text.
TEXT_FILES = {
    "learning_rate.txt": "lr",
    "train_acc.txt": "train_top1",
    "train_loss.txt": "train_loss",
    "test_acc_1.txt": "val_top1",
    "test_acc_5.txt": "val_top5",
    "test_loss.txt": "val_loss",
}
# A tag, its key in a row, and the factor between them.
TAGS = (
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
POINT_TAGS = {"Step/Loss": "loss", "Step/Learning_rate": "lr", "Step/Gradient_norm": "grad_norm"}


def row_scalars(row: Row, options: Resolved) -> dict[str, float]:
    tags = (*TAGS, *options.curves)
    values = {tag: row[key] * by for tag, key, by in tags if row.get(key) is not None}
    return values | {f"Exchange/{key}": mean for key, mean in row.get("exchange", {}).items()}


def point_scalars(point: Row) -> dict[str, float]:
    return {tag: point[key] for tag, key in POINT_TAGS.items() if point.get(key) is not None}


def json_line(row: Row) -> str:
    """JSON has no NaN, so a figure that is not finite becomes null."""
    clean = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(clean) + "\n"


def epoch_line(row: Row, epochs: int) -> str:
    def shown(key: str, form: str) -> str:
        return "?" if row.get(key) is None else format(row[key], form)

    left_out = f" ({row['val_damaged']:,} damaged left out)" if row.get("val_damaged") else ""
    return (
        f"Epoch {row['epoch']}/{epochs} done: train loss {shown('train_loss', '.4f')}, "
        f"top-1 {shown('train_top1', '.2f')}% | val loss {shown('val_loss', '.4f')}, "
        f"top-1 {shown('val_top1', '.2f')}%, top-5 {shown('val_top5', '.2f')}% "
        f"on {shown('val_images', ',')} images{left_out}{balanced_words(row)} | "
        f"{shown('images_per_s', ',.0f')} images/s"
        + (f" | genotype = {row['genotype']}" if "genotype" in row else "")
    )


class Records:
    def __init__(
        self, folder: Path, options: Resolved, results: Results, points: list[Row]
    ) -> None:
        """`points` are those of earlier launches."""
        self.folder, self.options, self.results = folder, options, results
        self.log_dir = log_dir = Path(options.log_dir or folder)
        # Runs may share a --log-dir; each replaces only its own events.
        own = hashlib.sha256(os.fsencode(os.path.relpath(folder, log_dir))).hexdigest()[:8]
        self._suffix = f".hvdarts-{own}"
        self._events: Any = None
        self._unwritten_points = list(points)
        self._events_turn = threading.Lock()  # Rows come from the thread that saves.
        self._written: tuple[int, int] | None = None

    def write(self, progress: Progress) -> None:
        history = progress.history
        if self._written == (len(history), len(progress.evaluations)):
            return
        write_atomically(self.folder / "metrics.jsonl", "".join(map(json_line, history)))
        for name, key in TEXT_FILES.items():
            values = (math.nan if row.get(key) is None else row[key] for row in history)
            write_atomically(self.folder / name, "".join(f"{value}\n" for value in values))
        for name, text in self.results(progress).items():
            write_atomically(self.folder / name, text)
        between = self.folder / "evaluations.jsonl"
        if progress.evaluations or between.exists():
            write_atomically(between, "".join(map(json_line, progress.evaluations)))
        self._write_events(history[self._written[0] if self._written else 0 :])
        self._written = (len(history), len(progress.evaluations))

    def add_point(self, point: Row) -> None:
        """A full disk loses it here; it is for the next save to report."""
        with suppress(OSError):
            add_point(self.folder, json_line(point))
            self._write_events([], point)

    def _write_events(self, rows: list[Row], *points: Row) -> None:
        # The plain writer has no thread of its own that a full disk could kill unseen.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        def write(values: dict[str, float], step: int, when: float | None) -> None:
            for tag, value in values.items():
                event = Event(summary=scalar(tag, value), step=step, wall_time=when or time.time())
                self._events.write_event(event)

        with self._events_turn:
            if self._events is None:
                self.log_dir.mkdir(parents=True, exist_ok=True)
                for earlier in self.log_dir.glob(f"events.out.tfevents.*{self._suffix}"):
                    earlier.unlink()
                self._events = EventsWriter(str(self.log_dir.absolute() / "events"), self._suffix)
            earlier_points, self._unwritten_points = self._unwritten_points, []
            for point in (*earlier_points, *points):
                write(point_scalars(point), point["step"], point.get("time"))
            for row in rows:
                write(row_scalars(row, self.options), row["epoch"], row.get("time"))
            self._events.flush()
