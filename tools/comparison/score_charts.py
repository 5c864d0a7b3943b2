"""Builds the charts of rows' final scores: by row, against a swept value, and against size."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.tools.comparison.columns import parameters_in_millions
from hvdarts.tools.comparison.control import independent_scores
from hvdarts.tools.comparison.differences import difference_from_all_cells
from hvdarts.tools.comparison.groups import ReportRow, row_label
from hvdarts.tools.comparison.intervals import mean_interval
from hvdarts.tools.comparison.results import representatives
from hvdarts.tools.figures.charts import Chart, Point, Series
from hvdarts.utils.assignments import Scalar, scalar_text

T = TypeVar("T")
MAX_LINES, MAX_RANKED_ROWS = 12, 30  # In one chart. The rest go into further charts.
_LOG_AXIS_RATIO = 20  # Sizes that differ by more get a logarithmic axis.
NamedChart = tuple[str, Chart]  # The name is for a file. Several charts may have the same.


def in_parts(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def benchmark_label(benchmark: Benchmark) -> str:
    return f"Benchmark {benchmark.metric} (%)"


def benchmark_reference(benchmark: Benchmark) -> tuple[str, float]:
    return "Mean of all cells", benchmark.mean


@dataclass(frozen=True)
class _ScoredRow:
    row: ReportRow
    label: str
    style: int
    scores: list[float]  # Independent of each other.

    def point(self, x: float) -> Point:
        """Return the row's mean score at `x`, with a 95% t-interval within the possible scores."""
        interval, benchmark = mean_interval(self.scores), self.row.benchmark
        lowest, highest = benchmark.extremes if benchmark else (0, 100)
        bounds = (max(interval[0], lowest), min(interval[1], highest)) if interval else None
        return Point(x, statistics.fmean(self.scores), bounds, self.scores)

    def point_against_random(self, x: float) -> Point:
        """Return `point`, but with a benchmark's `vs_random` interval.

        A chart that shows the mean of all cells then agrees with the table on which rows beat it.
        """
        point, benchmark = self.point(x), self.row.benchmark
        interval = difference_from_all_cells(self.row, benchmark).interval if benchmark else None
        if not (benchmark and interval):
            return point
        return point._replace(bounds=(benchmark.mean + interval[0], benchmark.mean + interval[1]))


@dataclass(frozen=True)
class _ComparableRows:
    """Rows whose scores are on the same images, or come from the same benchmark."""

    y_label: str
    rows: list[_ScoredRow]
    benchmark: Benchmark | None = None

    @property
    def reference(self) -> tuple[str, float] | None:
        return benchmark_reference(self.benchmark) if self.benchmark else None


def _comparable_groups(rows: list[ReportRow]) -> list[_ComparableRows]:
    """Group the rows that have scores. Test scores are used for the rows that have them."""
    benchmark = rows[0].benchmark
    if benchmark:
        looked_up = [
            _ScoredRow(row, row_label(row, rows), style, row.benchmark_scores)
            for style, row in enumerate(rows)
            if row.benchmark_scores
        ]
        return (
            [_ComparableRows(benchmark_label(benchmark), looked_up, benchmark)] if looked_up else []
        )
    image_sets = representatives(row.test_set or row.validation_set for row in rows)
    groups: dict[object, _ComparableRows] = {}
    for style, row in enumerate(rows):
        images, tested = row.test_set or row.validation_set, row.test_set is not None
        if images and row.is_scored_training:
            label = "Test top-1 (%)" if tested else "Best validation top-1 (%)"
            scored = _ScoredRow(row, row_label(row, rows), style, independent_scores(row, tested))
            groups.setdefault((image_sets[images], tested), _ComparableRows(label, [])).rows.append(
                scored
            )
    return list(groups.values())


def _rankings(group: _ComparableRows) -> Iterator[NamedChart]:
    for rows in in_parts(group.rows, MAX_RANKED_ROWS):
        series = [
            Series("", row.style, [row.point_against_random(index)])
            for index, row in enumerate(rows)
        ]
        labels = [row.label for row in rows]
        yield "scores", Chart("ranking", "", group.y_label, series, "", labels, group.reference)


def _sweep_charts(group: _ComparableRows, sweep: str, key: str) -> Iterator[NamedChart]:
    """Yield charts of the score against `key`, with a line for each value of the other keys."""
    lines: dict[str, dict[Scalar, _ScoredRow]] = {}
    for scored in group.rows:
        point = scored.row.point
        if point and point.sweep == sweep:
            others = (f"{k}={scalar_text(v)}" for k, v in point.values.items() if k != key)
            lines.setdefault(", ".join(others), {})[point.values[key]] = scored
    values = list(dict.fromkeys(value for line in lines.values() for value in line))
    if not any(isinstance(value, str) for value in values):
        values.sort(key=float)
    series = [
        Series(
            label, style, [line[value].point(x) for x, value in enumerate(values) if value in line]
        )
        for style, (label, line) in enumerate(lines.items())
    ]
    ticks = list(map(scalar_text, values))
    for part in in_parts(series, MAX_LINES):
        chart = Chart("sweep", key, group.y_label, part, categories=ticks)
        yield f"sweep-{sweep}-{key}", chart


@cache
def _best_cells_by_size(benchmark: Benchmark) -> Series | None:
    """Return, for each size of network in the benchmark, the range of its better half of cells."""
    if not benchmark.count_parameters:
        return None
    by_size: dict[float, list[float]] = {}
    for cells, accuracy in benchmark.accuracies.items():
        by_size.setdefault(benchmark.count_parameters(cells) / 1e6, []).append(accuracy)
    points = [Point(x, max(ys), (statistics.median(ys), max(ys))) for x, ys in by_size.items()]
    return Series("Median to best cell", 0, points)


def _size_charts(group: _ComparableRows) -> Iterator[NamedChart]:
    sized = ((row, parameters_in_millions(row.row).mean) for row in group.rows)
    series = [
        Series(row.label, row.style, [row.point_against_random(size)._replace(samples=())])
        for row, size in sized
        if size
    ]
    is_trained = any(run.trained for scored in group.rows for run in scored.row.runs)
    background = (
        _best_cells_by_size(group.benchmark) if group.benchmark and not is_trained else None
    )
    for part in in_parts(series, MAX_LINES):
        sizes = [line.points[0].x for line in part]
        chart = Chart(
            "scatter",
            "Parameters (millions)",
            group.y_label,
            part,
            reference=group.reference,
            background=background,
            is_log_x=max(sizes) > _LOG_AXIS_RATIO * min(sizes),
        )
        yield "size", chart


def score_charts(rows: list[ReportRow]) -> Iterator[NamedChart]:
    """Yield the charts that compare the scores of `rows`, with 95% intervals over their seeds."""
    for group in _comparable_groups(rows):
        yield from _rankings(group)
        points = (scored.row.point for scored in group.rows if scored.row.point)
        swept = dict.fromkeys((point.sweep, key) for point in points for key in point.values)
        for sweep, key in swept:
            yield from _sweep_charts(group, sweep, key)
        yield from _size_charts(group)
