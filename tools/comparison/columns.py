"""Declares every column that a report's table can have, and how its value is computed."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

from hvdarts.models.latency import LATENCY_CONDITIONS
from hvdarts.tools.comparison.control import difference_from_control, top1_by_search
from hvdarts.tools.comparison.groups import ReportRow, by_search, row_label
from hvdarts.tools.comparison.intervals import (
    Interval,
    binomial_interval,
    std_between_cells,
    std_within_cells,
)
from hvdarts.tools.comparison.notes import row_warnings, setting_notes, val_origin
from hvdarts.tools.comparison.results import NoScoreKind
from hvdarts.tools.comparison.runs import RunSummary

Reader = Callable[[RunSummary], float | None]
# Metrics of the gradient exchange, per worker and step: the title, the key, and a unit factor.
EXCHANGE_COLUMNS = (
    ("Step ms", "step_s", 1e3),
    ("Compute ms", "compute_s", 1e3),
    ("Codec ms", "codec_s", 1e3),
    ("Blocked ms", "comm_s", 1e3),
    ("Idle ms", "idle_s", 1e3),
    ("Exchange ms", "exchange_s", 1e3),
    ("Push ms", "push_s", 1e3),
    ("Pull ms", "pull_s", 1e3),
    ("Sent kB", "bytes_sent", 1e-3),
    ("Received kB", "bytes_received", 1e-3),
    ("Sent percent", "sent_fraction", 100),
    ("Pulled percent", "pull_fraction", 100),
    ("Staleness", "staleness", 1),
    ("Local steps", "local_steps", 1),
    ("Rejected", "rejected", 1),
    ("Non-finite percent", "nonfinite", 100),
)
METRIC_TITLES = {"top1": "top-1", "top5": "top-5", "balanced_top1": "balanced top-1"}
MISSING, LATENCY = "–", "latency_ms"


@dataclass(frozen=True)
class Statistic:
    """One number in a report's table: a mean over runs, and optionally a standard deviation."""

    mean: float | None
    deviation: float | None = None  # The sample standard deviation over seeds.
    digits: int = 2

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return MISSING if self.mean is None else f"{self.mean:.{self.digits}f}{spread}"

    def as_error(self) -> "Statistic":
        """Return this accuracy as an error rate, which is 100 minus the accuracy."""
        return self if self.mean is None else replace(self, mean=100 - self.mean)


@dataclass(frozen=True)
class IntervalEstimate(Statistic):
    """A score or score difference in a report's table, with its 95% confidence interval if any."""

    interval: Interval | None = None
    is_difference: bool = False

    def __str__(self) -> str:
        sign = "+" if self.is_difference else ""
        if self.mean is None:
            return MISSING
        bounds = " to ".join(f"{bound:{sign}.{self.digits}f}" for bound in self.interval or ())
        if not self.is_difference:
            return bounds
        return f"{self.mean:+.{self.digits}f} ({bounds or 'no interval'})"

    def as_error(self) -> "IntervalEstimate":
        total, bounds = 0 if self.is_difference else 100, self.interval
        if self.mean is None:
            return self
        interval = (total - bounds[1], total - bounds[0]) if bounds else None
        return replace(self, mean=total - self.mean, interval=interval)


@dataclass(frozen=True)
class ReportColumn:
    """Defines one column of the table that compares runs, including how to compute its values."""

    name: str  # In --columns, --sort and CSV.
    title: str  # In the forms that people read.
    read: Callable[[ReportRow], str | Statistic]
    accuracy: str = ""  # For an accuracy, its source: Best, Last, Test, Supernet, Paper or Control.
    optional: bool = False  # By default it is shown only if some row has a value.
    # CSV's default columns are sorted by this. A program may read them by position, so a new
    # column takes a higher number than all before it.
    csv_order: int = 0
    csv_only: bool = False  # By default the other forms leave it out.
    duplicate_of: str = ""  # Those forms also leave it out where it equals the column of this name.
    has_interval: bool = False  # CSV adds NAME_low and NAME_high.
    explanation: str = ""  # A line for the legend below the table.

    def as_error(self) -> "ReportColumn":
        """Return a copy of this accuracy column that shows error rates."""

        def read(row: ReportRow) -> str | Statistic:
            value = self.read(row)
            return value if isinstance(value, str) else value.as_error()

        return replace(self, name=f"{self.name}_error", title=f"{self.title} error", read=read)


def _over_seeds(
    read: Reader, digits: int = 2, exact: bool = False
) -> Callable[[ReportRow], Statistic]:
    """Return a function that computes a metric's mean and standard deviation over a row's runs.

    `read` gets the metric from one run. Set `exact` for a noise-free metric, such as a parameter
    count, so that "± 0" is not shown.
    """

    def summarise(row: ReportRow) -> Statistic:
        values = [value for value in map(read, row.shown) if value is not None]
        if not values or len(values) < len(row.shown):
            return Statistic(None)
        has_spread = len(set(values) if exact else values) > 1
        # Each search counts once, however often its cell was trained.
        searches = by_search(row.shown)
        mean = statistics.mean(statistics.mean(map(read, runs)) for runs in searches)  # type: ignore[type-var]
        return Statistic(mean, statistics.stdev(values) if has_spread else None, digits)

    return summarise


