"""Defines a column of a report's table, and the numbers that its cells can hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.intervals import Interval

MISSING = "–"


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
    is_exact: bool = False

    def __str__(self) -> str:
        sign = "+" if self.is_difference else ""
        if self.mean is None:
            return MISSING
        bounds = " to ".join(f"{bound:{sign}.{self.digits}f}" for bound in self.interval or ())
        if not self.is_difference:
            return bounds
        missing = "exact" if self.is_exact else "no interval"
        return f"{self.mean:+.{self.digits}f} ({bounds or missing})"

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
    # For an accuracy, its source: Best, Last, Test, Supernet, Benchmark, Paper or Control.
    accuracy: str = ""
    optional: bool = False  # By default it is shown only if some row has a value.
    # CSV's default columns are sorted by this. A program may read them by position, so a new
    # column takes a higher number than all before it.
    csv_order: int = 0
    csv_only: bool = False  # By default the other forms leave it out.
    duplicate_of: str = ""  # Those forms also leave it out where it equals the column of this name.
    has_interval: bool = False  # CSV adds NAME_low and NAME_high.
    explanation: str = ""  # For the legend below the table, where it follows the title.
    short_title: str = ""  # In LaTeX, if `title` is too long for a paper.

    def as_error(self) -> "ReportColumn":
        """Return a copy of this accuracy column that shows error rates."""

        def read(row: ReportRow) -> str | Statistic:
            value = self.read(row)
            return value if isinstance(value, str) else value.as_error()

        titles = f"{self.title} error", self.short_title and f"{self.short_title} error"
        return replace(
            self, name=f"{self.name}_error", title=titles[0], short_title=titles[1], read=read
        )
