"""Tracks a run's current epoch and step, and its metrics so far. Checkpoints store both."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from hvdarts.runfolder.measurements import epoch_means

MetricsRow = dict[str, Any]


def balanced_top1_suffix(row: MetricsRow) -> str:
    """Return " (balanced top-1 …%)" for a validation on imbalanced classes, or else "".

    Balanced top-1 is the mean of the per-class accuracies. `row` holds the validation's metrics.
    """
    balanced = row.get("val_balanced_top1")
    if balanced is None:
        return ""
    is_imbalanced = "val_commonest_share" in row or abs(balanced - row["val_top1"]) >= 0.005
    return f" (balanced top-1 {balanced:.2f}%)" if is_imbalanced else ""


@dataclass
class EpochTotals:
    """Running sums of the training metrics and timings in the current epoch."""

    loss: float = 0.0
    top1: float = 0.0
    top5: float = 0.0
    images: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # Seconds spent waiting for data, averaged over the ranks.
    exchange: dict[str, list[float]] = field(default_factory=dict)  # Sums of exchange measurements.

    def mean(self, total: float) -> float:
        """Return `total`, such as the summed loss, divided by the epoch's image count so far."""
        return total / max(self.images, 1)


@dataclass
class RunProgress:
    """A run's position (epoch, step and sample) and the metrics of all its validations so far.

    The fields are keys in the checkpoint file.
    """

    epoch: int = 0  # Epochs finished.
    cursor: int = 0  # Samples taken from the current epoch.
    step: int = 0
    validated_step: int = 0
    rate: float = 0.0  # The latest learning rate.
    best_top1: float | None = None
    device_seconds: float = 0.0
    measured_bytes: int = 0  # The length of exchange.jsonl.
    tally: EpochTotals = field(default_factory=EpochTotals)
    history: list[MetricsRow] = field(default_factory=list)  # One row for each finished epoch.
    evaluations: list[MetricsRow] = field(default_factory=list)  # Those that end no epoch.

    @property
    def last_row(self) -> MetricsRow | None:
        """The metrics of the latest validation, or None if there has been none."""
        rows = self.evaluations[-1:] + self.history[-1:]
        return max(rows, key=lambda row: row.get("step", 0), default=None)

    @property
    def best_row(self) -> MetricsRow:
        """The metrics of the first validation that reached the best top-1.

        The dict is empty if there was no validation, or if the best score was imported from another
        program's run.
        """
        rows = (row for row in self.history + self.evaluations if "step" in row)
        best = (row for row in rows if row["val_top1"] == self.best_top1)
        return min(best, key=lambda row: row["step"], default={})

    @property
    def best_step(self) -> int | None:
        return self.best_row.get("step")

    def record_validation(
        self, score: MetricsRow, ends_epoch: bool, provisional: bool = False
    ) -> bool:
        """Add a validation's metrics, `score`, to the history. Return whether top-1 is a new best.

        The epoch's mean training loss and accuracy are stored with them. If `ends_epoch` is true,
        the epoch counter advances and the epoch's running sums are reset.

        A `provisional` validation is one that an unbroken run would not make. It counts as the best
        only if the run has no other score, and only until `discard_provisional` is called.
        """
        tally = self.tally
        may_be_best = not provisional or (self.best_top1 is None and self.last_row is None)
        row: MetricsRow = {"epoch": 0, "step": 0, **score}  # A linear probe has only its score.
        if self.step:
            row = {
                "epoch": self.epoch + 1,
                "step": self.step,
                "lr": self.rate,
                "train_loss": tally.mean(tally.loss),
                "train_top1": 100 * tally.mean(tally.top1),
                "train_top5": 100 * tally.mean(tally.top5),
                **score,
                "images_per_s": self.cursor / tally.seconds,
                "data_wait": tally.waited / tally.seconds,
            }
        row["time"] = round(time.time())
        if tally.exchange:
            row["exchange"] = epoch_means(tally.exchange)
        if provisional:
            row["provisional"] = True
        self.validated_step = self.step
        (self.history if ends_epoch else self.evaluations).append(row)
        if ends_epoch:
            self.epoch, self.cursor, self.tally = self.epoch + 1, 0, EpochTotals()
        is_best = may_be_best and (self.best_top1 is None or row["val_top1"] > self.best_top1)
        if is_best:
            self.best_top1 = row["val_top1"]
        return is_best

    def discard_provisional(self) -> None:
        """Undo the latest validation if it was provisional, before the run goes on."""
        if not (self.evaluations and self.evaluations[-1].get("provisional")):
            return
        row = self.evaluations.pop()
        self.validated_step = (self.last_row or {}).get("step", 0)
        if self.last_row is None and self.best_top1 == row["val_top1"]:
            self.best_top1 = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "RunProgress":
        return replace(cls(**values), tally=EpochTotals(**values["tally"]))
