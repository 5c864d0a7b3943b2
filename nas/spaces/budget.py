"""Keeps a search within limits on the final network's parameters, mult-adds and latency.

A penalty steers α towards cheaper cells, and a hard bound is applied when the cell is derived.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.spaces.costs import LATENCY, Table, cost_of, edge_class, table_of
from hvdarts.nas.spaces.rules import (
    Rule,
    cells_of,
    highest,
    keepable,
    places,
    strongest,
    with_few_skips,
)
from hvdarts.nas.spaces.space import NONE, SKIP, Space
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name

MARGIN = 0.95  # A latency must be below this share of its limit, since timings are noisy.
MOST_TIMINGS = 5  # After timing this many cells in one derivation, the cheapest cell is used.


@dataclass
class Budget:
    """The user's limits on the final network, and the measurements that estimate a cell's cost.

    A cell's cost is estimated as a fixed part plus the sum of its edges. That is exact for
    parameters and mult-adds. A latency estimate is checked by timing the whole network.
    """

    limits: dict[str, float]  # Keyed by the option's name, such as "max_params".
    network: NetworkSpec  # The final network, without its cells.
    max_skips: int | None = None
    # The measurements so far. Checkpoints store them under these field names.
    tables: dict[str, Table] = field(default_factory=dict)
    fixed: dict[str, float] = field(default_factory=dict)  # The cost of all but the cells' edges.
    timed: dict[str, float] = field(default_factory=dict)  # Latencies, keyed by genotype text.

    def measured(self) -> dict[str, Any]:
        """Return the measurements so far, for a checkpoint to store."""
        return {"tables": self.tables, "fixed": self.fixed, "timed": dict(self.timed)}

    def cost(self, measure: str, cells: Cells) -> float:
        """Measure the whole final network built from `cells`. Each genotype is timed only once."""
        if measure != LATENCY:
            return cost_of(measure, cells, self.network)
        if cells.text() not in self.timed:
            self.timed[cells.text()] = cost_of(measure, cells, self.network)
        return self.timed[cells.text()]

    def prepare(self, space: Space) -> None:
        """Measure every candidate, and raise a UsageError if no cell can meet the limits."""
        self.tables = {measure: table_of(measure, space, self.network) for measure in self.limits}
        self.fixed = dict.fromkeys(self.limits, 0.0)
        kept = self.cheapest(space)
        cells, edge_costs = (
            cells_of(space, kept, kept.float(), True),
            self._costs(space)[:, kept].sum(1),
        )
        lowest = {measure: self.cost(measure, cells) for measure in self.limits}
        self.fixed = {
            m: lowest[m] - edge_cost
            for m, edge_cost in zip(lowest, edge_costs.tolist(), strict=True)
        }
        for measure, limit in self.limits.items():
            if lowest[measure] > limit * (MARGIN if measure == LATENCY else 1):
                lowest_limit = (
                    f"{lowest[measure] * 1.15:.3g}"
                    if measure == LATENCY
                    else f"{lowest[measure]:.0f}"
                )
                raise UsageError(
                    f"No cell of this space meets {flag_name(measure)} {limit:.10g} in the final "
                    f"network ({self.outline}). The lowest possible limit is {lowest_limit}. "
                    "Raise the limit, or lower --final-init-channels, --final-layers or "
                    "--final-image-size."
                )

    @property
    def outline(self) -> str:
        """Return a short description of the final network's size, for messages."""
        return f"{self.network.summary}, {self.network.image_size} px"

    def _costs(self, space: Space) -> Tensor:
        """Return what each candidate adds to each limited measure, shaped measures × α's shape."""

        def of_kind(table: Table, kind: int) -> list[list[float]]:
            return [
                [table[name][edge_class(space, kind, edge)] if name else 0 for name in names]
                for edge, names in enumerate(space.names[kind])
            ]

        kinds = range(len(space.kinds))
        costs = [[of_kind(self.tables[m], kind) for kind in kinds] for m in self.limits]
        return torch.tensor(costs, dtype=torch.float64)

    def _vectors(self) -> tuple[Tensor, Tensor]:
        """Return two vectors: each measure's limit, and its cost apart from the cells' edges."""
        rows = [[limit, self.fixed[measure]] for measure, limit in self.limits.items()]
        limits, fixed = torch.tensor(rows, dtype=torch.float64).T
        return limits, fixed

    def _prices(self, space: Space) -> Tensor:
        """Return each candidate's cost as a share of the limit, summed over all the limits."""
        return (self._costs(space) / self._vectors()[0].view(-1, 1, 1, 1)).sum(0)

    def cheapest(self, space: Space) -> Tensor:
        """Return the mask of the cheapest cell that meets --max-skips."""
        scores = (-self._prices(space)).masked_fill(places(space, "", NONE), -math.inf)
        return with_few_skips(
            space, lambda allowed_scores: strongest(space, allowed_scores), self.max_skips
        )(scores)

    def penalty(self, space: Space) -> Callable[[Tensor], Tensor]:
        """Return a function of α that says by what share the expected cell would exceed the limits.

        `none` is left out, since it would lower the supernet's cost but not the derived cell's.
        Each edge counts in proportion to its chance of being one of the two that its node keeps.
        """
        costs, (limits, fixed) = self._costs(space), self._vectors()
        if space.skeleton == "darts":
            costs *= torch.tensor([2 / (node + 2) for node, _ in space.edges]).view(-1, 1)

        def penalty(alpha: Tensor) -> Tensor:
            probabilities = keepable(space, alpha).softmax(2).nan_to_num()
            return ((fixed + (costs * probabilities).sum((1, 2, 3))) / limits - 1).relu().sum()

        return penalty

    def fits(self, space: Space) -> Callable[[Tensor], bool]:
        """Return a function that estimates whether a mask of kept candidates fits the limits."""
        costs, allowance = self._costs(space), self._room()
        return lambda kept: bool((costs[:, kept].sum(1) <= allowance).all())

    def _room(self) -> Tensor:
        """Return how much of each limit is left for the cells' edges."""
        limits, fixed = self._vectors()
        return limits * torch.tensor([MARGIN if m == LATENCY else 1 for m in self.limits]) - fixed

    def _ever_cheaper(self, space: Space, rule: Rule, scores: Tensor) -> Iterator[Tensor]:
        """Yield the cell that `rule` chooses, followed by ever cheaper cells.

        Each round rules out the kept candidate that costs the most for its score, and derives
        again.
        """
        prices = self._prices(space)
        # Each edge keeps its cheapest candidate that no other limit can rule out.
        excludable = places(space, "", NONE)
        if self.max_skips is not None:
            excludable |= places(space, SKIP)
        protected = highest((-prices).masked_fill(excludable, -math.inf), 1) | (prices == 0)
        worth, kept = scores.double() - scores[scores.isfinite()].min(), rule(scores)
        while True:
            yield kept
            trials = []
            for kind, edge, slot in (kept & ~protected).nonzero().tolist():
                reduced_scores, as_costly = (
                    scores.clone(),
                    prices[kind, edge] >= prices[kind, edge, slot],
                )
                reduced_scores[kind, edge, as_costly & ~protected[kind, edge]] = -math.inf
                alternative = rule(reduced_scores)
                saved, lost = (
                    values[kept].sum() - values[alternative].sum() for values in (prices, worth)
                )
                trials.append(
                    (float(saved / (lost.clamp(min=0) + 1e-9)), reduced_scores, alternative)
                )
            if not trials:
                return
            _, scores, kept = max(trials, key=lambda trial: trial[0])

    def bounded(
        self,
        space: Space,
        rule: Rule,
        scores: Tensor,
        build_cells: Callable[[Tensor], Cells] | None,
    ) -> Tensor | None:
        """Make the cell that `rule` chooses cheaper until it fits the limits, and return its mask.

        Returns None if no such cell is found. With `build_cells`, a latency limit is checked by
        timing the network, not only by its estimate.
        """
        costs, allowance, timings = self._costs(space), self._room(), 0
        for kept in self._ever_cheaper(space, rule, scores):
            estimate = costs[:, kept].sum(1)
            if (estimate > allowance).any():
                continue
            if not build_cells or LATENCY not in self.limits:
                return kept
            latency, target = self.cost(LATENCY, build_cells(kept)), MARGIN * self.limits[LATENCY]
            if latency <= target:
                return kept
            timings += 1
            if timings == MOST_TIMINGS or target <= self.fixed[LATENCY]:
                break
            # The estimate was too low, so shrink the edges' allowance in proportion.
            share = (target - self.fixed[LATENCY]) / (latency - self.fixed[LATENCY])
            latency_index = list(self.limits).index(LATENCY)
            allowance[latency_index] = share * estimate[latency_index]
        return None
