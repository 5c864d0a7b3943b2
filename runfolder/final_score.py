"""Defines and reads test.json, the test-split score of a finished run's best checkpoint."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_type_hints

FINAL_SCORE_FILE = "test.json"


@dataclass(frozen=True)
class FinalScore:
    """The test-split metrics of a run's best checkpoint. The fields are the keys of test.json."""

    top1: float  # Percent.
    top5: float
    balanced_top1: float
    loss: float | None  # None if it was not finite.
    images: int
    damaged: int
    origin: str  # Where the images came from: "test", "val" or "held out of train".
    epoch: int  # The epoch of the checkpoint that was scored, from 1. A linear probe has 0.
    step: int
    chose_epoch: bool  # Whether these are also the validation images, which chose the best epoch.
    # A hash of the test images and their labels. Earlier releases did not record it.
    image_set: str = ""
    data_changed: bool = False  # Some of the images that the run held out for testing were missing.


def read_final_score(folder: Path) -> FinalScore | None:
    """Return the score in a run folder's test.json, or None if the file is missing or malformed."""
    try:
        values = json.loads((folder / FINAL_SCORE_FILE).read_bytes())
        names = (field.name for field in fields(FinalScore))
        score = FinalScore(**{name: values[name] for name in names if name in values})
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    types = get_type_hints(FinalScore)
    has_right_types = all(isinstance(value, types[name]) for name, value in vars(score).items())
    return score if has_right_types else None
