"""From scores to the cell: a method's rule, within the limit on skips and the budget."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.rules import Rule, cells_of, least_skips, with_few_skips
from hvdarts.nas.spaces.space import SKIP, Space
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name


@dataclass(frozen=True)
class Derived:
    kept: Tensor
    cells: Cells
    costs: dict[str, float] = field(default_factory=dict)  # Of a final cell, for each budget.
    doubts: list[str] = field(default_factory=list)


def require_few_skips(options: ResolvedSearch) -> None:
    most, least = options.max_skips, least_skips(options.first_space)
    if most is not None and most < least:
        raise UsageError(
            f"--max-skips {most} cannot be met, since {least} edges have nothing but {SKIP} to "
            "choose from. Add to --candidates or --space, or raise the limit."
        )


@dataclass(frozen=True)
class Deriver:
    space: Space
    rule: Rule
    max_skips: int | None = None
    budget: Budget | None = None
    by_source: bool = False

    @property
    def limited(self) -> Rule:
        """All but the budget."""
        return with_few_skips(self.space, self.rule, self.max_skips)

    def derive(self, scores: Tensor, final: bool) -> Derived:
        """Only a `final` cell is measured as a whole."""
        cells: Callable[[Tensor], Cells]
        cells = partial(cells_of, self.space, scores=scores, by_source=self.by_source)
        if not (budget := self.budget):
            return Derived(kept := self.limited(scores), cells(kept))
        found = budget.bounded(self.space, self.limited, scores, cells if final else None)
        kept = budget.cheapest(self.space) if found is None else found
        costs = {measure: budget.cost(measure, cells(kept)) for measure in budget.limits if final}
        doubts = [
            f"no cell that was tried meets {flag_name(measure)}"
            for measure, cost in costs.items()
            if cost > budget.limits[measure]
        ]
        doubts += ["the budget left nothing to choose, so it is the cheapest cell"] * (
            found is None
        )
        return Derived(kept, cells(kept), costs, doubts)
