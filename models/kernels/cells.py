"""Runs a cell's forward and backward pass on fused Triton kernels, as one autograd function.

A fused cell applies ReLU to its own inputs, whereas a plain `Cell` leaves that to its caller.

Cells i+1 and i+2 both preprocess the output of cell i with a 1×1 convolution. Where possible, cell
i+1 computes both convolutions in one kernel call, and passes the second result to cell i+2.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.cell import Cell
from hvdarts.models.kernels.arena import FusedPass
from hvdarts.models.kernels.channels_last import concatenate
from hvdarts.models.kernels.edges import FusedEdge, PointwiseEdge, TorchEdge, fused_edge
from hvdarts.models.kernels.launching import FeatureMap
from hvdarts.models.kernels.terms import Backward, NodeTerm, add_gradients, add_terms, sum_terms
from hvdarts.models.kernels.tiles import MAX_TILE_OUTPUTS
from hvdarts.models.ops.operations import FactorizedReduce
from hvdarts.models.ops.user_operation import UserModuleMixin

# Takes the gradients of a cell's outputs, and returns the gradients of its two inputs.
CellBackward = Callable[[Sequence[FeatureMap]], list[FeatureMap | None]]
# What the backward pass needs for each state: the terms that have a BatchNorm, and each incoming
# edge's source state and backward function.
Tape = list[tuple[list[NodeTerm], list[tuple[int, Backward]]]]


def _width(cell: Cell) -> int:
    """Return the number of channels in each of a cell's nodes."""
    return cell.outputs // len(cell.concat)


def _used_states(cell: Cell) -> set[int]:
    """Return the indices of the cell's inputs and nodes that contribute to its output."""
    used = set(cell.concat)
    for state, edges in reversed(list(enumerate(cell.nodes, 2))):
        if state in used:
            used |= {edge.source for edge in edges}
    return used


def _can_share_a_launch(cell: Cell, following: Cell) -> bool:
    """Return whether one kernel call can compute `cell.preprocess1` and `following.preprocess0`.

    Both layers are 1×1 convolutions of the same feature map, because `following` is the next cell.
    They can share a call if they have the same stride and width, and are narrow enough.
    """
    if isinstance(following.preprocess0, FactorizedReduce) or _width(cell) != _width(following):
        return False
    return 2 * _width(cell) <= MAX_TILE_OUTPUTS and 1 in _used_states(cell)


class FusedCell:
    """Runs a `Cell` on fused Triton kernels, using that cell's own parameters."""

    def __init__(self, cell: Cell, gets_state_0: bool, next_preprocess: nn.Module | None) -> None:
        """Choose the Triton implementation of each edge of `cell`.

        `gets_state_0` is true if the previous cell has already preprocessed this cell's first
        input. `next_preprocess` is the next cell's preprocessing layer, if this cell should run
        that layer and return its result as an extra output.
        """
        # Consecutive cells have an input in common. Preprocessing it for both saves a kernel call.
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
        """Compute this cell's outputs with plain torch layers, for checking the Triton kernels."""
        cell, newer = self.cell, newer.relu()
        first = older if self.gets_state_0 else cell.preprocess0(older.relu())
        states = cell.compute_states([first, cell.preprocess1(newer)], keep_mask)
        output = concatenate([states[i] for i in cell.concat])
        return (output, self.next_preprocess(newer)) if self.next_preprocess else (output,)

    def run(
        self, fused_pass: FusedPass, inputs: list[FeatureMap], keep_mask: Tensor | None
    ) -> tuple[list[FeatureMap], CellBackward]:
        """Run the cell's forward pass on Triton kernels, and return (outputs, backward function).

        The backward function maps the outputs' gradients to the inputs' gradients. `keep_mask`
        (edges × images) holds the drop-path factors.
        """
        older, older_backward = self.older_edge(fused_pass, inputs[0], None)
        (newer, *next_terms), newer_backward = self.newer_edge.stacked(fused_pass, inputs[1])
        concat, batch = self.cell.concat, len(newer.y.pixels)
        reduces = any(edge.stride == 2 for node in self.cell.nodes for edge in node)
        output = newer.y.new(self.cell.outputs, stride=2 if reduces else 1)
        slots = output.split(len(concat))
        states: list[FeatureMap] = []
        tape: Tape = []

        def add_state(terms: list[NodeTerm], backwards: list[tuple[int, Backward]]) -> None:
            # A state is written straight into its slices of the output, with no concatenation.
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
                factors = None
                if keep_mask is not None and edge.droppable:
                    factors = keep_mask[edge.index, :batch]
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
        checkpointing: bool = False,
    ) -> tuple[Tensor, ...]:
        """Run the cell on Triton kernels as a differentiable function, and return its outputs.

        `older` and `newer` come from the two previous cells. With `checkpointing`, the cell's
        activations are recomputed in the backward pass instead of being stored.
        """
        tensors = (older, newer, fused_pass.autograd_link, *self.torch_modules.parameters())
        return _CellFunction.apply(self, fused_pass, keep_mask, checkpointing, *tensors)


