"""Computes standard deviations and 95% confidence intervals of scores, which are in percent."""

import math
import statistics
import warnings
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
_RESOLUTION = 0.01
Interval = tuple[float, float]


def binomial_interval(top1: float, images: int) -> Interval:
    """Return the 95% Clopper-Pearson interval of an accuracy measured on `images` images."""
    from scipy import stats  # Slow to import.

    interval = stats.binomtest(round(top1 * images / 100), images).proportion_ci(CONFIDENCE)
    return 100 * float(interval.low), 100 * float(interval.high)


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Return Student's 95% confidence interval for the mean of `scores`, or None if none differ."""
    from scipy import stats

    if len(set(scores)) < 2:
        return None
    with warnings.catch_warnings(action="ignore"):  # scipy warns if they differ very little.
        interval = stats.ttest_1samp(scores, 0).confidence_interval(CONFIDENCE)
    return float(interval.low), float(interval.high)


def random_mean_range(population: Sequence[float], count: int) -> Interval:
    """Return the central 95% range of the mean of `count` scores drawn from `population`.

    The scores are drawn with replacement. The result is exact for scores rounded to 0.01.
    """
    from scipy import fft

    steps = np.rint(np.asarray(population) / _RESOLUTION).astype(int)
    shares = np.bincount(steps) / len(steps)
    # The distribution of a sum is the convolution of its terms' distributions.
    size = fft.next_fast_len(count * len(shares), real=True)
    cumulative = fft.irfft(fft.rfft(shares, size) ** count, size).cumsum()
    tail = (1 - CONFIDENCE) / 2
    low, high = (int(np.argmax(cumulative >= level - 1e-9)) for level in (tail, 1 - tail))
    return low * _RESOLUTION / count, high * _RESOLUTION / count


def difference_interval(scores: Sequence[float], baseline: Sequence[float]) -> Interval | None:
    """Return Welch's 95% confidence interval for the mean of `scores` minus the mean of `baseline`.

    Return None if either side has fewer than two values, or if neither side varies.
    """
    from scipy import stats

    if min(len(scores), len(baseline)) < 2 or len(set(scores)) == len(set(baseline)) == 1:
        return None
    with warnings.catch_warnings(action="ignore"):  # scipy warns if one side does not vary.
        interval = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval(
            CONFIDENCE
        )
    return float(interval.low), float(interval.high)


def std_between_cells(cells: Sequence[Sequence[float]]) -> float | None:
    """Return the sample standard deviation of several architectures' mean scores.

    `cells` has one list for each architecture, with the scores of its repeated trainings. Return
    None if there is only one architecture.
    """
    return statistics.stdev(map(statistics.fmean, cells)) if len(cells) > 1 else None


def std_within_cells(cells: Sequence[Sequence[float]]) -> float | None:
    """Return the pooled standard deviation of repeated trainings of the same architecture.

    `cells` has one list of scores for each architecture. Return None if no list has two scores.
    """
    degrees_of_freedom = sum(len(scores) - 1 for scores in cells)
    squares = sum(statistics.pvariance(scores) * len(scores) for scores in cells)
    return math.sqrt(squares / degrees_of_freedom) if degrees_of_freedom else None
