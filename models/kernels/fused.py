"""A network's training pass on the kernels. It shares the network's modules, and changes none.

A cell is one autograd function. Unlike torch's cell, it rectifies its inputs itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..cell import Cell
from ..networks import DartsNetwork
from ..ops.user_operation import Own
from .arena import Arena, Pass
from .edges import InTorch, PointwiseConvolution, fused_edge
from .launching import Launch, Launcher, Map
from .terms import Back, Term, add_gradients, add_terms, normed

STREAMS = 4
CellBack = Callable[[Map], list[Map | None]]


class FusedCell:
    def __init__(self, cell: Cell) -> None:
        self.concat = cell.concat
        # States 0 and 1 are nodes too, whose one edge reads an input: here -2 or -1.
        self.nodes = [
            [(PointwiseConvolution(module), source, None)]
            for source, module in ((-2, cell.preprocess0), (-1, cell.preprocess1))
        ] + [
            [
                (
                    fused_edge(edge.operation, cell._ops[edge.index], edge.stride),
                    edge.source,
                    edge.index if edge.droppable else None,
                )
                for edge in node
            ]
            for node in cell.nodes
        ]
        edges = [edge for node in self.nodes for edge, _, _ in node]
        self.layers = [layer for edge in edges for layer in edge.layers]
        self.in_torch = nn.ModuleList(edge.module for edge in edges if isinstance(edge, InTorch))

    def run(self, run: Pass, inputs: list[Map], keep: Tensor | None) -> tuple[Map, CellBack]:
        states, slots = dict(zip((-2, -1), inputs, strict=True)), list[Map]()
        tape: list[tuple[list[Term], list[tuple[int, Back]]]] = []
        for state, node in enumerate(self.nodes):
            terms, backs = [], []
            for edge, source, row in node:
                factors = (
                    None if keep is None or row is None else keep[row, : len(inputs[0].pixels)]
                )
                term, back = edge(run, states[source], factors)
                terms.append(term)
                backs.append((source, back))
            if state in self.concat and not slots:
                output = terms[0].y.new(terms[0].y.channels * len(self.concat))
                slots = output.split(len(self.concat))
            places = [slot for slot, own in zip(slots, self.concat, strict=False) if own == state]
            for place in places or [terms[0].y.new()]:  # So nothing is concatenated.
                states[state] = add_terms(run, terms, place)
            tape.append(([term for term in terms if term.norm], backs))

        def cell_back(g: Map) -> list[Map | None]:
            parts: dict[int, list[Map]] = {}
            for state, part in zip(self.concat, g.split(len(self.concat)), strict=True):
                parts.setdefault(state, []).append(part)
            for state, (terms, backs) in reversed(list(enumerate(tape))):
                if state in parts:
                    total = add_gradients(run, parts.pop(state), terms)
                    for source, back in backs:
                        parts.setdefault(source, []).append(back(total))
            return [parts[source][0] if source in parts else None for source in (-2, -1)]

        return output, cell_back

    def __call__(
        self, run: Pass, older: Tensor, newer: Tensor, keep: Tensor | None, recompute: bool = False
    ) -> Tensor:
        parameters = self.in_torch.parameters()
        return _CellPass.apply(self, run, keep, recompute, older, newer, run.link, *parameters)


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
    ) -> Tensor:
        inputs, draws = [Map.of(x.to(run.dtype)) for x in given[:2]], []
        if recompute and any(isinstance(op, Own) for op in cell.in_torch.modules()):
            draws = [torch.get_rng_state()]
            draws += [torch.cuda.get_rng_state(given[0].device)] if given[0].is_cuda else []
        # torch's modules take and free memory on the main stream, so their cell stays on it.
        with run.launch.side_by_side(not cell.in_torch):
            output, back = cell.run(run, inputs, keep)
        context.kept = cell, run, None if recompute else back, inputs, keep, draws
        return output.tensor()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (cell, run, back, inputs, keep, draws), g = context.kept, Map.of(gradient)
        del context.kept
        if back is None:
            with run.launch.side_by_side(not cell.in_torch), _drawing_again(draws, gradient.device):
                back = cell.run(run, inputs, keep)[1]
        with run.launch.side_by_side(not cell.in_torch):
            found = [dx and dx.tensor() for dx in back(g)]
        others = [run.other_gradients.pop(p, None) for p in cell.in_torch.parameters()]
        return None, None, None, None, *found, None, *others


class _NormAndRelu(torch.autograd.Function):
    """After a stem's convolution."""

    @staticmethod
    def forward(context: Any, run: Pass, layer: nn.Module, y: Tensor, link: Tensor) -> Tensor:
        term, back = normed(run, Map.of(y), layer, None, relu=True)
        context.kept = run, term, back
        return add_terms(run, [term], term.y.new(), relu=True).tensor()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        run, term, back = context.kept
        del context.kept
        g = add_gradients(run, [Map.of(gradient)], [term], relu=True)
        return None, None, back(g).tensor(), None


class FusedNetwork:
    """Called as its network is."""

    def __init__(self, network: DartsNetwork) -> None:
        self.network, device = network, network.classifier.weight.device
        self.cells = [FusedCell(cell) for cell in network.cells]
        stems = (module for name, module in network.named_children() if name.startswith("stem"))
        found = [m for stem in stems for m in stem.children() if not isinstance(m, nn.ReLU)]
        self.stems = list(zip(found[::2], found[1::2], strict=True))
        layers = [*found[1::2], *(layer for cell in self.cells for layer in cell.layers)]
        self.arena = Arena(layers, device)
        self.streams = [torch.cuda.Stream(device) for _ in range(STREAMS * (device.type == "cuda"))]

    @contextmanager
    def one_pass(self, like: Tensor, record: list[Launch] | None = None) -> Iterator[Pass]:
        kind = like.device.type
        mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else like.dtype
        run = Pass(self.arena, dtype, Launcher(self.streams, record))
        yield run
        if record is None:
            run.update_statistics()

    def __call__(
        self, images: Tensor, keep: Tensor | None = None, record: list[Launch] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """With a `record`, the launches are added to it, and the results mean nothing."""
        network, auxiliary = self.network, None
        if not all(norm.training and norm.momentum for norm in self.arena.statistics_place):
            return network(images, keep)
        keeps = (
            [None] * len(self.cells) if keep is None else aligned(keep).split(network.edge_counts)
        )
        with self.one_pass(images, record) as run:
            older = newer = images
            for convolution, norm in self.stems:
                older, newer = newer, _NormAndRelu.apply(run, norm, convolution(newer), run.link)
            older = newer if len(self.stems) == 1 else older
            for i, cell in enumerate(self.cells):
                older, newer = newer, cell(run, older, newer, keeps[i], network.recompute)
                if i == network.auxiliary_cell and network.auxiliary_head is not None:
                    auxiliary = network.auxiliary_head(newer.relu())
        return network.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary


def aligned(keep: Tensor) -> Tensor:
    """Each row starts on a multiple of 16 bytes, so that any batch uses the same compiled code."""
    return F.pad(keep, (0, -keep.shape[1] % 4)).contiguous()