def _mean(read: Reader, factor: float) -> Callable[[ReportRow], Statistic]:
    """Return a function that maps a row to its runs' mean of `read(run)`, times `factor`.

    Runs for which `read` returns None are skipped.
    """

    def summarise(row: ReportRow) -> Statistic:
        values = [value for value in map(read, row.shown) if value is not None]
        return Statistic(factor * statistics.fmean(values) if values else None)

    return summarise


def _score_column(source: str, metric: str) -> ReportColumn:
    """Return the report column for one accuracy, such as "Best top-1".

    `metric` is a key such as "top1". `source` is "Best" or "Last" for a training's best or last
    validation, "Test" for the test split, or "Supernet" for a search's last validation.
    """

    def read(run: RunSummary) -> float | None:
        applies = run.is_search if source == "Supernet" else run.trained
        scores = run.scores
        if not (applies and scores):
            return None
        if source == "Test":
            return getattr(scores.test, metric, None)
        return (scores.best if source == "Best" else scores.last).get(f"val_{metric}")

    name, title = f"{source.lower()}_{metric}", f"{source} {METRIC_TITLES[metric]}"
    is_balanced = metric == "balanced_top1"
    optional = source in ("Test", "Supernet") or is_balanced
    return ReportColumn(
        name,
        title,
        _over_seeds(read),
        accuracy=source,
        optional=optional,
        csv_order=1 if optional else 0,
        duplicate_of=f"{source.lower()}_top1"
        if is_balanced
        else "",  # As when the classes are even.
    )


def _millions(key: str, digits: int) -> Callable[[ReportRow], Statistic]:
    """Return a function that maps a row to its runs' mean network size, in millions.

    `key` selects the measure of size: "parameters" or "mult_adds".
    """

    def read(run: RunSummary) -> float | None:
        return getattr(run.trained.cost, key) / 1e6 if run.trained else None

    return _over_seeds(read, digits, exact=True)


def _exchange_column(title: str, key: str, factor: float) -> ReportColumn:
    name = title.lower().replace(" ", "_").replace("-", "")
    return ReportColumn(
        name, title, _mean(lambda run: run.exchange_mean(key), factor), optional=True
    )


def _distinct_texts(read: Callable[[RunSummary], str]) -> Callable[[ReportRow], str]:
    """Return a function that reads a string from each run and joins the distinct ones by commas."""
    return lambda row: ", ".join(dict.fromkeys(filter(None, map(read, row.shown))))


def _cell_summary(row: ReportRow) -> str:
    """Return the name of the runs' DARTS cell, or a count such as "3 cells" if they differ."""
    names = {run.cell_name for run in row.shown if run.cells or run.trained}
    if len(names) > 1:
        return f"{len(names)} cells"
    return names.pop() if names else _distinct_texts(lambda run: run.cell_name)(row)


def _test_interval(row: ReportRow) -> IntervalEstimate:
    """Return the test top-1 of a row's only scored run, with a binomial 95% confidence interval.

    Return an empty estimate if the run has no test score, or if `row` has several runs. For
    several runs the report shows a standard deviation instead.
    """
    test = row.scores[0].test if len(row.scores) == 1 else None
    if not test:
        return IntervalEstimate(None)
    return IntervalEstimate(test.top1, interval=binomial_interval(test.top1, test.images))


def _top1_deviation(
    deviation: Callable[[list[list[float]]], float | None],
) -> Callable[[ReportRow], Statistic]:
    """Return a function that computes a standard deviation of several runs' top-1 scores.

    `deviation` is the formula to use. It receives one list of scores per architecture.
    """

    def summarise(row: ReportRow) -> Statistic:
        if not row.is_scored_training:
            return Statistic(None)
        return Statistic(deviation(top1_by_search(row, tested=row.test_set is not None)))

    return summarise


def _search_count(row: ReportRow) -> Statistic:
    """Return the number of searches that found the cells of a row's scored runs."""
    if not any(run.search for run in row.shown):
        return Statistic(None)
    return Statistic(len({run.search for run in row.runs if run.scores}), digits=0)


def _no_score_column(kind: NoScoreKind) -> ReportColumn:
    """Return the column that counts the runs that a row leaves out for one `kind` of reason."""

    def count(row: ReportRow) -> Statistic:
        kinds = [result.kind for result in row.without_score.values()]
        return Statistic(kinds.count(kind), digits=0)

    return ReportColumn(kind, kind.capitalize(), count, csv_order=4, csv_only=True)


def _search_hours(row: ReportRow) -> Statistic:
    """Return the mean device-hours of the architecture searches that found these runs' cells.

    A search counts once, however many runs trained its cell.
    """
    seconds = {
        run.search: run.search_seconds for run in row.shown if run.search_seconds is not None
    }
    if not seconds or len(seconds) < len(by_search(row.shown)):
        return Statistic(None)
    hours = statistics.fmean(seconds.values()) / 3600
    if not hours:
        return Statistic(hours, digits=0)
    return Statistic(hours, digits=4 if hours < 0.1 else 2)


