"""Describes a search space as plain data: a cell's nodes and the candidates on each edge."""

from dataclasses import dataclass
from functools import cached_property

NONE, SKIP = "none", "skip_connect"
CELL_KINDS = ("normal", "reduce")
OperationNames = tuple[str, ...]


def possible_edges(nodes: int, inputs: int = 2) -> list[tuple[int, int]]:
    """Return (target node, source) for every possible edge of a cell.

    Targets count from 0. With two inputs, sources 0 and 1 are the inputs, and source 2 is node 0.
    """
    return [(node, source) for node in range(nodes) for source in range(node + inputs)]


@dataclass(frozen=True)
class SearchSpace:
    """A search space: a cell's nodes and edges, and the candidate operations on each edge."""

    candidates: (
        OperationNames  # Every operation that some edge offers, or offered in an earlier stage.
    )
    # The candidates of each edge, by kind of cell and edge.
    offered: tuple[tuple[OperationNames, ...], ...]
    nodes: int
    skeleton: str = "darts"  # Or "nb201", which has one kind of cell, with one input.

    @classmethod
    def uniform(
        cls, candidates: OperationNames, nodes: int = 4, skeleton: str = "darts"
    ) -> "SearchSpace":
        """Return a space that offers the same candidates on every edge."""
        count = 2 if skeleton == "darts" else 1
        offered = ((candidates,) * len(possible_edges(nodes, count)),) * count
        return cls(candidates, offered, nodes, skeleton)

    @property
    def kinds(self) -> OperationNames:
        """Return the names of the kinds of cell: "normal", and in a DARTS space also "reduce"."""
        return CELL_KINDS[: len(self.offered)]

    @property
    def inputs(self) -> int:
        """Return how many inputs a cell has."""
        return 2 if self.skeleton == "darts" else 1

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        """Return (target node, source) for each edge, in the order of α's second dimension.

        Targets count from 0. In a DARTS cell, sources 0 and 1 are the inputs, and 2 is node 0.
        """
        return possible_edges(self.nodes, self.inputs)

    def edges_into(self, node: int) -> list[int]:
        """Return the indices of the edges that end in `node`."""
        return [number for number, (end, _) in enumerate(self.edges) if end == node]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Return α's shape: cell types × edges × the most candidates that any edge offers."""
        max_candidates = max(len(names) for edges in self.offered for names in edges)
        return len(self.offered), len(self.edges), max_candidates

    @cached_property
    def names(self) -> list[list[list[str]]]:
        """Return the operation name for each entry of α, as nested lists.

        Edges with fewer operations than others are padded with "".
        """
        slots = self.shape[2]
        return [
            [[*offered, *[""] * (slots - len(offered))] for offered in edges]
            for edges in self.offered
        ]

    def mask_of(self, *wanted: str) -> list[list[list[bool]]]:
        """Return a mask, as nested lists in α's shape, of the operations named in `wanted`."""
        return [[[name in wanted for name in edge] for edge in kind] for kind in self.names]
