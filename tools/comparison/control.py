"""Compares each row's accuracy with that of the baseline row, or else of random cells."""

import statistics
from dataclasses import dataclass
from functools import cache
from typing import cast

from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import resolve
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.nas.methods import RANDOM_METHOD
from hvdarts.nas.options import ResolvedSearch, SearchOptions
from hvdarts.nas.results import scope_hash
from hvdarts.tools.comparison.groups import ReportRow, by_search, differing_settings, row_label
from hvdarts.tools.comparison.intervals import (
    Interval,
    difference_interval,
    mean_interval,
    random_mean_range,
)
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


@dataclass(frozen=True)
class ControlDifference:
    """A row's mean top-1 minus that of its control, with a 95% confidence interval."""

    mean: float | None = None  # None if there is no control that was scored on the same images.
    interval: Interval | None = None
    caveats: tuple[str, ...] = ()  # Notes on what limits or prevents the comparison.
    is_exact: bool = False  # Both sides are fixed entries of a benchmark, so no interval is needed.


def _difference(
    sides: tuple[list[float] | float, list[float] | float], name: str, caveats: dict[str, bool]
) -> ControlDifference:
    """Return the first of `sides` minus the second, which is called `name`.

    A side is a sample of independent scores, or one exact score. Those texts of `caveats` that map
    to True are added to the result's.
    """
    first, second = (statistics.fmean(s) if isinstance(s, list) else s for s in sides)
    samples, interval = [side for side in sides if isinstance(side, list)], None
    if len(samples) == 2:
        interval = difference_interval(*samples)
    elif samples:
        # Only one side varies. Its interval is symmetric, so it is moved to the difference.
        centre = statistics.fmean(samples[0])
        interval = mean_interval([score - centre + first - second for score in samples[0]])
    too_few = any(len(sample) < 2 for sample in samples)
    counts = " and ".join(str(len(sample)) for sample in samples)
    needed = "two of each" if len(samples) == 2 else "two"
    is_constant = bool(samples) and not too_few and interval is None
    covers_zero = interval is not None and interval[0] <= 0 <= interval[1]
    caveats = {
        f"too few seeds to compare with {name}: an interval needs {needed}": too_few,
        f"no interval against {name}, since all seeds have the same score": is_constant,
        f"{counts} seeds cannot tell it from {name}": covers_zero,
        **caveats,
    }
    applying = tuple(text for text in caveats if caveats[text])
    return ControlDifference(first - second, interval, applying, is_exact=not samples)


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
    return _difference(sides, name, caveats | _fairness_caveats(row, control, name))


@cache
def _whole_nb201_scope() -> str:
    """Return the scope of a search that can find every cell of NAS-Bench-201."""
    request = RunRequest(RANDOM_METHOD, {}, {"space": "nb201"}, options_type=SearchOptions)
    return scope_hash(cast(ResolvedSearch, resolve(request, 1)))


@cache
def _range_by_chance(benchmark: Benchmark, count: int) -> Interval:
    return random_mean_range(list(benchmark.accuracies.values()), count)


def _difference_from_all_cells(row: ReportRow, benchmark: Benchmark) -> ControlDifference:
    """Return the mean accuracy of a row's cells minus that of all the benchmark's cells.

    The interval excludes 0 only if as many random cells rarely score so high or so low. A
    t-interval would not do: NAS-Bench-201's accuracies are so skewed that it calls three random
    cells better than their mean one time in four.
    """
    mean, count = statistics.fmean(row.benchmark_scores), len(row.benchmark_scores)
    if not row.is_searched:
        return ControlDifference(mean - benchmark.mean, is_exact=True)
    low, high = _range_by_chance(benchmark, count)
    worst, best = (accuracy - benchmark.mean for accuracy in benchmark.extremes)
    interval = max(mean - high, worst), min(mean - low, best)
    scopes = {run.scope for run in row.shown} - {None, _whole_nb201_scope()}
    caveats = {
        f"{count} seed(s) cannot tell it from random cells": low - 0.005 <= mean <= high + 0.005,
        "its search could find only some of the table's cells": benchmark.operations and scopes,
    }
    applying = tuple(text for text in caveats if caveats[text])
    return ControlDifference(mean - benchmark.mean, interval, applying)


def _looked_up(row: ReportRow) -> list[float] | float:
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
        return _difference_from_all_cells(row, row.benchmark)
    control = baseline or _find_control(row, rows)
    if not control:
        return ControlDifference()
    name = row_label(control, rows)
    if not _has_score(control):
        return ControlDifference(caveats=(f"not compared with {name}, which has no score",))
    if row.benchmark:
        sides = _looked_up(row), _looked_up(control)
        return _difference(sides, name, _fairness_caveats(row, control, name))
    return _difference_of_trainings(row, control, name)
