"""Compares each search method's accuracy with that of randomly sampled cells, for reports."""

import statistics
from dataclasses import dataclass

from hvdarts.nas.methods import RANDOM_METHOD
from hvdarts.tools.comparison.groups import ReportRow, by_search, differing_settings, row_label
from hvdarts.tools.comparison.intervals import Interval, difference_interval
from hvdarts.tools.comparison.results import Scores, all_match


def top1_by_search(row: ReportRow, tested: bool) -> list[list[float]]:
    """Return the top-1 scores of the trainings in `row`, as one list per searched architecture.

    Use test scores if `tested` is true, and otherwise each training's best validation score.
    """

    def top1(scores: Scores) -> float:
        return scores.test.top1 if scores.test and tested else scores.best["val_top1"]

    return [[top1(run.scores) for run in runs if run.scores] for runs in by_search(row.shown)]


def _independent_scores(row: ReportRow, tested: bool) -> list[float]:
    """Return statistically independent top-1 scores of the runs in `row`, for a t-test.

    Repeated trainings of one search's result are not independent, so their scores are averaged.
    """
    cells = top1_by_search(row, tested)
    # If the architecture did not come from a search, each run gives its own score.
    return list(map(statistics.fmean, cells)) if row.shown[0].search else cells[0]


def _is_control(row: ReportRow) -> bool:
    return row.is_scored_training and row.shown[0].cell_origin.get("recipe") == RANDOM_METHOD


def _scored_on_same_images(row: ReportRow, control: ReportRow) -> bool:
    """Return whether two rows share their test images, or validation images if one is untested."""
    if row.test_set and control.test_set:
        return row.test_set == control.test_set
    return all_match(row.validation_set, control.validation_set)


def _find_control(row: ReportRow, rows: list[ReportRow]) -> ReportRow | None:
    """Find the random-search baseline for `row` among `rows`.

    A baseline's runs trained randomly sampled cells on the same images as `row`. Return the
    baseline with the most similar settings, or None if there is no baseline.
    """
    if not row.is_scored_training or _is_control(row):
        return None
    run = row.shown[0]
    controls = [
        other
        for other in filter(_is_control, rows)
        if not {"data", "pixels"} & set(run.provenance.differences(other.shown[0].provenance))
    ]

    def similarity(control: ReportRow) -> tuple[bool, bool, bool, int]:
        return (
            _scored_on_same_images(row, control),
            control.shown[0].cell_origin.get("scope") == run.cell_origin.get("scope"),
            not differing_settings(run, control.shown[0]),
            len(control.scores),
        )

    return max(controls, key=similarity, default=None)


@dataclass(frozen=True)
class ControlDifference:
    """A search method's mean top-1 minus that of random cells, with a 95% confidence interval."""

    mean: float | None = None  # None if there is no baseline that was scored on the same images.
    interval: Interval | None = None
    caveats: tuple[str, ...] = ()  # Notes on what limits or prevents the comparison.


def difference_from_control(row: ReportRow, rows: list[ReportRow]) -> ControlDifference:
    """Return the mean top-1 of `row` minus that of a random-search baseline among `rows`."""
    control = _find_control(row, rows)
    if not control:
        return ControlDifference()
    name, tested = row_label(control, rows), bool(row.test_set and control.test_set)
    if not _scored_on_same_images(row, control):
        images = f"{'test' if tested else 'validation'} images and labels"
        caveat = f"not compared with {name}, which is not known to have the same {images}"
        return ControlDifference(caveats=(caveat,))
    scores, control_scores = (_independent_scores(side, tested) for side in (row, control))
    interval = difference_interval(scores, control_scores)
    run, control_run = row.shown[0], control.shown[0]
    scopes = {member.cell_origin.get("scope") for member in (run, control_run)} - {None, ""}
    too_few = min(len(scores), len(control_scores)) < 2
    covers_zero = interval is not None and interval[0] <= 0 <= interval[1]
    some_tested = any(result.test for result in row.scores + control.scores)
    left_out = len(control.without_score)
    caveats = {
        f"too few seeds to compare with {name}: an interval needs two of each": too_few,
        f"no interval against {name}, since all seeds have the same score": not (
            too_few or interval
        ),
        f"{len(scores)} and {len(control_scores)} seeds cannot tell it from {name}": covers_zero,
        f"compared with {name} on validation scores": some_tested and not tested,
        f"compared with only {len(control.scores)} of the {len(control.scores) + left_out} seeds "
        f"of {name}": left_out > 0,
        f"trained with other settings than {name}": bool(differing_settings(run, control_run)),
        f"from other candidates, limits or budget than {name}": len(scopes) > 1,
    }
    mean = statistics.fmean(scores) - statistics.fmean(control_scores)
    return ControlDifference(mean, interval, tuple(text for text in caveats if caveats[text]))
