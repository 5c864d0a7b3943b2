"""A limit on the network that will be trained: a penalty that steers α, and a bound on the cell."""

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

MARGIN = 0.95  # A timing must be this far within its limit, so that the next one is within it too.
MOST_TIMINGS = 5  # For one derivation. Then the cheapest cell stands in.


@dataclass
class Budget:
    """A cell is estimated from its edges, and counts are then exact. Timings are checked."""

    limits: dict[str, float]  # By the option's name.
    network: NetworkSpec  # Without its cells.
    max_skips: int | None = None
    # What it has measured, which a checkpoint stores:
    tables: dict[str, Table] = field(default_factory=dict)
    fixed: dict[str, float] = field(default_factory=dict)  # What a network costs beside its edges.
    timed: dict[str, float] = field(default_factory=dict)  # By the text of the cells.

    def measured(self) -> dict[str, Any]:
        return {"tables": self.tables, "fixed": self.fixed, "timed": dict(self.timed)}

    def cost(self, measure: str, cells: Cells) -> float:
        if measure != LATENCY:
            return cost_of(measure, cells, self.network)
        if cells.text() not in self.timed:
            self.timed[cells.text()] = cost_of(measure, cells, self.network)
        return self.timed[cells.text()]

    def prepare(self, space: Space) -> None:
        """Measure the candidates, and refuse limits that not even the cheapest cell meets."""
        self.tables = {measure: table_of(measure, space, self.network) for measure in self.limits}
        self.fixed = dict.fromkeys(self.limits, 0.0)
        kept = self.cheapest(space)
        cells, edges = cells_of(space, kept, kept.float(), True), self._costs(space)[:, kept].sum(1)
        least = {measure: self.cost(measure, cells) for measure in self.limits}
        self.fixed = {m: least[m] - own for m, own in zip(least, edges.tolist(), strict=True)}
        for measure, limit in self.limits.items():
            if least[measure] > limit * (MARGIN if measure == LATENCY else 1):
                need = (
                    f"{least[measure] * 1.15:.3g}"
                    if measure == LATENCY
                    else f"{least[measure]:.0f}"
                )
                raise UsageError(
                    f"No cell of this space meets {flag_name(measure)} {limit:.10g} in the final "
                    f"network ({self.outline}). The least that would do is {need}. Raise it, or "
                    "lower --final-init-channels, --final-layers or --final-image-size."
                )

    @property
    def outline(self) -> str:
        return f"{self.network.outline}, {self.network.image_size} px"

    def _costs(self, space: Space) -> Tensor:
        """Measures × α's shape."""

        def of_kind(table: Table, kind: int) -> list[list[float]]:
            return [
                [table[name][edge_class(space, kind, edge)] if name else 0 for name in names]
                for edge, names in enumerate(space.names[kind])
            ]

        kinds = range(len(space.kinds))
        found = [[of_kind(self.tables[m], kind) for kind in kinds] for m in self.limits]
        return torch.tensor(found, dtype=torch.float64)

    def _vectors(self) -> tuple[Tensor, Tensor]:
        """Each measure's limit, and its fixed part."""
        rows = [[limit, self.fixed[measure]] for measure, limit in self.limits.items()]
        limits, fixed = torch.tensor(rows, dtype=torch.float64).T
        return limits, fixed

    def _prices(self, space: Space) -> Tensor:
        """In α's shape: each candidate's shares of all the limits, summed."""
        return (self._costs(space) / self._vectors()[0].view(-1, 1, 1, 1)).sum(0)

    def cheapest(self, space: Space) -> Tensor:
        scores = (-self._prices(space)).masked_fill(places(space, "", NONE), -math.inf)
        return with_few_skips(space, lambda own: strongest(space, own), self.max_skips)(scores)

    def penalty(self, space: Space) -> Callable[[Tensor], Tensor]:
        """From α to the shares by which a cell that is drawn from it would pass its limits.

        `none` would lower the mixture's cost but not the cell's, so it is left out; and a node
        keeps only two of its edges.
        """
        costs, (limits, fixed) = self._costs(space), self._vectors()
        if space.skeleton == "darts":
            costs *= torch.tensor([2 / (node + 2) for node, _ in space.edges]).view(-1, 1)

        def penalty(alpha: Tensor) -> Tensor:
            chances = keepable(space, alpha).softmax(2).nan_to_num()
            return ((fixed + (costs * chances).sum((1, 2, 3))) / limits - 1).relu().sum()

        return penalty

    def fits(self, space: Space) -> Callable[[Tensor], bool]:
        """Whether a choice does, by its estimate."""
        costs, room = self._costs(space), self._room()
        return lambda kept: bool((costs[:, kept].sum(1) <= room).all())

    def _room(self) -> Tensor:
        """For the edges."""
        limits, fixed = self._vectors()
        return limits * torch.tensor([MARGIN if m == LATENCY else 1 for m in self.limits]) - fixed

    def _ever_cheaper(self, space: Space, rule: Rule, scores: Tensor) -> Iterator[Tensor]:
        """The rule's choice; then again without the candidate that costs most for its score."""
        prices = self._prices(space)
        # Each edge keeps its cheapest candidate that no other limit can rule out.
        unsafe = places(space, "", NONE, *[SKIP] * (self.max_skips is not None))
        spared = highest((-prices).masked_fill(unsafe, -math.inf), 1) | (prices == 0)
        worth, kept = scores.double() - scores[scores.isfinite()].min(), rule(scores)
        while True:
            yield kept
            trials = []
            for kind, edge, place in (kept & ~spared).nonzero().tolist():
                struck, dearer = scores.clone(), prices[kind, edge] >= prices[kind, edge, place]
                struck[kind, edge, dearer & ~spared[kind, edge]] = -math.inf
                other = rule(struck)
                saved, lost = (x[kept].sum() - x[other].sum() for x in (prices, worth))
                trials.append((float(saved / (lost.clamp(min=0) + 1e-9)), struck, other))
            if not trials:
                return
            _, scores, kept = max(trials, key=lambda trial: trial[0])

    def bounded(
        self, space: Space, rule: Rule, scores: Tensor, cells: Callable[[Tensor], Cells] | None
    ) -> Tensor | None:
        """A choice within the limits, if the rule has one. With `cells` to build, it is timed."""
        costs, room, timings = self._costs(space), self._room(), 0
        for kept in self._ever_cheaper(space, rule, scores):
            if ((estimate := costs[:, kept].sum(1)) > room).any():
                continue
            if not cells or LATENCY not in self.limits:
                return kept
            taken, aim = self.cost(LATENCY, cells(kept)), MARGIN * self.limits[LATENCY]
            if taken <= aim:
                return kept
            if (timings := timings + 1) == MOST_TIMINGS or aim <= self.fixed[LATENCY]:
                break
            share = (aim - self.fixed[LATENCY]) / (taken - self.fixed[LATENCY])
            which = list(self.limits).index(LATENCY)
            room[which] = share * estimate[which]
        return None
