"""Finds the widest network within limits on its parameters, mult-adds and latency."""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from hvdarts.models.budget import LATENCY, MULT_ADDS, PARAMETERS
from hvdarts.models.build import build_network
from hvdarts.models.cost import NetworkCost, measure_cost, parse_budget
from hvdarts.models.errors import ModelError
from hvdarts.models.latency import measure_latency
from hvdarts.models.spec import NetworkSpec

MIN_WIDTH, MAX_WIDTH = 2, 4096
LATENCY_MARGIN = 0.95  # A latency must be below this share of its limit, since timings are noisy.
# onnxruntime processes channels in blocks, so a multiple of 8 can be faster than a smaller width.
CHANNEL_BLOCK = 8
MAX_FAILED_WIDTHS = 16  # A user-defined operation may refuse this many even widths in a row.
MIN_LATENCY = 1e-3  # Stands in for widths that are too narrow to build, in milliseconds.
UNITS = {PARAMETERS: "parameters", MULT_ADDS: "mult-adds", LATENCY: "ms of latency"}

Costs = dict[str, float]  # Costs or limits, keyed by the limit's option, such as "max_params".


class OverBudget(ModelError):
    """Raised when a network exceeds a limit on its size or latency."""


@dataclass(frozen=True)
class FittedWidth:
    """The largest width that meets some limits, and the network's costs at that width."""

    width: int
    costs: Costs


def limits_of(options: object) -> Costs:
    """Return the limits that --max-params, --max-mult-adds and --max-latency set in `options`."""
    given = {name: getattr(options, name) for name in UNITS if getattr(options, name)}
    return {
        name: value if name == LATENCY else parse_budget(value, _flag(name))
        for name, value in given.items()
    }


def describe_costs(costs: Mapping[str, float]) -> str:
    """Return a phrase such as "3,300,000 parameters and 1.52 ms of latency"."""
    rounded = {name: float(f"{x:.3g}") if name == LATENCY else x for name, x in costs.items()}
    return " and ".join(f"{cost:,.10g} {UNITS[name]}" for name, cost in rounded.items())


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _counts(cost: NetworkCost) -> Costs:
    return {PARAMETERS: cost.parameters, MULT_ADDS: cost.mult_adds}


def _meets(costs: Costs, limits: Costs) -> bool:
    return all(cost <= limits.get(name, math.inf) for name, cost in costs.items())


def require_within_limits(spec: NetworkSpec, limits: Costs, fix: str) -> Costs:
    """Return a network's costs, or raise an OverBudget whose message ends with the advice `fix`."""
    network = build_network(spec)
    costs = _counts(measure_cost(network))
    if LATENCY in limits and _meets(costs, limits):
        costs[LATENCY] = measure_latency(network)
    for name, cost in costs.items():
        if cost > limits.get(name, math.inf):
            shape = spec.name if spec.is_baseline else f"the network ({spec.summary})"
            raise OverBudget(
                f"{_flag(name)} {limits[name]:,.10g} is too little: {shape} at {spec.image_size} "
                f"px has {describe_costs({name: cost})}. Raise the limit, or {fix}."
            )
    return {name: costs[name] for name in limits}


def _count_function(spec: NetworkSpec) -> Callable[[int], Costs | None]:
    """Return a function from an even width to the network's parameters and mult-adds.

    The function returns None for a width that a user-defined operation refuses.
    """

    @cache
    def measured(width: int) -> Costs:
        return _counts(measure_cost(build_network(replace(spec, init_channels=width))))

    def if_built(width: int) -> Costs | None:
        try:
            return measured(width)
        except ModelError:
            return None

    def extrapolated(width: int) -> Costs:
        """Both counts are quadratic in the width, so three small networks determine them."""
        n, (at_2, at_4, at_6) = width // 2 - 1, map(measured, (2, 4, 6))
        return {
            name: at_2[name]
            + n * (at_4[name] - at_2[name])
            + n * (n - 1) // 2 * (at_6[name] - 2 * at_4[name] + at_2[name])
            for name in at_2
        }

    return if_built if spec.operations else extrapolated


def _widest_by_counts(counts: Callable[[int], Costs | None], limits: Costs) -> int | None:
    """Return the largest even width whose `counts` meet `limits`, or None if there is none."""
    best, low, high = None, MIN_WIDTH, MAX_WIDTH
    while low <= high:
        start = min(2 * low, (low + high) // 4 * 2)  # Doubles first, to build no huge network.
        width = next(filter(counts, range(start, high + 1, 2)[:MAX_FAILED_WIDTHS]), None)
        if width and _meets(counts(width) or {}, limits):
            best, low = width, width + 2
        else:
            high = start - 2
    return best


def widest_in_time(widths: range, latency: Callable[[int], float], limit: float) -> int | None:
    """Return the last of `widths` whose latency is at most `limit`, or None if there is none.

    Each timing takes seconds, so the next width to try is interpolated from the earlier timings.
    """
    low, high, index = -1, len(widths), 0  # widths[low] fits, and widths[high] does not.
    while high - low > 1:
        low, high = (index, high) if latency(widths[index]) <= limit else (low, index)
        if low < 0:
            return None
        width, time = widths[low], latency(widths[low])
        if high == len(widths):
            guess: float = width * min((limit / time) ** 0.7, 3)
        else:
            guess = width + (widths[high] - width) * (limit - time) / (latency(widths[high]) - time)
        index = min(max(bisect.bisect_right(widths, guess) - 1, low + 1), high - 1)
    return widths[low] if low >= 0 else None


def fit_width(spec: NetworkSpec, limits: Costs) -> FittedWidth:
    """Return the largest even `init_channels` at which a cell network meets all `limits`.

    Raise an OverBudget if even the narrowest network exceeds a limit.
    """
    counts, fix = _count_function(spec), "lower --layers or --image-size"

    def built_width(width: int) -> int | None:
        """Return the largest width up to `width` that the cell's operations accept."""
        return next(filter(counts, range(width, 0, -2)[:MAX_FAILED_WIDTHS]), None)

    @cache
    def timed(width: int) -> float:
        return measure_latency(build_network(replace(spec, init_channels=width)))

    def latency(width: int) -> float:
        built = built_width(width)
        return timed(built) if built else MIN_LATENCY

    has_count_limit = limits.keys() != {LATENCY}
    width = _widest_by_counts(counts, limits) if has_count_limit else MAX_WIDTH
    if width and LATENCY in limits:
        target = LATENCY_MARGIN * limits[LATENCY]
        whole = widest_in_time(range(CHANNEL_BLOCK, width + 1, CHANNEL_BLOCK), latency, target)
        finer = range(whole or MIN_WIDTH, min((whole or 0) + CHANNEL_BLOCK, width + 1), 2)
        width = built_width(widest_in_time(finer, latency, target) or 0)
    if width is None:
        width = next(filter(counts, range(MIN_WIDTH, MAX_WIDTH, 2)[:MAX_FAILED_WIDTHS]), MIN_WIDTH)
        narrowest = replace(spec, init_channels=width)
        return FittedWidth(width, require_within_limits(narrowest, limits, fix))
    costs = counts(width) or {}
    return FittedWidth(
        width, {name: latency(width) if name == LATENCY else costs[name] for name in limits}
    )
