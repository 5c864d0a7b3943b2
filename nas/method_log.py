"""Collects the metrics that a search method logs with `self.log`, and averages them by epoch."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hvdarts.utils.errors import UsageError

MAX_METRICS, MAX_NAME_LENGTH = 200, 60
Totals = dict[str, tuple[float, int]]  # By name: the sum of the logged values, and their number.


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = getattr(value, "shape", None)
        actual = type(value).__name__ if shape is None else f"the shape {tuple(shape)}"
        raise TypeError(f"self.log takes one number for {name}, not {actual}") from None


class MethodLog:
    """The metrics that a search method has logged in the current epoch.

    Calls that only score the supernet are taken out of the sums again, so that validating more
    often changes no mean. A metric that only such calls log is reported by its latest value.
    """

    def __init__(self) -> None:
        self._totals: Totals = {}
        self._latest: dict[str, float] = {}
        self._is_open = False

    def state_dict(self) -> Totals:
        return dict(self._totals)

    def load_state_dict(self, totals: Totals) -> None:
        self._totals = dict(totals)

    def start_epoch(self) -> None:
        self._totals = {}

    def start_validation(self) -> None:
        self._latest = {}

    @contextmanager
    def open_if(self, is_allowed: bool) -> Iterator[None]:
        """Accept values inside the `with` block if `is_allowed`."""
        was_open, self._is_open = self._is_open, is_allowed
        try:
            yield
        finally:
            self._is_open = was_open

    def add(self, values: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise UsageError(
                "--method: self.log was called while the method was being built, or from a layer. "
                "Call it in a hook that runs during the search, such as penalty or before_step."
            )
        for name, value in values.items():
            if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
                raise ValueError(f"self.log takes names of 1 to {MAX_NAME_LENGTH} characters")
            self._latest[name] = number = _as_number(name, value)
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + number, count + 1
        if len(self._totals) > MAX_METRICS:
            raise ValueError(f"self.log takes at most {MAX_METRICS} different names")

    def metrics(self) -> dict[str, float | None]:
        """Return each metric's mean over the epoch so far, or None where that is not finite."""
        means = self._latest | {
            name: total / count for name, (total, count) in self._totals.items()
        }
        return {name: means[name] if math.isfinite(means[name]) else None for name in sorted(means)}
