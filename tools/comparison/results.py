"""Defines a run's result: its scores and the images that they are on, or why it has no score.

Every accuracy in a table is read from a `Scores` value, so a run with a `NoScore` cannot add one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from hvdarts.models.provenance import hash_strings
from hvdarts.nas.results import DIVERGED_LOSS, has_finite_loss
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import FinalScore
from hvdarts.runfolder.progress import MetricsRow, RunProgress

NoScoreKind = Literal["failed", "diverged", "unfinished"]


@dataclass(frozen=True)
class ImageSet:
    """Identifies the images and labels of a score. Only scores on matching sets are compared."""

    identity: str  # A hash, or "" if an earlier release recorded none.
    images: int  # Those that could be read.
    whole_content: str = ""  # A stricter hash of validation images, which newer releases add.

    def matches(self, other: "ImageSet") -> bool:
        if (self.identity, self.images) != (other.identity, other.images):
            return False
        both_known = self.whole_content and other.whole_content
        return not both_known or self.whole_content == other.whole_content

    def __str__(self) -> str:
        digest = self.whole_content or self.identity
        return f"{self.images:,} images, " + (f"#{digest[:7]}" if digest else "not recorded")


def representatives(image_sets: Iterable[ImageSet | None]) -> dict[ImageSet, ImageSet]:
    """Map each of `image_sets` to one of them, so that those mapped to the same one all match."""
    classes: list[list[ImageSet]] = []
    for images in dict.fromkeys(filter(None, image_sets)):
        matching = [members for members in classes if all(map(images.matches, members))]
        if matching:
            matching[0].append(images)
        else:
            classes.append([images])
    return {images: members[0] for members in classes for images in members}


def all_match(*image_sets: ImageSet | None) -> bool:
    """Return whether all `image_sets` hold the same images and labels. None is ignored."""
    return len(set(representatives(image_sets).values())) <= 1


@dataclass(frozen=True)
class Scores:
    """The result of a finished run. All fields are empty for a search that trains nothing."""

    best: MetricsRow = field(default_factory=dict)  # The validation of model_best.pth.tar.
    last: MetricsRow = field(default_factory=dict)
    validation_set: ImageSet | None = None
    mid_epoch_validations: int = 0  # Each is one more chance at a best score.
    test: FinalScore | None = None

    @property
    def test_set(self) -> ImageSet | None:
        return ImageSet(self.test.image_set, self.test.images) if self.test else None


@dataclass(frozen=True)
class NoScore:
    """The result of a run that failed, diverged or is unfinished."""

    kind: NoScoreKind
    reason: str


RunResult = Scores | NoScore


def validation_rows(progress: RunProgress) -> list[MetricsRow]:
    """Return the metrics of each validation of a run, mid-epoch ones too, oldest first."""
    rows = progress.history + progress.evaluations
    scored = (row for row in rows if row.get("val_top1") is not None)
    return sorted(scored, key=lambda row: (row["epoch"], row.get("step", 0)))


def validation_set(experiment: Experiment, progress: RunProgress) -> ImageSet:
    """Identify a run's validation images and labels, by the hashes of its whole data set."""
    data = experiment.provenance.data
    images = (progress.last_row or {}).get("val_images", data.counts.get("val", 0))
    return ImageSet(hash_strings([data.fingerprint, data.content]), images, data.whole_content)


def has_finite_outputs(row: MetricsRow) -> bool:
    """Return whether the accuracies in `row`, one validation's metrics, mean anything."""
    # A row that was imported from another program's run may have no loss.
    return has_finite_loss(row) or ("imported" in row and row["val_loss"] is None)


def _divergence(best: MetricsRow, last: MetricsRow, test: FinalScore | None) -> str | None:
    """Return how a run diverged, or None if it did not."""
    for row in (last, best):
        if row and not has_finite_outputs(row):
            return f"its validation outputs are not finite in epoch {row['epoch']}"
    if test and test.loss is None:
        return "its test outputs are not finite"
    if (last.get("train_loss") or 0) > DIVERGED_LOSS:
        return f"its training loss is {last['train_loss']:.3g} in epoch {last['epoch']}"
    return None


def recorded_failure(status: dict[str, Any]) -> NoScore | None:
    """Return the failure that `status`, the content of a run's status.json, records, if any."""
    return NoScore("failed", str(status.get("reason"))) if status.get("state") == "failed" else None


def run_result(
    experiment: Experiment, progress: RunProgress, status: dict[str, Any], test: FinalScore | None
) -> RunResult:
    """Return the result of a run, from its latest checkpoint, its status.json and its test.json."""
    epochs, failure = experiment.options.epochs, recorded_failure(status)
    if progress.epoch < epochs:
        return failure or NoScore("unfinished", f"{progress.epoch} of {epochs} epochs")
    if test and test.step != progress.best_step:
        test = None  # It belongs to an earlier best checkpoint.
    rows = validation_rows(progress)
    last = rows[-1] if rows else {}
    # A run that another program began does not record which validation was its best.
    best = progress.best_row or max(rows, key=lambda row: row["val_top1"], default={})
    divergence = _divergence(best, last, test)
    if divergence:
        return NoScore("diverged", divergence)
    images = validation_set(experiment, progress)
    return failure or Scores(best, last, images, len(progress.evaluations), test)
