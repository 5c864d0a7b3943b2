"""What chance does to a score: spreads, and 95% intervals. Scores are in percent."""

import math
import statistics
import warnings
from collections.abc import Sequence

CONFIDENCE = 0.95
Interval = tuple[float, float]


def binomial_interval(top1: float, images: int) -> Interval:
    """Clopper and Pearson's, for the chance in which images were drawn."""
    from scipy import stats  # Slow to import.

    found = stats.binomtest(round(top1 * images / 100), images).proportion_ci(CONFIDENCE)
    return 100 * float(found.low), 100 * float(found.high)


def difference_interval(own: Sequence[float], other: Sequence[float]) -> Interval | None:
    """Welch's, for the difference of two means. None where the spread cannot be told."""
    from scipy import stats

    if min(len(own), len(other)) < 2 or len(set(own)) == len(set(other)) == 1:
        return None
    with warnings.catch_warnings(action="ignore"):  # Of one side with no spread.
        found = stats.ttest_ind(own, other, equal_var=False).confidence_interval(CONFIDENCE)
    return float(found.low), float(found.high)


def spread_between(cells: Sequence[Sequence[float]]) -> float | None:
    """The sample deviation of the cells' means."""
    return statistics.stdev(map(statistics.fmean, cells)) if len(cells) > 1 else None


def spread_within(cells: Sequence[Sequence[float]]) -> float | None:
    """The pooled deviation of each cell's scores from its own mean."""
    freedom = sum(len(scores) - 1 for scores in cells)
    squares = sum(statistics.pvariance(scores) * len(scores) for scores in cells)
    return math.sqrt(squares / freedom) if freedom else None