def _backward_through_nodes(
    fused_pass: FusedPass, tape: Tape, concat: Sequence[int], gradient: FeatureMap
) -> list[FeatureMap | None]:
    """Backpropagate `gradient` from a cell's output through its nodes, in reverse order.

    Return the gradients of the cell's two preprocessed inputs, with None for an unused input.
    `tape` holds each edge's backward function, as saved by the forward pass. `concat` lists the
    nodes that form the output.
    """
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
    """Return a `FusedCell` for each of a network's cells, to run that cell on Triton kernels.

    Where possible, two consecutive cells preprocess their common input in a single kernel call.
    """
    shares_launch = [*map(_can_share_a_launch, cells, cells[1:]), False]
    fused = []
    for i, cell in enumerate(cells):
        gets_state_0 = i > 0 and shares_launch[i - 1]
        next_preprocess = cells[i + 1].preprocess0 if shares_launch[i] else None
        fused.append(FusedCell(cell, gets_state_0, next_preprocess))
    return fused


@contextmanager
def _replay_rng(states: list[Tensor], device: torch.device) -> Iterator[None]:
    """Set torch's random generators to `states` within a `with` block, then restore them.

    `states` is [CPU state] or [CPU state, GPU state]. If it is empty, the generators are left
    alone.
    """
    on_gpu = len(states) > 1
    with torch.random.fork_rng([device] if on_gpu else [], enabled=bool(states)):
        if states:
            torch.set_rng_state(states[0])
        if on_gpu:
            torch.cuda.set_rng_state(states[1], device)
        yield


class _CellFunction(torch.autograd.Function):
    """The autograd function that runs a `FusedCell`, with or without gradient checkpointing."""

    @staticmethod
    def forward(
        context: Any,
        cell: FusedCell,
        fused_pass: FusedPass,
        keep_mask: Tensor | None,
        checkpointing: bool,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs = [FeatureMap.from_tensor(x.to(fused_pass.dtype)) for x in tensors[:2]]
        rng_states = []
        # A user-defined operation may use random numbers, which the recomputation must repeat.
        if checkpointing and any(
            isinstance(op, UserModuleMixin) for op in cell.torch_modules.modules()
        ):
            rng_states.append(torch.get_rng_state())
            if tensors[0].is_cuda:
                rng_states.append(torch.cuda.get_rng_state(tensors[0].device))
        # torch modules allocate and free memory on the main stream, so a cell with any stays there.
        with fused_pass.launch.concurrent_streams(not cell.torch_modules):
            outputs, backward = cell.run(fused_pass, inputs, keep_mask)
        saved_backward = None if checkpointing else backward
        context.saved = cell, fused_pass, saved_backward, inputs, keep_mask, rng_states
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
