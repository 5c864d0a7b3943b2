"""Builds the charts of runs' metrics over their epochs."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.runfolder.progress import MetricsRow
from hvdarts.tools.comparison.groups import ReportRow, row_label
from hvdarts.tools.comparison.results import (
    ImageSet,
    has_finite_outputs,
    representatives,
    validation_set,
)
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.tools.comparison.score_charts import benchmark_label, benchmark_reference
from hvdarts.tools.figures.charts import Chart, Point, Series

TRAINING_METRICS = {
    "val_top1": "Validation top-1 (%)",
    "val_loss": "Validation loss",
    "train_loss": "Training loss",
    "lr": "Learning rate",
}
SEARCH_METRICS = {
    "val_top1": "Supernet's top-1 (%)",
    "train_loss": "Supernet's training loss",
    "cell_top1": "Cell's top-1 in the supernet (%)",
    "gap_top1": "Gap: supernet minus cell (points)",
    "skips": "Skip connections, normal cell",
    "entropy_normal": "Entropy, normal cell (nats)",
    "entropy_reduce": "Entropy, reduction cell (nats)",
}


@dataclass(frozen=True)
class Metric:
    """A quantity that can be read from each epoch's row of metrics.jsonl."""

    name: str  # Such as "search-skips", for the name of a file.
    label: str
    read: Callable[[MetricsRow], float | None]
    reference: tuple[str, float] | None = None

    def values(self, run: RunSummary) -> dict[int, float]:
        """Return the metric's finite values by epoch."""
        values = ((row["epoch"], self.read(row)) for row in run.progress.history)
        return {epoch: y for epoch, y in values if y is not None and math.isfinite(y)}


@dataclass(frozen=True)
class CurveRow:
    """The searches or trainings of one row of a table, with the row's label and line style."""

    label: str
    style: int
    runs: list[RunSummary]


def _stored_metric(command: str, key: str, label: str) -> Metric:
    def read(row: MetricsRow) -> float | None:
        value = row.get(key)
        is_meaningless = value is not None and key.endswith("_top1") and not has_finite_outputs(row)
        return None if is_meaningless else value

    return Metric(f"{command}-{key}", label, read)


def _logged_metric(name: str) -> Metric:
    return Metric(f"method-{name}", name, lambda row: row.get("method", {}).get(name))


def _benchmark_metric(benchmark: Benchmark) -> Metric:
    def read(row: MetricsRow) -> float | None:
        return benchmark.find(Cells.from_dict(row["cells"])) if "cells" in row else None

    label, reference = benchmark_label(benchmark), benchmark_reference(benchmark)
    return Metric("search-benchmark_top1", label, read, reference)


def metrics_of(rows: list[CurveRow], benchmark: Benchmark | None) -> list[Metric]:
    """Return the metrics to plot for `rows`, which hold only searches or only trainings."""
    runs = [run for row in rows for run in row.runs]
    if not runs[0].is_search:
        return [_stored_metric("train", *item) for item in TRAINING_METRICS.items()]
    history = (row for run in runs for row in run.progress.history)
    logged = sorted({name for row in history for name in row.get("method", {})})
    return [
        *([_benchmark_metric(benchmark)] if benchmark else []),
        *map(_logged_metric, logged),
        *(_stored_metric("search", *item) for item in SEARCH_METRICS.items()),
    ]


def curve_rows(rows: list[ReportRow], searched: bool) -> dict[ImageSet, list[CurveRow]]:
    """Return the searches in `rows` if `searched`, or else the trainings, by validation images.

    Only runs that were validated on the same images may share a chart.
    """
    plotted = [
        (validation_set(run.experiment, run.progress), style, run)
        for style, row in enumerate(rows)
        for run in (*row.runs, *row.searches)
        if run.experiment and run.is_search == searched
    ]
    chart_of = representatives(images for images, _, _ in plotted)
    runs: dict[ImageSet, dict[int, list[RunSummary]]] = {}
    for images, style, run in plotted:
        runs.setdefault(chart_of[images], {}).setdefault(style, []).append(run)
    return {
        images: [CurveRow(row_label(rows[i], rows), i, by_style[i]) for i in by_style]
        for images, by_style in runs.items()
    }


def _chart(metric: Metric, rows: list[CurveRow], series: list[Series]) -> Chart | None:
    drawn = [line for line in series if line.points]
    if not drawn:
        return None
    ends = sorted({end for row in rows for run in row.runs for end in run.stage_ends})
    return Chart("curve", "Epoch", metric.label, drawn, reference=metric.reference, stage_ends=ends)


def run_curves(metric: Metric, rows: list[CurveRow]) -> Chart | None:
    """Return a chart with a line for each run, faint if it has no score, or None if it is empty."""
    series = [
        Series(
            row.label,
            row.style,
            [Point(*item) for item in metric.values(run).items()],
            not run.scores,
        )
        for row in rows
        for run in row.runs
    ]
    return _chart(metric, rows, series)


def mean_curves(metric: Metric, rows: list[CurveRow]) -> Chart | None:
    """Return a chart with the mean and the range of each row's scored runs, or None if it is empty.

    An epoch is left out unless all those runs have a value for it.
    """
    series = []
    for row in rows:
        curves = [metric.values(run) for run in row.runs if run.scores]
        epochs = sorted(set.intersection(*map(set, curves))) if curves else []
        samples = ((epoch, [curve[epoch] for curve in curves]) for epoch in epochs)
        points = [Point(x, statistics.fmean(ys), (min(ys), max(ys))) for x, ys in samples]
        series.append(Series(row.label, row.style, points))
    return _chart(metric, rows, series)
