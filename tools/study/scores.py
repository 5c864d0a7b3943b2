"""Tells whether a study's finished trainings were scored on the test split as it is today."""

from dataclasses import replace
from pathlib import Path

from hvdarts.config.options import DataOptions
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import read_final_score
from hvdarts.runfolder.rotation import find_latest_checkpoint
from hvdarts.runtime.exits import USER_ERRORS
from hvdarts.training.final_score import current_test_identity
from hvdarts.utils.option_rules import Compare
from hvdarts.utils.options import options_with


def _identity_today(run_folder: Path, checked: Experiment) -> str | None:
    """Return the identity of the images that train.py would score a run on, or None if it cannot.

    `checked` is a new training of the same row, which says where the data is now.
    """
    paths = {
        name: getattr(checked.options, name)
        for name in options_with(DataOptions, Compare.BY_CONTENT)
    }
    try:
        saved = find_latest_checkpoint(run_folder).checkpoint
        if saved is None:
            return None
        # As on a resume, the data is recorded again, but the run keeps the images that it has seen.
        stored, today = saved.experiment, checked.provenance
        trained = stored.provenance.trained | today.trained
        provenance = replace(stored.provenance, splits=today.splits, trained=trained)
        options = replace(stored.options, **paths)
        return current_test_identity(replace(stored, options=options, provenance=provenance))
    except USER_ERRORS:
        return None  # The study launches the run, which reports the error.


class ScoreChecker:
    """Compares the trainings' test.json files with today's test split.

    The trainings of a row that were scored on the same images share one answer. If nothing has
    changed, a row therefore costs one checkpoint and one listing of the test split.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[Path, str], bool] = {}

    def has_current_score(self, run_folder: Path, checked: Experiment) -> bool:
        score = read_final_score(run_folder)
        if not (score and score.image_set):
            return False
        key = run_folder.parent, score.image_set
        if key not in self._answers:
            self._answers[key] = _identity_today(run_folder, checked) == score.image_set
        return self._answers[key]

    def forget(self) -> None:
        """Drop the earlier answers, because the test split may have changed since."""
        self._answers.clear()
