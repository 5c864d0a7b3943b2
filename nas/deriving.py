"""Derives (discretizes) a cell from operation scores, within limits on skips, size and latency."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.rules import DeriveRule, cells_from_mask, min_skips, with_skip_limit
from hvdarts.nas.spaces.space import SKIP, SearchSpace
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name


@dataclass(frozen=True)
class DerivedCell:
    """A cell discretized from a supernet, with its measured size or latency and any warnings."""

    kept: Tensor  # A mask in α's shape, True for the cell's operations.
    cells: Cells
    costs: dict[str, float] = field(default_factory=dict)  # By budget; only for a final cell.
    warnings: list[str] = field(default_factory=list)
    width: int | None = None  # The width of the network that `costs` were measured on.


def check_max_skips(options: ResolvedSearch) -> None:
    """Raise a UsageError if no cell of the search space can meet --max-skips."""
    limit, unavoidable = options.max_skips, min_skips(options.first_space)
    if limit is not None and limit < unavoidable:
        raise UsageError(
            f"--max-skips {limit} cannot be met, since {unavoidable} edges offer nothing but "
            f"{SKIP}. Add to --candidates or --space, or raise the limit."
        )


@dataclass(frozen=True)
class CellDeriver:
    """Turns the scores of candidate operations into a discrete cell.

    It applies the search method's selection rule, subject to the user's limits on skip connections,
    network size and latency.
    """

    space: SearchSpace
    rule: DeriveRule
    max_skips: int | None = None
    budget: Budget | None = None
    by_source: bool = False

    @property
    def rule_with_skip_limit(self) -> DeriveRule:
        """Return a function that maps operation scores to a mask of the operations to keep.

        The function obeys --max-skips, but ignores any limits on the network's size or latency.
        """
        return with_skip_limit(self.space, self.rule, self.max_skips)

    def derive(self, scores: Tensor, final: bool) -> DerivedCell:
        """Discretize operation `scores` (shaped like α) into a cell within the user's limits.

        Limits on the network's size or latency are checked against an estimate. Pass `final=True`
        for the cell that ends the search: its full network is then also built and measured.
        """
        build_cells: Callable[[Tensor], Cells]
        build_cells = partial(cells_from_mask, self.space, scores=scores, by_source=self.by_source)
        budget = self.budget
        if not budget:
            kept = self.rule_with_skip_limit(scores)
            return DerivedCell(kept, build_cells(kept))
        within_budget = budget.choose_within_limits(
            self.space, self.rule_with_skip_limit, scores, build_cells if final else None
        )
        kept = budget.cheapest(self.space) if within_budget is None else within_budget
        fitted = budget.final_network(build_cells(kept)) if final else None
        costs = fitted.costs if fitted else {}
        warnings = [
            f"no cell that was tried meets {flag_name(measure)}"
            for measure, cost in costs.items()
            if cost > budget.limits[measure]
        ]
        if within_budget is None:
            warnings.append("the budget left nothing to choose, so it is the cheapest cell")
        width = fitted.width if fitted else None
        return DerivedCell(kept, build_cells(kept), costs, warnings, width)
