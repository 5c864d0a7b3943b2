"""The DARTS and NAS-Bench-201 cell modules, for networks whose genotype is already chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hvdarts.models.genotype.wiring import Wiring
from hvdarts.models.kernels.channels_last import concatenate
from hvdarts.models.ops.operations import (
    Chain,
    FactorizedReduce,
    Operation,
    after_relu,
    pointwise_bn,
)
from hvdarts.models.skeleton import CellSlot


@dataclass(frozen=True)
class _CellEdge:
    """One edge of a cell: its operation, its stride, and the input or node that it reads."""

    index: int  # Into the cell's `_ops`, and into the rows of the drop-path mask.
    name: str
    source: int
    stride: int
    operation: Operation
    droppable: bool  # Drop-path applies to every edge except an identity.


class Cell(nn.Module):
    """A DARTS cell: a small graph of operations on the outputs of the two previous cells."""

    def __init__(
        self, wiring: Wiring, slot: CellSlot, operations: Mapping[str, Operation], pool_bn: bool
    ) -> None:
        super().__init__()
        inputs, channels = slot.inputs, slot.channels
        if len(inputs) == 2:
            self.preprocess0 = (
                FactorizedReduce(inputs[0], channels)
                if slot.after_reduction
                else Chain(after_relu(*pointwise_bn(inputs[0], channels)))
            )
            self.preprocess1 = Chain(after_relu(*pointwise_bn(inputs[1], channels)))
        self._ops = nn.ModuleList()
        self.nodes: list[list[_CellEdge]] = []
        for node in wiring.nodes:
            edges = []
            for name, source in node:
                stride = 2 if slot.reduction and source < 2 else 1
                operation = operations[name].for_edge(stride, pool_bn)
                op = operation.build(channels, stride, True)
                droppable = not operation.is_identity(op)
                operation = operation.without_builder()
                edges.append(_CellEdge(len(self._ops), name, source, stride, operation, droppable))
                self._ops.append(op)
            # An edge whose output may be overwritten comes first, so the sum is made in place.
            self.nodes.append(sorted(edges, key=lambda edge: not edge.operation.ends_in_norm))
        self.concat = wiring.concat
        self.outputs = len(wiring.concat) * channels

    def forward(self, older: Tensor, newer: Tensor, keep_mask: Tensor | None = None) -> Tensor:
        """Compute this cell's output from `older` and `newer`, the two previous cells' outputs.

        The caller must already have applied ReLU to both. `keep_mask` (edges × samples) holds the
        drop-path factors by which the edges' outputs are multiplied.
        """
        states = self.compute_states([self.preprocess0(older), self.preprocess1(newer)], keep_mask)
        return concatenate([states[i] for i in self.concat])

    def compute_states(self, states: list[Tensor], keep_mask: Tensor | None) -> list[Tensor]:
        """Compute each node of the cell, append its output to `states`, and return that list.

        `states` must start with the cell's preprocessed inputs.
        """
        cache: dict[tuple[str, int], Tensor] = {}
        for edges in self.nodes:
            total: Any = None
            can_overwrite = False
            for edge in edges:
                term = self._apply_edge(edge, states[edge.source], cache)
                if keep_mask is not None and edge.droppable:
                    term = term * keep_mask[edge.index].to(term.dtype).view(-1, 1, 1, 1)
                if total is None:
                    total, can_overwrite = term, edge.operation.ends_in_norm
                else:
                    total = total.add_(term) if can_overwrite else total + term
                    can_overwrite = True
            states.append(total)
        return states

    def _apply_edge(
        self, edge: _CellEdge, x: Tensor, cache: dict[tuple[str, int], Tensor]
    ) -> Tensor:
        """Apply an edge's operation to its input `x`, and return the result.

        `cache` keeps results that other edges with the same input can reuse: ReLU(x), and the
        outputs of operations without weights.
        """
        op, needs_relu = self._ops[edge.index], edge.operation.after_relu
        if not (needs_relu or edge.operation.stateless):
            return op(x)
        key = ("relu" if needs_relu else edge.name, edge.source)
        if key not in cache:
            cache[key] = x.relu() if needs_relu else op(x)
        return op(cache[key]) if needs_relu else cache[key]


class Nb201Cell(Cell):
    """A NAS-Bench-201 cell. It takes one input, and its output is the value of its last node."""

    def forward(self, x: Tensor, keep_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self.compute_states([x], keep_mask)[-1]
