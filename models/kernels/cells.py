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
from hvdarts.models.kernels.arena import Pass
from hvdarts.models.kernels.dense_maps import concatenate
from hvdarts.models.kernels.edges import Edge, InTorch, PointwiseConvolution, fused_edge
from hvdarts.models.kernels.launching import Map
from hvdarts.models.kernels.terms import Back, Term, add_gradients, add_terms, sum_of
from hvdarts.models.kernels.tiles import MOST_OUTPUTS
from hvdarts.models.ops.operations import FactorizedReduce
from hvdarts.models.ops.user_operation import Own

# From the gradients of a cell's outputs to those of its two inputs.
CellBack = Callable[[Sequence[Map]], list[Map | None]]
# For each state: its terms that have a BatchNorm, and each edge's source and backward function.
Tape = list[tuple[list[Term], list[tuple[int, Back]]]]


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
    return 2 * _width(cell) <= MOST_OUTPUTS and 1 in _used_states(cell)


class FusedCell:
    def __init__(self, cell: Cell, gets_state_0: bool, next_preprocess: nn.Module | None) -> None:
        """With `gets_state_0`, the older input is state 0 itself. With `next_preprocess`, the
        cell has a second output: that module's result, which is state 0 of the next cell."""
        self.cell, self.gets_state_0, self.next_preprocess = cell, gets_state_0, next_preprocess
        stacked = [cell.preprocess1, next_preprocess] if next_preprocess else [cell.preprocess1]
        self.read_older = Edge() if gets_state_0 else PointwiseConvolution(cell.preprocess0)
        self.read_newer = PointwiseConvolution(*stacked)
        self.edges = {
            edge.index: fused_edge(edge.operation, cell._ops[edge.index], edge.stride)
            for node in cell.nodes
            for edge in node
        }
        edges = [self.read_older, self.read_newer, *self.edges.values()]
        self.layers = [layer for edge in edges for layer in edge.layers]
        self.width = _width(cell)
        self.output_states = len(cell.concat) + (next_preprocess is not None)
        self.modules = nn.ModuleDict({"preprocess1": cell.preprocess1, "_ops": cell._ops})
        if not gets_state_0:
            self.modules["preprocess0"] = cell.preprocess0
        if next_preprocess:
            self.modules["next_preprocess0"] = next_preprocess
        self.in_torch = nn.ModuleList(edge.module for edge in edges if isinstance(edge, InTorch))

    def reference(self, older: Tensor, newer: Tensor, keep: Tensor | None) -> tuple[Tensor, ...]:
        """Compute the same outputs with torch's layers."""
        cell, newer = self.cell, newer.relu()
        first = older if self.gets_state_0 else cell.preprocess0(older.relu())
        states = cell.states([first, cell.preprocess1(newer)], keep)
        output = concatenate([states[i] for i in cell.concat])
        return (output, self.next_preprocess(newer)) if self.next_preprocess else (output,)

    def run(self, run: Pass, inputs: list[Map], keep: Tensor | None) -> tuple[list[Map], CellBack]:
        older, back_to_older = self.read_older(run, inputs[0], None)
        (newer, *ahead), back_to_newer = self.read_newer.stacked(run, inputs[1])
        concat, batch = self.cell.concat, len(newer.y.pixels)
        reduces = any(edge.stride == 2 for node in self.cell.nodes for edge in node)
        output = newer.y.new(self.cell.outputs, stride=2 if reduces else 1)
        slots = output.split(len(concat))
        states: list[Map] = []
        tape: Tape = []

        def add_state(terms: list[Term], backs: list[tuple[int, Back]]) -> None:
            # A state is written straight into its places in the output, so nothing is concatenated.
            places = [slot for slot, i in zip(slots, concat, strict=True) if i == len(states)]
            sums = [add_terms(run, terms, place) for place in places]
            states.append(sums[0] if sums else sum_of(run, terms))
            tape.append(([term for term in terms if term.norm], backs))

        add_state([older], [])
        add_state([newer], [])
        next_states = [sum_of(run, [term]) for term in ahead]
        for node in self.cell.nodes:
            terms, backs = [], []
            for edge in node:
                factors = keep[edge.index, :batch] if keep is not None and edge.droppable else None
                term, back = self.edges[edge.index](run, states[edge.source], factors)
                terms.append(term)
                backs.append((edge.source, back))
            add_state(terms, backs)

        def cell_back(gradients: Sequence[Map]) -> list[Map | None]:
            of_ahead = [add_gradients(run, [g], ahead) for g in gradients[1:]]
            of_older, of_newer = _back_through_nodes(run, tape, concat, gradients[0])
            return [
                of_older and back_to_older(of_older),
                of_newer and back_to_newer([of_newer, *of_ahead]),
            ]

        return [output, *next_states], cell_back

    def __call__(
        self, run: Pass, older: Tensor, newer: Tensor, keep: Tensor | None, recompute: bool = False
    ) -> tuple[Tensor, ...]:
        parameters = self.in_torch.parameters()
        return _CellPass.apply(self, run, keep, recompute, older, newer, run.link, *parameters)


def _back_through_nodes(
    run: Pass, tape: Tape, concat: Sequence[int], gradient: Map
) -> list[Map | None]:
    """Return the gradients of states 0 and 1, from that of the output. An unused state has none."""
    parts: dict[int, list[Map]] = {}
    for state, part in zip(concat, gradient.split(len(concat)), strict=True):
        parts.setdefault(state, []).append(part)
    of_inputs: list[Map | None] = [None, None]
    for state, (terms, backs) in reversed(list(enumerate(tape))):
        if state in parts:
            total = add_gradients(run, parts.pop(state), terms)
            for source, back in backs:
                parts.setdefault(source, []).append(back(total))
            if state < 2:
                of_inputs[state] = total
    return of_inputs


def fused_cells(cells: Sequence[Cell]) -> list[FusedCell]:
    shares = [*map(_can_share_a_launch, cells, cells[1:]), False]
    return [
        FusedCell(cell, i > 0 and shares[i - 1], cells[i + 1].preprocess0 if shares[i] else None)
        for i, cell in enumerate(cells)
    ]


@contextmanager
def _drawing_again(states: list[Tensor], device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] * (len(states) > 1), enabled=bool(states)):
        if states:
            torch.set_rng_state(states[0])
        if states[1:]:
            torch.cuda.set_rng_state(states[1], device)
        yield


class _CellPass(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        cell: FusedCell,
        run: Pass,
        keep: Tensor | None,
        recompute: bool,
        *given: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs, draws = [Map.of(x.to(run.dtype)) for x in given[:2]], []
        if recompute and any(isinstance(op, Own) for op in cell.in_torch.modules()):
            draws = [torch.get_rng_state()]
            draws += [torch.cuda.get_rng_state(given[0].device)] if given[0].is_cuda else []
        # torch's modules take and free memory on the main stream, so their cell stays on it.
        with run.launch.side_by_side(not cell.in_torch):
            outputs, back = cell.run(run, inputs, keep)
        context.kept = cell, run, None if recompute else back, inputs, keep, draws
        return tuple(output.tensor() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cell, run, back, inputs, keep, draws = context.kept
        del context.kept
        maps, device = list(map(Map.of, gradients)), gradients[0].device
        if back is None:
            with run.launch.side_by_side(not cell.in_torch), _drawing_again(draws, device):
                back = cell.run(run, inputs, keep)[1]
        with run.launch.side_by_side(not cell.in_torch):
            found = [dx and dx.tensor() for dx in back(maps)]
        others = [run.other_gradients.pop(p, None) for p in cell.in_torch.parameters()]
        return None, None, None, None, *found, None, *others
