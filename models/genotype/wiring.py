"""Defines `Cells` and `Wiring`, hvdarts's validated representation of a genotype."""

import difflib
import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hvdarts.models.errors import ModelError

Edge = tuple[str, int]  # An operation, and the state that it reads.
MAX_EDGES = 256
NB201_EXAMPLE = "|a~0|+|b~0|c~1|+|d~0|e~1|f~2|"


@dataclass(frozen=True)
class Wiring:
    """The graph of one cell: the edges into each node, and the nodes that form the output.

    In a DARTS cell, indices 0 and 1 refer to the cell's inputs, and the nodes are numbered from 2.
    """

    nodes: tuple[tuple[Edge, ...], ...]
    concat: tuple[int, ...]
    inputs: int = 2  # The number of previous cells that it reads.

    @property
    def edges(self) -> list[Edge]:
        return [edge for node in self.nodes for edge in node]


@dataclass(frozen=True)
class Cells:
    """A validated genotype: the wiring of the normal cell and, for DARTS, of the reduction cell."""

    normal: Wiring
    reduce: Wiring | None = None  # None for NAS-Bench-201, which reduces with fixed blocks.

    @property
    def skeleton(self) -> str:
        return "darts" if self.reduce else "nb201"

    @property
    def kinds(self) -> dict[str, Wiring]:
        """A dict of the genotype's cell graphs: "normal" and, except in NAS-Bench-201, "reduce"."""
        return {"normal": self.normal} | ({"reduce": self.reduce} if self.reduce else {})

    @property
    def operations(self) -> set[str]:
        return {name for cell in self.kinds.values() for name, _ in cell.edges}

    def require_operations(self, known: Collection[str]) -> None:
        """Raise a ModelError if an edge uses an operation that is not in `known`."""
        for kind, cell in self.kinds.items():
            for number, edge in enumerate(cell.edges):
                if edge[0] in known:
                    continue
                close = difflib.get_close_matches(edge[0][:60], known, n=1, cutoff=0.8)
                hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
                raise ModelError(
                    f"{kind} edge {number}, {str(edge)[:60]}, has an unknown operation. {hint} "
                    "A user-defined operation must be in the OPS of --operations FILE.py."
                )

    def renamed(self, names: dict[str, str]) -> "Cells":
        """Return a copy of this genotype with operations renamed. `names` maps old names to new."""

        def rename(cell: Wiring) -> Wiring:
            nodes = (tuple((names.get(op, op), i) for op, i in node) for node in cell.nodes)
            return Wiring(tuple(nodes), cell.concat, cell.inputs)

        return Cells(*map(rename, self.kinds.values()))

    def to_dict(self) -> dict[str, Any]:
        """Return the genotype as a dict of plain lists, keyed by the field names of `Genotype`.

        If every node has two edges, a cell's edges form one flat list, as in DARTS. Otherwise each
        node has its own list. A NAS-Bench-201 cell is returned as {"nb201": architecture string}.
        """
        if not self.reduce:
            return {"nb201": self.text()}
        fields: dict[str, Any] = {}
        for kind, cell in self.kinds.items():
            paired = all(len(node) == 2 for node in cell.nodes)
            fields[kind] = cell.edges if paired else [list(node) for node in cell.nodes]
            fields[f"{kind}_concat"] = list(cell.concat)
        return fields

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Cells":
        """Validate a genotype given as a dict, and return it as `Cells`.

        `fields` holds either the fields of a DARTS `Genotype`, or {"nb201": architecture string}.
        """
        if "nb201" in fields:
            return parse_nb201(str(fields["nb201"]))
        for key in ("normal", "reduce"):
            if key not in fields:
                raise ModelError(f"the genotype has no {key}=[...]. Give both cells.")
        normal, reduce = (
            _validate_wiring(kind, fields[kind], fields.get(f"{kind}_concat"))
            for kind in ("normal", "reduce")
        )
        return cls(normal, reduce)

    def text(self) -> str:
        """Return the genotype as `Genotype(...)` text, or as a NAS-Bench-201 string."""
        if not self.reduce:
            nodes = ("|".join(f"{op}~{i}" for op, i in node) for node in self.normal.nodes)
            return f"|{'|+|'.join(nodes)}|"
        return f"Genotype({', '.join(f'{k}={v}' for k, v in self.to_dict().items())})"

    def short_hash(self) -> str:
        """Return an 8-digit hash of the genotype's text."""
        return hashlib.sha256(self.text().encode()).hexdigest()[:8]


