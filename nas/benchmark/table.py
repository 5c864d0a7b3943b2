"""Defines `Benchmark`, a table of cells and the accuracies that they reach when trained."""

import statistics
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.utils.errors import UsageError, join_first

_CELL_KINDS = {"darts": "DARTS cells", "nb201": "NAS-Bench-201 cells"}


def canonical(cells: Cells) -> Cells:
    """Return `cells` with each node's edges sorted by input, since their order changes nothing."""

    def sort(wiring: Wiring) -> Wiring:
        nodes = (tuple(sorted(node, key=lambda edge: edge[::-1])) for node in wiring.nodes)
        return replace(wiring, nodes=tuple(nodes), concat=tuple(sorted(wiring.concat)))

    return Cells(*map(sort, cells.kinds.values()))


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A table of cells of one kind, each with its accuracy in percent."""

    name: str  # As the user gave it.
    accuracies: dict[Cells, float]  # By `canonical` cell.
    description: str  # What the accuracies are, and whose.
    metric: str = "top-1"  # For headings. It names the split, if that is known.
    # If not empty, the table has every cell that these operations form.
    operations: tuple[str, ...] = ()
    # Counts the parameters of the network in which a cell was trained, if that network is known.
    count_parameters: Callable[[Cells], int] | None = None
    # That network, as the search options that apply a budget to it.
    final_network: dict[str, int | str] = field(default_factory=dict)

    @property
    def skeleton(self) -> str:
        return next(iter(self.accuracies)).skeleton

    @cached_property
    def _sorted(self) -> list[float]:
        return sorted(self.accuracies.values())

    @cached_property
    def mean(self) -> float:
        """The mean accuracy of all cells, which is what a uniformly random cell scores."""
        return statistics.fmean(self._sorted)

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest accuracy."""
        return self._sorted[0], self._sorted[-1]

    def percentile(self, accuracy: float) -> float:
        """Return the percentage of the table's cells that score no more than `accuracy`."""
        return 100 * bisect_right(self._sorted, accuracy) / len(self._sorted)

    def find(self, cells: Cells) -> float | None:
        """Return the accuracy of `cells`, or None if the table lacks them."""
        return self.accuracies.get(canonical(cells))

    def accuracy(self, cells: Cells) -> float:
        """Return the accuracy of `cells`, which `require_cells` has found in the table."""
        return self.accuracies[canonical(cells)]

    def require_cells(self, found: Iterable[tuple[str, Cells]]) -> None:
        """Raise a UsageError unless the table has all cells in `found`: (origin, cells) pairs."""
        missing = {cells: origin for origin, cells in found if self.find(cells) is None}
        for cells, origin in missing.items():
            self._require_skeleton(cells.skeleton, f"{origin} has")
        if missing:
            listed = join_first(f"{cells.text()} of {origin}" for cells, origin in missing.items())
            fix = "Choose another benchmark" if self.operations else "Add each to that file"
            raise UsageError(f"The benchmark {self.name} lacks the cell {listed}. {fix}.")

    def require_space(self, space: SearchSpace) -> None:
        """Raise a UsageError if the table is for another search space than `space`."""
        self._require_skeleton(space.skeleton, "this search finds")
        unknown = [name for name in space.candidates if name not in self.operations]
        if self.operations and unknown:
            raise UsageError(
                f"The benchmark {self.name} has no cells with {join_first(map(repr, unknown))}. "
                f"Choose the candidates from: {', '.join(self.operations)}."
            )
        most_nodes = max(len(cells.normal.nodes) for cells in self.accuracies)
        if most_nodes != space.nodes:
            raise UsageError(
                f"The benchmark {self.name} has cells of {most_nodes} nodes, but this search has "
                f"{space.nodes}. Search with --nodes {most_nodes}, or choose another benchmark."
            )

    def _require_skeleton(self, skeleton: str, subject: str) -> None:
        if skeleton != self.skeleton:
            raise UsageError(
                f"The benchmark {self.name} holds {_CELL_KINDS[self.skeleton]}, but {subject} "
                f"{_CELL_KINDS[skeleton]}. Search with --space {self.skeleton}, or choose another "
                "benchmark."
            )

    def describe(self, origin: str, cells: Cells) -> str:
        """Return the lines that a search prints about the accuracy of its cell."""
        self.require_cells([(origin, cells)])
        accuracy = self.accuracy(cells)
        return (
            f"Benchmark: this cell scores {accuracy:.2f}%, at percentile "
            f"{self.percentile(accuracy):.1f}. The mean of all {len(self.accuracies):,} cells is "
            f"{self.mean:.2f}%.\nThat is {self.description}."
        )
