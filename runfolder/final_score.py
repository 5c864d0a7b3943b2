"""test.json: what the best checkpoint of a finished run scored on the test split."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

FINAL_SCORE = "test.json"


@dataclass(frozen=True)
class FinalScore:
    top1: float  # Percent.
    top5: float
    balanced_top1: float
    loss: float | None  # None if it was not finite.
    images: int
    damaged: int
    origin: str  # What the images are in the data: "test", "val" or "held out of train".
    epoch: int  # From 1, of the checkpoint that was scored.
    step: int
    chose_epoch: bool  # They are the validation images too.


def read_final_score(folder: Path) -> FinalScore | None:
    """None if the run has none, or if the file is not as a run writes it."""
    try:
        values = json.loads((folder / FINAL_SCORE).read_bytes())
        own = {field.name: values[field.name] for field in fields(FinalScore)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    typed = all(isinstance(own[field.name], field.type) for field in fields(FinalScore))  # type: ignore[arg-type]
    return FinalScore(**own) if typed else None
