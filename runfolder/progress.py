"""How far a run has come. Each checkpoint stores this whole."""

from dataclasses import dataclass, field, replace
from typing import Any

Row = dict[str, Any]


@dataclass
class Tally:
    """Sums over the epoch so far."""

    loss: float = 0.0
    top1: float = 0.0
    top5: float = 0.0
    images: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # For data; the mean over the ranks.
    exchange: dict[str, list[float]] = field(default_factory=dict)  # Of its measurements.

    def mean(self, total: float) -> float:
        return total / max(self.images, 1)


@dataclass
class Progress:
    epoch: int = 0  # Epochs finished.
    cursor: int = 0  # Samples taken from the current epoch.
    step: int = 0
    validated_step: int = 0
    rate: float = 0.0
    best_top1: float | None = None
    device_seconds: float = 0.0
    measured_bytes: int = 0  # The length of exchange.jsonl.
    tally: Tally = field(default_factory=Tally)
    history: list[Row] = field(default_factory=list)  # One row for each finished epoch.
    evaluations: list[Row] = field(default_factory=list)  # Validations inside epochs.

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Progress":
        return replace(cls(**values), tally=Tally(**values["tally"]))
