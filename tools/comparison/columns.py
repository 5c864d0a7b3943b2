"""Declares every column that a report's table can have, and how its value is computed."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.exporting import require_onnx
from hvdarts.models.latency import LATENCY_CONDITIONS, measure_latency
from hvdarts.models.spec import NetworkSpec
from hvdarts.tools.comparison.control import difference, is_tested, top1_by_search
from hvdarts.tools.comparison.groups import Group, by_search, label
from hvdarts.tools.comparison.intervals import (
    Interval,
    binomial_interval,
    spread_between,
    spread_within,
)
from hvdarts.tools.comparison.notes import cautions, remarks, val_origin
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
MEASURES = {"top1": "top-1", "top5": "top-5", "balanced_top1": "balanced top-1"}
NOTHING, LATENCY = "–", "latency_ms"


@dataclass(frozen=True)
class Figure:
    """A number in the table: a mean over runs, with its standard deviation if it has one."""

    mean: float | None
    deviation: float | None = None  # The sample standard deviation over seeds.
    digits: int = 2

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return NOTHING if self.mean is None else f"{self.mean:.{self.digits}f}{spread}"

    def as_error(self) -> "Figure":
        """Return this accuracy as an error rate, which is 100 minus the accuracy."""
        return self if self.mean is None else replace(self, mean=100 - self.mean)


@dataclass(frozen=True)
class Estimate(Figure):
    """A score or a difference of scores in the table, with its 95% confidence interval if known."""

    interval: Interval | None = None
    is_difference: bool = False

    def __str__(self) -> str:
        sign = "+" if self.is_difference else ""
        if self.mean is None:
            return NOTHING
        bounds = " to ".join(f"{bound:{sign}.{self.digits}f}" for bound in self.interval or ())
        if not self.is_difference:
            return bounds
        return f"{self.mean:+.{self.digits}f} ({bounds or 'no interval'})"

    def as_error(self) -> "Estimate":
        total, bounds = 0 if self.is_difference else 100, self.interval
        if self.mean is None:
            return self
        interval = (total - bounds[1], total - bounds[0]) if bounds else None
        return replace(self, mean=total - self.mean, interval=interval)


@dataclass(frozen=True)
class Column:
    """A column of the table: its headings, how to compute its value, and when it is shown."""

    name: str  # In --columns, --sort and CSV.
    title: str  # In the forms that people read.
    read: Callable[[Group], str | Figure]
    accuracy: str = ""  # For an accuracy, its source: Best, Last, Test, Supernet, Paper or Control.
    optional: bool = False  # By default it is shown only if some row has a value.
    # CSV's default columns are sorted by this. A program may read them by position, so a new
    # column takes a higher number than all before it.
    csv_order: int = 0
    csv_only: bool = False  # By default the other forms leave it out.
    repeats: str = ""  # Those forms also leave it out where it equals the column of this name.
    has_interval: bool = False  # CSV adds NAME_low and NAME_high.
    explanation: str = ""  # A line for the legend below the table.

    def as_error(self) -> "Column":
        """Return a copy of this accuracy column that shows error rates."""

        def read(group: Group) -> str | Figure:
            value = self.read(group)
            return value if isinstance(value, str) else value.as_error()

        return replace(self, name=f"{self.name}_error", title=f"{self.title} error", read=read)


def _over_seeds(read: Reader, digits: int = 2, exact: bool = False) -> Callable[[Group], Figure]:
    """Return a function that gives the mean and standard deviation of `read` over a row's runs.

    The value is missing unless every run has it. An `exact` quantity, such as a parameter count,
    gets a deviation only if the runs differ in it.
    """

    def summarise(group: Group) -> Figure:
        values = [value for value in map(read, group) if value is not None]
        if len(values) < len(group):
            return Figure(None)
        has_spread = len(set(values) if exact else values) > 1
        # Each search counts once, however often its cell was trained.
        mean = statistics.mean(statistics.mean(map(read, runs)) for runs in by_search(group))  # type: ignore[type-var]
        return Figure(mean, statistics.stdev(values) if has_spread else None, digits)

    return summarise


def _mean(read: Reader, factor: float) -> Callable[[Group], Figure]:
    """Return a function that averages `read` over the runs that have a value, times `factor`."""

    def summarise(group: Group) -> Figure:
        values = [value for value in map(read, group) if value is not None]
        return Figure(factor * statistics.fmean(values) if values else None)

    return summarise


def _score(source: str, metric: str) -> Column:
    """Return the column of one accuracy metric from one source: Best, Last, Test or Supernet.

    Every Best column is read from the validation with the best top-1, which is the network in
    model_best.pth.tar.
    """

    def read(run: RunSummary) -> float | None:
        applies = run.searched if source == "Supernet" else run.trained
        if not (applies and run.scores):
            return None
        if source == "Test":
            return getattr(run.test, metric, None)
        best = max(run.scores, key=lambda row: row["val_top1"])
        return (best if source == "Best" else run.scores[-1]).get(f"val_{metric}")

    name, title = f"{source.lower()}_{metric}", f"{source} {MEASURES[metric]}"
    is_balanced = metric == "balanced_top1"
    optional = source in ("Test", "Supernet") or is_balanced
    return Column(
        name,
        title,
        _over_seeds(read),
        accuracy=source,
        optional=optional,
        csv_order=1 if optional else 0,
        repeats=f"{source.lower()}_top1" if is_balanced else "",  # As when the classes are even.
    )


def _millions(key: str, digits: int) -> Callable[[Group], Figure]:
    """Return a function that gives a row's "parameters" or "mult_adds", in millions."""

    def read(run: RunSummary) -> float | None:
        return getattr(run.trained.cost, key) / 1e6 if run.trained else None

    return _over_seeds(read, digits, exact=True)


