"""Declares every column that a report's table can have, and how its value is computed."""

import statistics
from collections.abc import Callable
from functools import cache
from typing import get_args

from hvdarts.models.genotype.catalog import cell_name
from hvdarts.models.latency import LATENCY_CONDITIONS
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.tools.comparison.control import difference_from_control, find_baseline, top1_by_search
from hvdarts.tools.comparison.groups import ReportRow, by_search, row_label
from hvdarts.tools.comparison.intervals import (
    binomial_interval,
    std_between_cells,
    std_within_cells,
)
from hvdarts.tools.comparison.notes import row_warnings, setting_notes, val_origin
from hvdarts.tools.comparison.results import NoScoreKind
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.tools.comparison.values import IntervalEstimate, ReportColumn, Statistic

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
LATENCY, PERCENTILE = "latency_ms", "benchmark_percentile"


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
    short_title = f"{source} balanced" if is_balanced else ""
    plain_top1 = f"{source.lower()}_top1"
    optional = source in ("Test", "Supernet") or is_balanced
    return ReportColumn(
        name,
        title,
        _over_seeds(read),
        accuracy=source,
        optional=optional,
        short_title=short_title,
        csv_order=1 if optional else 0,
        duplicate_of=plain_top1 if is_balanced else "",  # As when the classes are even.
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
    if row.given_cell:
        return cell_name(row.given_cell)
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
    runs = [same_search[0] for same_search in by_search(row.shown)]
    if runs and runs[0].kind != "training":
        runs = row.shown if row.benchmark else []  # Otherwise `device_hours` says it all.
    seconds = [run.search_seconds for run in runs if run.search_seconds is not None]
    if not seconds or len(seconds) < len(runs):
        return Statistic(None)
    hours = statistics.fmean(seconds) / 3600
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


def _summary(values: list[float], digits: int = 2, has_spread: bool = True) -> Statistic:
    if not values:
        return Statistic(None)
    deviation = statistics.stdev(values) if has_spread and len(values) > 1 else None
    return Statistic(statistics.fmean(values), deviation, digits)


def parameters_in_millions(row: ReportRow) -> Statistic:
    """Return the size of a row's trained networks, or else of those that the benchmark trained."""
    count = row.benchmark.count_parameters if row.benchmark else None
    if not count or any(run.trained for run in row.runs):
        return _millions("parameters", 2)(row)
    sizes = [count(cells) / 1e6 for cells in row.found_cells]
    return _summary(sizes, has_spread=len(set(sizes)) > 1)


def _seed_count(row: ReportRow) -> Statistic:
    return Statistic(None if row.given_cell else len(row.scores), digits=0)


def _benchmark_columns(benchmark: Benchmark | None) -> list[ReportColumn]:
    """Return the columns of the accuracies that were looked up, or [] without a benchmark."""
    if not benchmark:
        return []

    def percentile(row: ReportRow) -> Statistic:
        return _summary(list(map(benchmark.percentile, row.benchmark_scores)), 1, has_spread=False)

    return [
        ReportColumn(
            "benchmark_top1",
            f"Benchmark {benchmark.metric}",
            lambda row: _summary(row.benchmark_scores),
            accuracy="Benchmark",
            csv_order=5,
            explanation=f"{benchmark.description}. The mean of all {len(benchmark.accuracies):,} "
            f"cells is {benchmark.mean:.2f}.",
            short_title=benchmark.metric.capitalize(),
        ),
        ReportColumn(
            PERCENTILE,
            "Percentile",
            percentile,
            csv_order=5,
            explanation="the share of the benchmark's cells that score no higher, averaged over "
            "the seeds.",
            short_title="Pctl.",
        ),
    ]


def _difference_column(rows: list[ReportRow], benchmark: Benchmark | None) -> ReportColumn:
    """Return the column that compares each row with the baseline row, or else with random cells."""

    @cache
    def read(row: ReportRow) -> IntervalEstimate:
        gap = difference_from_control(row, rows)
        return IntervalEstimate(
            gap.mean, interval=gap.interval, is_difference=True, is_exact=gap.is_exact
        )

    baseline = find_baseline(rows)
    control = row_label(baseline, rows) if baseline else "the random cells"
    if not benchmark:
        explanation = (
            f"top-1 minus that of {control}, on the test images if there are any, with Welch's "
            "95% interval over the searches, or over the runs of a given network."
        )
    elif baseline:
        explanation = f"top-1 minus that of {control}, with a 95% t-interval over the searches."
    else:
        explanation = (
            "top-1 minus the mean of all cells. The 95% interval follows from how much the mean "
            "of as many random cells varies, and cannot pass the best cell."
        )
    name = "baseline" if baseline else "random"
    return ReportColumn(
        f"vs_{name}",
        f"Vs {name}",
        read,
        accuracy="Benchmark" if benchmark else "Control",
        optional=True,
        csv_order=2,
        has_interval=True,
        explanation=explanation,
    )


def all_columns(rows: list[ReportRow]) -> list[ReportColumn]:
    """Return every column that a table with these `rows` can have, in display order."""
    benchmark = rows[0].benchmark if rows else None

    @cache
    def notes(row: ReportRow) -> str:
        return "; ".join(row_warnings(row, rows) + setting_notes(row, rows))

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
        ReportColumn("seeds", "Seeds", _seed_count),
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
            explanation="the 95% confidence interval (Clopper-Pearson) that follows from the "
            "number of test images.",
            short_title="95% CI",
        ),
        ReportColumn(
            "search_sd",
            "Search SD",
            _top1_deviation(std_between_cells),
            optional=True,
            csv_order=2,
            explanation="the standard deviation of the searches' mean top-1. It includes the "
            "chance in their retrainings.",
        ),
        ReportColumn(
            "retrain_sd",
            "Retrain SD",
            _top1_deviation(std_within_cells),
            optional=True,
            csv_order=2,
            explanation="the standard deviation of one network's top-1 over its runs, pooled "
            "over the cells.",
        ),
        *_benchmark_columns(benchmark),
        _difference_column(rows, benchmark),
        _score_column("Supernet", "top1"),
        ReportColumn("parameters_m", "Params (M)", parameters_in_millions),
        ReportColumn(
            "mult_adds_m", "Mult-adds (M)", _millions("mult_adds", 1), short_title="MACs (M)"
        ),
        ReportColumn(
            LATENCY,
            "Latency (ms)",
            _latency,
            csv_order=2,
            explanation=f"{LATENCY_CONDITIONS} of the machine that made this table.",
        ),
        ReportColumn(
            "search_hours",
            "Search device-hours",
            _search_hours,
            optional=True,
            csv_order=2,
            explanation="the mean hours of one search, times its number of devices.",
            short_title="Search (h)",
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
