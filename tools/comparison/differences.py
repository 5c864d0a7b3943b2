"""Computes the difference between two rows' scores, or between a row and a whole benchmark."""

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
from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.intervals import (
    Interval,
    difference_interval,
    mean_interval,
    random_mean_range,
)


@dataclass(frozen=True)
class ControlDifference:
    """A row's mean top-1 minus that of its control, with a 95% confidence interval."""

    mean: float | None = None  # None if there is no control that was scored on the same images.
    interval: Interval | None = None
    caveats: tuple[str, ...] = ()  # Notes on what limits or prevents the comparison.
    is_exact: bool = False  # Both sides are fixed entries of a benchmark, so no interval is needed.


def score_difference(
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
        f"not significantly different from {name} (n = {counts})": covers_zero,
        **caveats,
    }
    applying = tuple(text for text in caveats if caveats[text])
    return ControlDifference(first - second, interval, applying, is_exact=not samples)


@cache
def _whole_nb201_scope() -> str:
    """Return the scope of a search that can find every cell of NAS-Bench-201."""
    request = RunRequest(RANDOM_METHOD, {}, {"space": "nb201"}, options_type=SearchOptions)
    return scope_hash(cast(ResolvedSearch, resolve(request, 1)))


@cache
def _range_of_random_means(benchmark: Benchmark, count: int) -> Interval:
    return random_mean_range(list(benchmark.accuracies.values()), count)


def difference_from_all_cells(row: ReportRow, benchmark: Benchmark) -> ControlDifference:
    """Return the mean accuracy of a row's cells minus that of all the benchmark's cells.

    The interval excludes 0 only if as many random cells rarely score so high or so low. A
    t-interval would not do: NAS-Bench-201's accuracies are so skewed that it calls three random
    cells better than their mean one time in four.
    """
    mean, count = statistics.fmean(row.benchmark_scores), len(row.benchmark_scores)
    if not row.is_searched:
        return ControlDifference(mean - benchmark.mean, is_exact=True)
    low, high = _range_of_random_means(benchmark, count)
    worst, best = (accuracy - benchmark.mean for accuracy in benchmark.extremes)
    interval = max(mean - high, worst), min(mean - low, best)
    is_by_chance = low - 0.005 <= mean <= high + 0.005  # The range is of rounded accuracies.
    scopes = {run.scope for run in row.shown} - {None, _whole_nb201_scope()}
    caveats = {
        f"not significantly different from random cells (n = {count})": is_by_chance,
        "its search could find only some of the table's cells": benchmark.operations and scopes,
    }
    applying = tuple(text for text in caveats if caveats[text])
    return ControlDifference(mean - benchmark.mean, interval, applying)