def _exchange(title: str, key: str, factor: float) -> Column:
    name = title.lower().replace(" ", "_").replace("-", "")
    return Column(name, title, _mean(lambda run: run.exchange_mean(key), factor), optional=True)


def _each(read: Callable[[RunSummary], str]) -> Callable[[Group], str]:
    """Return a function that joins the distinct, non-empty texts of a row's runs with commas."""
    return lambda group: ", ".join(dict.fromkeys(filter(None, map(read, group))))


def _cells(group: Group) -> str:
    """Return the name of a row's cell, or the number of cells if its runs have several."""
    names = {run.cell_name for run in group}
    return names.pop() if len(names) == 1 else f"{len(names)} cells"


def _test_interval(group: Group) -> Estimate:
    """Return the binomial confidence interval of the test top-1 of a row with exactly one run.

    A row of several runs shows their standard deviation instead.
    """
    test = group[0].test
    if len(group) > 1 or not test:
        return Estimate(None)
    return Estimate(test.top1, interval=binomial_interval(test.top1, test.images))


def _spread(deviation: Callable[[list[list[float]]], float | None]) -> Callable[[Group], Figure]:
    """Return a function that applies `deviation` to a row's top-1 scores, grouped by search."""

    def summarise(group: Group) -> Figure:
        scored = all(run.trained and run.scores for run in group)
        return Figure(deviation(top1_by_search(group, is_tested(group))) if scored else None)

    return summarise


def _searches(group: Group) -> Figure:
    return Figure(len(by_search(group)) if group[0].origin else None, digits=0)


def _search_hours(group: Group) -> Figure:
    """Return the mean device-hours of a row's searches, counting each search once."""
    seconds = [runs[0].search_seconds for runs in by_search(group)]
    if None in seconds:
        return Figure(None)
    hours = statistics.fmean(cast(list[float], seconds)) / 3600
    if not hours:
        return Figure(hours, digits=0)
    return Figure(hours, digits=4 if hours < 0.1 else 2)


@cache
def _latency_of(spec: NetworkSpec) -> float | None:
    require_onnx("Measuring latency")
    with suppress(ModelError):  # Not every classifier has an ONNX form.
        return measure_latency(build_network(spec))
    return None


