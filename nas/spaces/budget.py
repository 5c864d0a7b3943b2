"""Limits the parameters, mult-adds and latency of the network built from a searched cell.

A penalty steers α towards cheaper cells, and the limits are enforced when the cell is derived.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.budget import LATENCY, budget_record
from hvdarts.models.build import build_network
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import LATENCY_MARGIN, MIN_WIDTH, FittedWidth, OverBudget, fit_width
from hvdarts.nas.spaces.costs import CostTable, edge_class, measure_candidates, measure_network
from hvdarts.nas.spaces.rules import (
    DeriveRule,
    candidate_mask,
    cells_from_mask,
    darts_rule,
    mask_unkeepable,
    random_scores,
    top_k_mask,
    with_skip_limit,
)
from hvdarts.nas.spaces.space import NONE, SKIP, SearchSpace
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name

MAX_TIMINGS = 5  # After timing this many cells in one derivation, the cheapest cell is used.
TYPICAL_CELL_SAMPLES = 7  # A typical cell is the median of this many random ones, by parameters.


@dataclass
class Budget:
    """Limits on the parameters, mult-adds or latency of the network built from a searched cell.

    That network's cost is estimated by adding the measured cost of each edge's operation to the
    cost of all the other layers. The estimate is exact for parameters and mult-adds, but
    approximate for latency.

    With `chooses_width`, the search counts costs at the largest width at which a typical cell fits.
    The final network then gets the largest width at which the cell that was found fits.
    """

    limits: dict[str, float]  # Keyed by the option's name, such as "max_params".
    network: NetworkSpec  # The final network, without its cells.
    max_skips: int | None = None
    chooses_width: bool = False
    # The measurements so far. Checkpoints store them under these field names.
    tables: dict[str, CostTable] = field(default_factory=dict)
    fixed: dict[str, float] = field(default_factory=dict)  # The cost of all but the cells' edges.
    timed: dict[str, float] = field(default_factory=dict)  # Latencies, keyed by genotype text.
    search_width: int | None = None  # The width that `prepare` chose, if it chose one.

    def __post_init__(self) -> None:
        if self.search_width:
            self._set_search_width(self.search_width)

    def _set_search_width(self, width: int) -> None:
        self.search_width, self.network = width, replace(self.network, init_channels=width)

    def measurements(self) -> dict[str, Any]:
        """Return the sizes and latencies measured so far, as a dict to store in a checkpoint."""
        return {
            "tables": self.tables,
            "fixed": self.fixed,
            "timed": dict(self.timed),
            "search_width": self.search_width,
        }

    def record(self, width: int | None = None) -> dict[str, Any]:
        """Return the limits and the final network's sizes, as a dict to store in genotype.json.

        `width` is the final network's width, if the search has chosen it.
        """
        network = replace(self.network, init_channels=width or self.network.init_channels)
        return budget_record(self.limits, network)

    def final_network(self, cells: Cells) -> FittedWidth:
        """Return the width and the measured costs of the network to train from `cells`."""
        if self.search_width:
            with suppress(OverBudget):
                return fit_width(replace(self.network, cells=cells), self.limits)
        costs = {measure: self.cost(measure, cells) for measure in self.limits}
        return FittedWidth(self.network.init_channels, costs)

    def _darts_rule(self, space: SearchSpace) -> DeriveRule:
        """Return DARTS's rule for deriving a cell, within --max-skips."""
        return with_skip_limit(space, lambda scores: darts_rule(space, scores), self.max_skips)

    def _typical_width(self, space: SearchSpace) -> int:
        """Return the largest width at which a typical cell of `space` meets the limits."""
        rule = self._darts_rule(space)
        samples = (random_scores(space, 0, index) for index in range(TYPICAL_CELL_SAMPLES))
        specs = [replace(self.network, cells=cells_from_mask(space, rule(s), s)) for s in samples]
        specs.sort(key=lambda spec: sum(p.numel() for p in build_network(spec).parameters()))
        try:
            return fit_width(specs[len(specs) // 2], self.limits).width
        except OverBudget:
            return MIN_WIDTH  # A cheaper cell may still fit.

    def cost(self, measure: str, cells: Cells) -> float:
        """Build the network for `cells`, and return its parameter count, mult-adds or latency.

        `measure` selects which of the three. Latencies are cached by genotype.
        """
        if measure != LATENCY:
            return measure_network(measure, cells, self.network)
        if cells.text() not in self.timed:
            self.timed[cells.text()] = measure_network(measure, cells, self.network)
        return self.timed[cells.text()]

    def prepare(self, space: SearchSpace) -> None:
        """Measure the size or latency of every candidate operation, and store the results.

        Raise a UsageError if even the cheapest cell in `space` would exceed the user's limits.
        """
        if self.chooses_width:
            self._set_search_width(self._typical_width(space))
        self.tables = {
            measure: measure_candidates(measure, space, self.network) for measure in self.limits
        }
        self.fixed = dict.fromkeys(self.limits, 0.0)
        kept = self.cheapest(space)
        cells = cells_from_mask(space, kept, kept.float(), True)
        edge_costs = self._costs(space)[:, kept].sum(1)
        lowest = {measure: self.cost(measure, cells) for measure in self.limits}
        self.fixed = {
            m: lowest[m] - edge_cost
            for m, edge_cost in zip(lowest, edge_costs.tolist(), strict=True)
        }
        for measure, limit in self.limits.items():
            if lowest[measure] > limit * (LATENCY_MARGIN if measure == LATENCY else 1):
                lowest_limit = (
                    f"{lowest[measure] * 1.15:.3g}"
                    if measure == LATENCY
                    else f"{lowest[measure]:.0f}"
                )
                width_flag = "" if self.chooses_width else "--final-init-channels, "
                raise UsageError(
                    f"No cell of this space meets {flag_name(measure)} {limit:.10g} in the final "
                    f"network ({self.network_summary}). The lowest possible limit is "
                    f"{lowest_limit}. Raise the limit, or lower {width_flag}--final-layers or "
                    "--final-image-size."
                )

    @property
    def network_summary(self) -> str:
        """Describe, for messages, the size of the network to be built from the searched cell."""
        network = self.network
        return f"{network.summary}, {network.image_size} px, {network.classes:,} classes"

    def _costs(self, space: SearchSpace) -> Tensor:
        """Return each candidate operation's parameter count, mult-adds or latency.

        The result stacks one α-shaped tensor for each of these measures that the user has limited.
        """

        def of_kind(table: CostTable, kind: int) -> list[list[float]]:
            return [
                [table[name][edge_class(space, kind, edge)] if name else 0 for name in names]
                for edge, names in enumerate(space.names[kind])
            ]

        kinds = range(len(space.kinds))
        costs = [[of_kind(self.tables[m], kind) for kind in kinds] for m in self.limits]
        return torch.tensor(costs, dtype=torch.float64)

    def _limits_and_fixed_costs(self) -> tuple[Tensor, Tensor]:
        """Return the user's size and latency limits, and the network's fixed costs, as two vectors.

        Fixed costs are those of the layers that are not searched, such as the stem and classifier.
        """
        rows = [[limit, self.fixed[measure]] for measure, limit in self.limits.items()]
        limits, fixed = torch.tensor(rows, dtype=torch.float64).T
        return limits, fixed

    def _relative_costs(self, space: SearchSpace) -> Tensor:
        """Return each operation's size or latency as a fraction of the user's limit, in α's shape.

        With several limits, such as parameters and latency, the fractions are added.
        """
        return (self._costs(space) / self._limits_and_fixed_costs()[0].view(-1, 1, 1, 1)).sum(0)

    def cheapest(self, space: SearchSpace) -> Tensor:
        """Return an α-shaped mask of the operations in the smallest or fastest possible cell.

        The cell has at most --max-skips skip connections.
        """
        scores = (-self._relative_costs(space)).masked_fill(
            candidate_mask(space, "", NONE), -math.inf
        )
        return self._darts_rule(space)(scores)

    def penalty(self, space: SearchSpace) -> Callable[[Tensor], Tensor]:
        """Return a loss function of α that penalises a network for being too large or too slow.

        The loss is 0.1, for example, if the network's expected size under softmax(α) is 10% over
        the user's limit.
        """
        costs, (limits, fixed) = self._costs(space), self._limits_and_fixed_costs()
        if space.skeleton == "darts":
            # Weight each edge by its chance of being one of the two that its node keeps.
            costs *= torch.tensor([2 / (node + 2) for node, _ in space.edges]).view(-1, 1)

        def penalty(alpha: Tensor) -> Tensor:
            # `none` is left out: it would lower the supernet's cost but not the derived cell's.
            probabilities = mask_unkeepable(space, alpha).softmax(2).nan_to_num()
            return ((fixed + (costs * probabilities).sum((1, 2, 3))) / limits - 1).relu().sum()

        return penalty

    def fits(self, space: SearchSpace) -> Callable[[Tensor], bool]:
        """Return a function that tests whether a cell meets the limits on size and latency.

        The function takes an α-shaped mask of the cell's operations, and estimates their cost.
        """
        costs, allowance = self._costs(space), self._edge_allowance()
        return lambda kept: bool((costs[:, kept].sum(1) <= allowance).all())

    def _edge_allowance(self) -> Tensor:
        """Return how much of each size or latency limit is left for the operations on the edges.

        This is the limit minus the cost of the network's other layers, such as stem and classifier.
        """
        limits, fixed = self._limits_and_fixed_costs()
        return (
            limits * torch.tensor([LATENCY_MARGIN if m == LATENCY else 1 for m in self.limits])
            - fixed
        )

    def _cheaper_choices(
        self, space: SearchSpace, rule: DeriveRule, scores: Tensor
    ) -> Iterator[Tensor]:
        """Yield a series of ever smaller or faster cells, each as a mask of its operations.

        The first is `rule(scores)`. Each later cell is derived after banning one more operation.
        The ban chosen is the one that saves the most cost per unit of score lost.
        """
        prices = self._relative_costs(space)
        # Each edge keeps its cheapest candidate that no other limit can rule out.
        excludable = candidate_mask(space, "", NONE)
        if self.max_skips is not None:
            excludable |= candidate_mask(space, SKIP)
        protected = top_k_mask((-prices).masked_fill(excludable, -math.inf), 1) | (prices == 0)
        worth, kept = scores.double() - scores[scores.isfinite()].min(), rule(scores)
        while True:
            yield kept
            trials = []
            for kind, edge, slot in (kept & ~protected).nonzero().tolist():
                reduced_scores = scores.clone()
                as_costly = prices[kind, edge] >= prices[kind, edge, slot]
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

    def choose_within_limits(
        self,
        space: SearchSpace,
        rule: DeriveRule,
        scores: Tensor,
        build_cells: Callable[[Tensor], Cells] | None,
    ) -> Tensor | None:
        """Choose a cell within the size and latency limits, and return a mask of its operations.

        Start from the mask `rule(scores)`, and replace costly operations until the cell fits.
        Return None if this fails.
        """
        costs, allowance, timings = self._costs(space), self._edge_allowance(), 0
        for kept in self._cheaper_choices(space, rule, scores):
            estimate = costs[:, kept].sum(1)
            if (estimate > allowance).any():
                continue
            # Without `build_cells` there is no network to time, so the estimate has to do.
            if not build_cells or LATENCY not in self.limits:
                return kept
            latency = self.cost(LATENCY, build_cells(kept))
            target = LATENCY_MARGIN * self.limits[LATENCY]
            if latency <= target:
                return kept
            timings += 1
            if timings == MAX_TIMINGS or target <= self.fixed[LATENCY]:
                break
            # The estimate was too low, so shrink the edges' allowance in proportion.
            share = (target - self.fixed[LATENCY]) / (latency - self.fixed[LATENCY])
            latency_index = list(self.limits).index(LATENCY)
            allowance[latency_index] = share * estimate[latency_index]
        return None