def _latency(row: ReportRow) -> Statistic:
    """Return the mean latency of a row's networks, in milliseconds.

    An export takes seconds, so of several runs with one architecture only the first is timed.
    """
    first = {run.cells: run for run in reversed(row.shown)}
    return _over_seeds(lambda run: first[run.cells].latency, 3, exact=True)(row)


def _test_origin(run: RunSummary) -> str:
    return run.scores.test.origin if run.scores and run.scores.test else ""


def _test_chose_epoch(run: RunSummary) -> str:
    if not (run.scores and run.scores.test):
        return ""
    return "yes" if run.scores.test.chose_epoch else "no"


def all_columns(rows: list[ReportRow]) -> list[ReportColumn]:
    """Return every column that a table with these `rows` can have, in display order."""

    def notes(row: ReportRow) -> str:
        return "; ".join(row_warnings(row, rows) + setting_notes(row, rows))

    def against_control(row: ReportRow) -> IntervalEstimate:
        gap = difference_from_control(row, rows)
        return IntervalEstimate(gap.mean, interval=gap.interval, is_difference=True)

    hours = _mean(lambda run: run.progress.device_seconds if run.experiment else None, 1 / 3600)
    paper = _over_seeds(lambda run: run.paper_top1 and run.paper_top1[0], 1, exact=True)
    # To add a column, declare it here and nowhere else.
    return [
        ReportColumn("name", "Name", row_label, csv_order=1),
        ReportColumn("run", "Run", lambda row: row.folders),
        ReportColumn("cell", "Cell", _cell_summary),
        ReportColumn(
            "method", "Method", _distinct_texts(lambda run: run.method), optional=True, csv_order=2
        ),
        ReportColumn("recipe", "Recipe", _distinct_texts(lambda run: run.options.recipe)),
        ReportColumn("searches", "Searches", _search_count, optional=True, csv_order=2),
        ReportColumn("seeds", "Seeds", lambda row: Statistic(len(row.scores), digits=0)),
        *(
            _score_column(which, measure)
            for which in ("Best", "Last", "Test")
            for measure in METRIC_TITLES
        ),
        ReportColumn(
            "test_interval",
            "Test interval",
            _test_interval,
            accuracy="Test",
            optional=True,
            csv_order=3,
            has_interval=True,
            explanation="Test interval: the 95% confidence interval (Clopper-Pearson) that follows "
            "from the number of test images.",
        ),
        ReportColumn(
            "search_sd",
            "Search SD",
            _top1_deviation(std_between_cells),
            optional=True,
            csv_order=2,
            explanation="Search SD: the standard deviation of the searches' mean top-1. It "
            "includes the chance in their retrainings.",
        ),
        ReportColumn(
            "retrain_sd",
            "Retrain SD",
            _top1_deviation(std_within_cells),
            optional=True,
            csv_order=2,
            explanation="Retrain SD: that of one network's top-1 over its runs, pooled over the "
            "cells.",
        ),
        ReportColumn(
            "vs_random",
            "Vs random",
            against_control,
            accuracy="Control",
            optional=True,
            csv_order=2,
            has_interval=True,
            explanation="Vs random: top-1 less the random control's, on the test images if there "
            "are any, with Welch's 95% interval over the searches, or over the runs of a given "
            "network.",
        ),
        _score_column("Supernet", "top1"),
        ReportColumn("parameters_m", "Params (M)", _millions("parameters", 2)),
        ReportColumn("mult_adds_m", "Mult-adds (M)", _millions("mult_adds", 1)),
        ReportColumn(
            LATENCY,
            "Latency (ms)",
            _latency,
            csv_order=2,
            explanation=f"Latency: {LATENCY_CONDITIONS} of the machine that made this table.",
        ),
        ReportColumn(
            "search_hours",
            "Search device-hours",
            _search_hours,
            optional=True,
            csv_order=2,
            explanation="Search device-hours: the mean for one search.",
        ),
        ReportColumn("device_hours", "Device-hours", hours),
        *(_exchange_column(*column) for column in EXCHANGE_COLUMNS),
        ReportColumn("paper_top1", "Paper top-1", paper, accuracy="Paper"),
        ReportColumn("notes", "Notes", notes),
        ReportColumn(
            "val_split", "Validation split", _distinct_texts(val_origin), csv_order=1, csv_only=True
        ),
        ReportColumn(
            "test_split",
            "Test split",
            _distinct_texts(_test_origin),
            csv_order=1,
            csv_only=True,
        ),
        ReportColumn(
            "test_chose_epoch",
            "Test chose epoch",
            _distinct_texts(_test_chose_epoch),
            csv_order=1,
            csv_only=True,
        ),
        *map(_no_score_column, get_args(NoScoreKind)),
        ReportColumn(
            "test_set",
            "Test set",
            lambda row: row.test_set.identity if row.test_set else "",
            csv_order=4,
            csv_only=True,
        ),
    ]