def _latency(run: RunSummary) -> float | None:
    """Return the latency of a run's network in milliseconds, or None if it cannot be measured.

    A report imports no user code, so it cannot build a network with user-defined operations.
    """
    spec = run.trained.network if run.trained else None
    return _latency_of(spec) if spec and not spec.operations else None


def all_columns(groups: list[Group]) -> list[Column]:
    """Return every column that a table can have, in the order in which people see them.

    `groups` are all the table's rows, which the notes and the comparison with random cells refer
    to. To add a column, declare it here and nowhere else.
    """

    def notes(group: Group) -> str:
        return "; ".join(cautions(group, groups) + remarks(group, groups))

    def test_chose_epoch(run: RunSummary) -> str:
        if not run.test:
            return ""
        return "yes" if run.test.chose_epoch else "no"

    def against_control(group: Group) -> Estimate:
        gap = difference(group, groups)
        if not gap:
            return Estimate(None)
        return Estimate(gap.mean, interval=gap.interval, is_difference=True)

    hours = _mean(lambda run: run.progress.device_seconds if run.experiment else None, 1 / 3600)
    paper = _over_seeds(lambda run: run.paper_top1 and run.paper_top1[0], 1, exact=True)
    return [
        Column("name", "Name", label, csv_order=1),
        Column("run", "Run", _each(lambda run: run.folder)),
        Column("cell", "Cell", _cells),
        Column("method", "Method", _each(lambda run: run.method), optional=True, csv_order=2),
        Column("recipe", "Recipe", lambda group: group[0].options.recipe),
        Column("searches", "Searches", _searches, optional=True, csv_order=2),
        Column("seeds", "Seeds", lambda group: Figure(len(group), digits=0)),
        *(_score(which, measure) for which in ("Best", "Last", "Test") for measure in MEASURES),
        Column(
            "test_interval",
            "Test interval",
            _test_interval,
            accuracy="Test",
            optional=True,
            csv_order=3,
            has_interval=True,
            explanation="Test interval: 95%, binomial (Clopper-Pearson), for the draw of test "
            "images.",
        ),
        Column(
            "search_sd",
            "Search SD",
            _spread(spread_between),
            optional=True,
            csv_order=2,
            explanation="Search SD: the standard deviation of the searches' mean top-1. It "
            "includes the chance in their retrainings.",
        ),
        Column(
            "retrain_sd",
            "Retrain SD",
            _spread(spread_within),
            optional=True,
            csv_order=2,
            explanation="Retrain SD: that of one network's top-1 over its runs, pooled over the "
            "cells.",
        ),
        Column(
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
        _score("Supernet", "top1"),
        Column("parameters_m", "Params (M)", _millions("parameters", 2)),
        Column("mult_adds_m", "Mult-adds (M)", _millions("mult_adds", 1)),
        Column(
            LATENCY,
            "Latency (ms)",
            _over_seeds(_latency, 3, exact=True),
            csv_order=2,
            explanation=f"Latency: {LATENCY_CONDITIONS} of the machine that made this table.",
        ),
        Column(
            "search_hours",
            "Search device-hours",
            _search_hours,
            optional=True,
            csv_order=2,
            explanation="Search device-hours: of one search.",
        ),
        Column("device_hours", "Device-hours", hours),
        *(_exchange(*column) for column in EXCHANGE_COLUMNS),
        Column("paper_top1", "Paper top-1", paper, accuracy="Paper"),
        Column("notes", "Notes", notes),
        Column("val_split", "Validation split", _each(val_origin), csv_order=1, csv_only=True),
        Column(
            "test_split",
            "Test split",
            _each(lambda run: run.test.origin if run.test else ""),
            csv_order=1,
            csv_only=True,
        ),
        Column(
            "test_chose_epoch",
            "Test chose epoch",
            _each(test_chose_epoch),
            csv_order=1,
            csv_only=True,
        ),
    ]
