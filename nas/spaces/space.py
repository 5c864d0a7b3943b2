"""What may be chosen, as plain data."""

from dataclasses import dataclass
from functools import cached_property

NONE, SKIP = "none", "skip_connect"
KINDS = ("normal", "reduce")
Names = tuple[str, ...]


def edges_of(nodes: int, inputs: int = 2) -> list[tuple[int, int]]:
    """Each edge's node, from 0, and the state that it reads. A cell's inputs are states too."""
    return [(node, source) for node in range(nodes) for source in range(node + inputs)]


@dataclass(frozen=True)
class Space:
    candidates: Names  # All that any edge offers, or has offered in an earlier stage.
    offered: tuple[tuple[Names, ...], ...]  # For each kind of cell and each of its edges.
    nodes: int
    skeleton: str = "darts"  # Or "nb201", which has one kind of cell, with one input.

    @classmethod
    def alike(cls, candidates: Names, nodes: int = 4, skeleton: str = "darts") -> "Space":
        """With the same candidates on every edge."""
        count = 2 if skeleton == "darts" else 1
        offered = ((candidates,) * len(edges_of(nodes, count)),) * count
        return cls(candidates, offered, nodes, skeleton)

    @property
    def kinds(self) -> Names:
        return KINDS[: len(self.offered)]

    @property
    def inputs(self) -> int:
        return 2 if self.skeleton == "darts" else 1

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        return edges_of(self.nodes, self.inputs)

    def into(self, node: int) -> list[int]:
        """The numbers of the edges that end in it."""
        return [number for number, (end, _) in enumerate(self.edges) if end == node]

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of α: kinds × edges × the most candidates that an edge offers."""
        most = max(len(names) for edges in self.offered for names in edges)
        return len(self.offered), len(self.edges), most

    @cached_property
    def names(self) -> list[list[list[str]]]:
        """The candidate at each place of α. An edge that has fewer than others is padded."""
        most = self.shape[2]
        return [[[*own, *[""] * (most - len(own))] for own in edges] for edges in self.offered]

    def places_of(self, *wanted: str) -> list[list[list[bool]]]:
        return [[[name in wanted for name in edge] for edge in kind] for kind in self.names]