def nb201_cells(names: Iterable[str]) -> Cells:
    """Build a NAS-Bench-201 genotype from the names of the operations on its six edges.

    The edges are in the order 0→1, 0→2, 1→2, 0→3, 1→3, 2→3.
    """
    edges = tuple(zip(names, (0, 0, 1, 0, 1, 2), strict=True))
    return Cells(Wiring((edges[:1], edges[1:3], edges[3:]), concat=(3,), inputs=1))


def parse_nb201(text: str) -> Cells:
    """Parse a NAS-Bench-201 architecture string, or raise a ModelError."""
    compact = "".join(text.split())
    match = re.fullmatch(re.sub("[a-f]", "([^|~]+)", re.escape(NB201_EXAMPLE)), compact)
    if not match:
        raise ModelError(
            f"{compact[:200]} is not a complete NAS-Bench-201 cell, in which each of three nodes "
            f"reads every earlier state in turn. Write it as {NB201_EXAMPLE}"
        )
    return nb201_cells(match.groups())


def pruned_wiring(nodes: Iterable[Iterable[Edge]]) -> Wiring:
    """Build a cell's graph from each node's incoming edges, dropping the nodes that have none.

    Edges that read a dropped node are dropped too. The remaining nodes are renumbered, and the
    cell's output concatenates them all.
    """
    states, kept = {0: 0, 1: 1}, []
    for state, node in enumerate(nodes, 2):
        edges = tuple((name, states[source]) for name, source in node if source in states)
        if edges:
            states[state] = len(states)
            kept.append(edges)
    return Wiring(tuple(kept), tuple(range(2, len(states))))


def is_list(value: object) -> bool:
    """Return whether `value` is a list, a tuple or a range."""
    return isinstance(value, list | tuple | range)


def _group_into_nodes(kind: str, items: Any) -> list[Any]:
    """Split a cell's flat list of edges into consecutive pairs, and return one pair per node.

    If `items` already has a list of edges for each node, return it unchanged.
    """
    if not is_list(items) or not items or not all(is_list(item) and item for item in items):
        raise ModelError(f"{kind} must be a list of edges such as ('sep_conv_3x3', 0).")
    if all(is_list(item[0]) for item in items):
        return list(items)
    if len(items) % 2:
        raise ModelError(
            f"{kind} has {len(items)} edges, but each node takes two. Add or remove one."
        )
    return [items[i : i + 2] for i in range(0, len(items), 2)]


def _validate_edge(where: str, edge: Any, state: int) -> Edge:
    """Check that `edge` is an (operation, input) pair that reads an earlier node, and return it.

    `state` is the index of the node that the edge leads into. `where` describes the edge's
    position, for the ModelError that an invalid edge raises.
    """
    where = f"{where}, {str(edge)[:60]},"
    if not (is_list(edge) and len(edge) == 2 and type(edge[0]) is str and type(edge[1]) is int):
        raise ModelError(f"{where} is not an (operation, input) pair such as ('sep_conv_3x3', 0).")
    name, source = edge
    if not 0 <= source < state:
        raise ModelError(
            f"{where} reads state {source}, which does not come before its node {state}. "
            f"Use an input from 0 to {state - 1}."
        )
    return name, source


def _validate_wiring(kind: str, items: Any, concat: Sequence[int] | None) -> Wiring:
    """Validate one cell of a genotype, and return its graph.

    `kind` is "normal" or "reduce". `items` lists the cell's edges, and `concat` lists the nodes
    that form its output.
    """
    nodes, count = [], 0
    for state, node in enumerate(_group_into_nodes(kind, items), 2):
        if count + len(node) > MAX_EDGES:
            raise ModelError(f"{kind} is over the limit of {MAX_EDGES} edges. Use fewer.")
        nodes.append(
            tuple(_validate_edge(f"{kind} edge {j}", e, state) for j, e in enumerate(node, count))
        )
        count += len(node)
    inner = range(2, len(nodes) + 2)
    concat = inner if concat is None else concat
    # The two inputs of a reduction cell are twice the size of its nodes.
    allowed = inner if kind == "reduce" else range(inner.stop)
    if not (is_list(concat) and 0 < len(concat) <= MAX_EDGES) or not all(
        type(state) is int and state in allowed for state in concat
    ):
        raise ModelError(
            f"{kind}_concat is {str(concat)[:60]}, but it must list states from "
            f"{allowed.start} to {allowed.stop - 1}."
        )
    return Wiring(tuple(nodes), tuple(concat))
