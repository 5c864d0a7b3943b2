"""Compares each row's accuracy with that of the baseline row, or else of random cells."""

import statistics

from hvdarts.nas.methods import RANDOM_METHOD
from hvdarts.tools.comparison.differences import (
    ControlDifference,
    difference_from_all_cells,
    score_difference,
)
from hvdarts.tools.comparison.groups import ReportRow, by_search, differing_settings, row_label
from hvdarts.tools.comparison.results import Scores, all_match


def top1_by_search(row: ReportRow, tested: bool) -> list[list[float]]:
    """Return the top-1 scores of the trainings in `row`, as one list per searched architecture.

    Use test scores if `tested` is true, and otherwise each training's best validation score.
    """

    def top1(scores: Scores) -> float:
        return scores.test.top1 if scores.test and tested else scores.best["val_top1"]

    return [[top1(run.scores) for run in runs if run.scores] for runs in by_search(row.shown)]


def independent_scores(row: ReportRow, tested: bool) -> list[float]:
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
    """Find the random control for `row` among `rows`.

    A control's runs trained randomly sampled cells on the same images as `row`. Return the control
    with the most similar settings, or None if there is none.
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
            control.shown[0].scope == run.scope,
            not differing_settings(run, control.shown[0]),
            len(control.scores),
        )

    return max(controls, key=similarity, default=None)


def find_baseline(rows: list[ReportRow]) -> ReportRow | None:
    return next((row for row in rows if row.is_baseline), None)


def _fairness_caveats(row: ReportRow, control: ReportRow, name: str) -> dict[str, bool]:
    """Map each reason why a comparison of two rows may be unfair to whether it applies."""
    scored, seeds = len(control.scores), len(control.scores) + len(control.without_score)
    caveats = {f"compared with only {scored} of the {seeds} seeds of {name}": scored < seeds}
    is_same_sweep = row.point and control.point and row.point.sweep == control.point.sweep
    if is_same_sweep or not (row.runs and control.runs):  # A sweep is meant to differ.
        return caveats
    run, control_run = row.shown[0], control.shown[0]
    other_training = not row.benchmark and bool(differing_settings(run, control_run))
    scopes = {run.scope, control_run.scope} - {None, ""}
    return caveats | {
        f"trained with other settings than {name}": other_training,
        f"from other candidates, limits or budget than {name}": len(scopes) > 1,
    }


def _difference_of_trainings(row: ReportRow, control: ReportRow, name: str) -> ControlDifference:
    tested = bool(row.test_set and control.test_set)
    if not _scored_on_same_images(row, control):
        images = f"{'test' if tested else 'validation'} images and labels"
        caveat = f"not compared with {name}, which is not known to have the same {images}"
        return ControlDifference(caveats=(caveat,))
    some_tested = any(result.test for result in row.scores + control.scores)
    caveats = {f"compared with {name} on validation scores": some_tested and not tested}
    sides = independent_scores(row, tested), independent_scores(control, tested)
    return score_difference(sides, name, caveats | _fairness_caveats(row, control, name))


def _benchmark_sample(row: ReportRow) -> list[float] | float:
    """Return the benchmark's accuracies for a row's searches, or the exact one of a given cell."""
    return row.benchmark_scores if row.is_searched else row.benchmark_scores[0]


def _has_score(row: ReportRow) -> bool:
    return bool(row.benchmark_scores) if row.benchmark else row.is_scored_training


def difference_from_control(row: ReportRow, rows: list[ReportRow]) -> ControlDifference:
    """Return the mean top-1 of `row` minus that of its control.

    The control is the baseline among `rows`, if there is one. Otherwise it is the mean of all the
    benchmark's cells, or without a benchmark a row of trained random cells.
    """
    baseline = find_baseline(rows)
    if row is baseline or not _has_score(row):
        return ControlDifference()
    if row.benchmark and not baseline:
        return difference_from_all_cells(row, row.benchmark)
    control = baseline or _find_control(row, rows)
    if not control:
        return ControlDifference()
    name = row_label(control, rows)
    if not _has_score(control):
        return ControlDifference(caveats=(f"not compared with {name}, which has no score",))
    if row.benchmark:
        sides = _benchmark_sample(row), _benchmark_sample(control)
        return score_difference(sides, name, _fairness_caveats(row, control, name))
    return _difference_of_trainings(row, control, name)
