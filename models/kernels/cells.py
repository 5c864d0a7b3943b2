"""A cell's forward and backward pass on the kernels, as one autograd function.

Unlike torch's cell, it rectifies its inputs itself. A cell's output is read by two 1×1
convolutions, one in each of the next two cells. Where they can share a launch, the first of those
cells runs both, and hands the second its state 0 ready-made.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.cell import Cell
from hvdarts.models.kernels.arena import FusedPass
from hvdarts.models.kernels.dense_maps import concatenate
from hvdarts.models.kernels.edges import FusedEdge, PointwiseEdge, TorchEdge, fused_edge
from hvdarts.models.kernels.launching import FeatureMap
from hvdarts.models.kernels.terms import Backward, NodeTerm, add_gradients, add_terms, sum_terms
from hvdarts.models.kernels.tiles import MAX_TILE_OUTPUTS
from hvdarts.models.ops.operations import FactorizedReduce
from hvdarts.models.ops.user_operation import Own

# From the gradients of a cell's outputs to those of its two inputs.
CellBackward = Callable[[Sequence[FeatureMap]], list[FeatureMap | None]]
# For each state: its terms that have a BatchNorm, and each edge's source and backward function.
Tape = list[tuple[list[NodeTerm], list[tuple[int, Backward]]]]


def _width(cell: Cell) -> int:
    return cell.outputs // len(cell.concat)


def _used_states(cell: Cell) -> set[int]:
    """Return the states on which the cell's output depends."""
    used = set(cell.concat)
    for state, edges in reversed(list(enumerate(cell.nodes, 2))):
        if state in used:
            used |= {edge.source for edge in edges}
    return used


def _can_share_a_launch(cell: Cell, following: Cell) -> bool:
    """Return whether one launch can compute state 1 of `cell` and state 0 of the next cell."""
    if isinstance(following.preprocess0, FactorizedReduce) or _width(cell) != _width(following):
        return False
    return 2 * _width(cell) <= MAX_TILE_OUTPUTS and 1 in _used_states(cell)


class FusedCell:
    def __init__(self, cell: Cell, gets_state_0: bool, next_preprocess: nn.Module | None) -> None:
        """With `gets_state_0`, the older input is state 0 itself. With `next_preprocess`, the
        cell has a second output: that module's result, which is state 0 of the next cell."""
        self.cell, self.gets_state_0, self.next_preprocess = cell, gets_state_0, next_preprocess
        stacked = [cell.preprocess1, next_preprocess] if next_preprocess else [cell.preprocess1]
        self.older_edge = FusedEdge() if gets_state_0 else PointwiseEdge(cell.preprocess0)
        self.newer_edge = PointwiseEdge(*stacked)
        self.edges = {
            edge.index: fused_edge(edge.operation, cell._ops[edge.index], edge.stride)
            for node in cell.nodes
            for edge in node
        }
        edges = [self.older_edge, self.newer_edge, *self.edges.values()]
        self.layers = [layer for edge in edges for layer in edge.layers]
        self.width = _width(cell)
        self.output_states = len(cell.concat) + (next_preprocess is not None)
        self.modules = nn.ModuleDict({"preprocess1": cell.preprocess1, "_ops": cell._ops})
        if not gets_state_0:
            self.modules["preprocess0"] = cell.preprocess0
        if next_preprocess:
            self.modules["next_preprocess0"] = next_preprocess
        self.torch_modules = nn.ModuleList(
            edge.module for edge in edges if isinstance(edge, TorchEdge)
        )

    def reference(
        self, older: Tensor, newer: Tensor, keep_mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Compute the same outputs with torch's layers."""
        cell, newer = self.cell, newer.relu()
        first = older if self.gets_state_0 else cell.preprocess0(older.relu())
        states = cell.states([first, cell.preprocess1(newer)], keep_mask)
        output = concatenate([states[i] for i in cell.concat])
        return (output, self.next_preprocess(newer)) if self.next_preprocess else (output,)

    def run(
        self, fused_pass: FusedPass, inputs: list[FeatureMap], keep_mask: Tensor | None
    ) -> tuple[list[FeatureMap], CellBackward]:
        older, older_backward = self.older_edge(fused_pass, inputs[0], None)
        (newer, *next_terms), newer_backward = self.newer_edge.stacked(fused_pass, inputs[1])
        concat, batch = self.cell.concat, len(newer.y.pixels)
        reduces = any(edge.stride == 2 for node in self.cell.nodes for edge in node)
        output = newer.y.new(self.cell.outputs, stride=2 if reduces else 1)
        slots = output.split(len(concat))
        states: list[FeatureMap] = []
        tape: Tape = []

        def add_state(terms: list[NodeTerm], backwards: list[tuple[int, Backward]]) -> None:
            # A state is written straight into its places in the output, so nothing is concatenated.
            destinations = [slot for slot, i in zip(slots, concat, strict=True) if i == len(states)]
            sums = [add_terms(fused_pass, terms, destination) for destination in destinations]
            states.append(sums[0] if sums else sum_terms(fused_pass, terms))
            tape.append(([term for term in terms if term.norm], backwards))

        add_state([older], [])
        add_state([newer], [])
        next_states = [sum_terms(fused_pass, [term]) for term in next_terms]
        for node in self.cell.nodes:
            terms, backwards = [], []
            for edge in node:
                factors = (
                    keep_mask[edge.index, :batch]
                    if keep_mask is not None and edge.droppable
                    else None
                )
                term, backward = self.edges[edge.index](fused_pass, states[edge.source], factors)
                terms.append(term)
                backwards.append((edge.source, backward))
            add_state(terms, backwards)

        def cell_backward(gradients: Sequence[FeatureMap]) -> list[FeatureMap | None]:
            next_gradients = [add_gradients(fused_pass, [g], next_terms) for g in gradients[1:]]
            older_gradient, newer_gradient = _backward_through_nodes(
                fused_pass, tape, concat, gradients[0]
            )
            return [
                older_gradient and older_backward(older_gradient),
                newer_gradient and newer_backward([newer_gradient, *next_gradients]),
            ]

        return [output, *next_states], cell_backward

    def __call__(
        self,
        fused_pass: FusedPass,
        older: Tensor,
        newer: Tensor,
        keep_mask: Tensor | None,
        recompute: bool = False,
    ) -> tuple[Tensor, ...]:
        parameters = self.torch_modules.parameters()
        return _CellFunction.apply(
            self,
            fused_pass,
            keep_mask,
            recompute,
            older,
            newer,
            fused_pass.autograd_link,
            *parameters,
        )


def _backward_through_nodes(
    fused_pass: FusedPass, tape: Tape, concat: Sequence[int], gradient: FeatureMap
) -> list[FeatureMap | None]:
    """Return the gradients of states 0 and 1, from that of the output. An unused state has none."""
    parts: dict[int, list[FeatureMap]] = {}
    for state, part in zip(concat, gradient.split(len(concat)), strict=True):
        parts.setdefault(state, []).append(part)
    input_gradients: list[FeatureMap | None] = [None, None]
    for state, (terms, backwards) in reversed(list(enumerate(tape))):
        if state in parts:
            total = add_gradients(fused_pass, parts.pop(state), terms)
            for source, backward in backwards:
                parts.setdefault(source, []).append(backward(total))
            if state < 2:
                input_gradients[state] = total
    return input_gradients


def fused_cells(cells: Sequence[Cell]) -> list[FusedCell]:
    shares_launch = [*map(_can_share_a_launch, cells, cells[1:]), False]
    return [
        FusedCell(
            cell,
            i > 0 and shares_launch[i - 1],
            cells[i + 1].preprocess0 if shares_launch[i] else None,
        )
        for i, cell in enumerate(cells)
    ]


@contextmanager
def _replay_rng(states: list[Tensor], device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] * (len(states) > 1), enabled=bool(states)):
        if states:
            torch.set_rng_state(states[0])
        if states[1:]:
            torch.cuda.set_rng_state(states[1], device)
        yield


class _CellFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        cell: FusedCell,
        fused_pass: FusedPass,
        keep_mask: Tensor | None,
        recompute: bool,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs, rng_states = (
            [FeatureMap.from_tensor(x.to(fused_pass.dtype)) for x in tensors[:2]],
            [],
        )
        if recompute and any(isinstance(op, Own) for op in cell.torch_modules.modules()):
            rng_states = [torch.get_rng_state()]
            rng_states += (
                [torch.cuda.get_rng_state(tensors[0].device)] if tensors[0].is_cuda else []
            )
        # torch's modules take and free memory on the main stream, so their cell stays on it.
        with fused_pass.launch.concurrent_streams(not cell.torch_modules):
            outputs, backward = cell.run(fused_pass, inputs, keep_mask)
        context.saved = (
            cell,
            fused_pass,
            None if recompute else backward,
            inputs,
            keep_mask,
            rng_states,
        )
        return tuple(output.tensor() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cell, fused_pass, backward, inputs, keep_mask, rng_states = context.saved
        del context.saved
        maps, device = list(map(FeatureMap.from_tensor, gradients)), gradients[0].device
        if backward is None:
            with (
                fused_pass.launch.concurrent_streams(not cell.torch_modules),
                _replay_rng(rng_states, device),
            ):
                backward = cell.run(fused_pass, inputs, keep_mask)[1]
        with fused_pass.launch.concurrent_streams(not cell.torch_modules):
            input_gradients = [dx and dx.tensor() for dx in backward(maps)]
        parameter_gradients = [
            fused_pass.torch_gradients.pop(p, None) for p in cell.torch_modules.parameters()
        ]
        return None, None, None, None, *input_gradients, None, *parameter_gradients
