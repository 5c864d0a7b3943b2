"""Copies a supernet's weights into the supernet of the next search stage, as DrNAS does.

The next supernet has fewer candidate operations, and they may have more channels. The new channels
are copies of randomly chosen old ones, without rescaling.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hvdarts.nas.supernet.network import Supernet

Tensors = dict[str, Tensor]
CandidateKey = tuple[int, int, str]  # A cell's index, one of its states, and a candidate's column.


def _candidates(supernet: Supernet) -> Iterator[tuple[CandidateKey, str, list[int], str]]:
    """Yield a description of each group of edges that share a source node and an operation.

    Each item is (key, mode, edges, prefix). `key` is (cell, source node, operation index), and
    `edges` lists the group's edges. `prefix` begins the names of the group's tensors in the state
    dict. `mode` is "joined" if the edges' modules are concatenated into one module, "shared" if all
    edges use the same module, and "separate" if each edge has a module.
    """
    for i, cell in enumerate(supernet.cells):
        for state, edges in enumerate(cell.leaving):
            for mode in ("joined", "shared", "separate"):
                for key in getattr(edges, mode):
                    prefix = f"cells.{i}.leaving.{state}.{mode}.{key}."
                    yield (i, state, key), mode, edges.candidates[key].edges, prefix


def _with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """Return the tensors whose keys start with `prefix`, with the prefix removed."""
    return {key[len(prefix) :]: tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _edge_tensors(tensors: Tensors, mode: str, edges: list[int], edge: int) -> Tensors:
    """Extract one edge's tensors from the state dict of an operation that serves several edges.

    `mode` says how the edges' tensors are stored: concatenated ("joined"), under one key prefix for
    each edge ("separate"), or as a single copy for all ("shared").
    """
    if mode == "joined":
        return {key: tensor.chunk(len(edges))[edges.index(edge)] for key, tensor in tensors.items()}
    return _with_prefix(tensors, f"{edges.index(edge)}.") if mode == "separate" else tensors


def _widen(old: Tensors, template: Tensors, generator: torch.Generator) -> Tensors:
    """Return an operation's state dict, `old`, widened to the shapes in `template`.

    The new channels are copies of randomly chosen existing ones. Tensors that must line up, such as
    a convolution's weight and its BatchNorm's statistics, copy the same channels.
    """

    def grown(size: int, to: int) -> Tensor:
        return torch.cat(
            [torch.arange(size), torch.randint(size, (to - size,), generator=generator)]
        )

    widened, rows, depthwise = {}, torch.arange(0), False
    for key, tensor in old.items():
        shape = template[key].shape
        if tensor.ndim > 1:
            # The inputs must copy the same channels as a preceding depthwise convolution's outputs.
            after_depthwise = depthwise and len(rows) == shape[1]
            tensor = tensor[:, rows if after_depthwise else grown(tensor.shape[1], shape[1])]
            depthwise = tensor.ndim == 4 and shape[1] == 1 < shape[2]
        if tensor.ndim > 1 or (tensor.ndim and len(rows) != shape[0]):
            rows = grown(len(tensor), shape[0])
        widened[key] = tensor[rows] if tensor.ndim else tensor
    return widened


def inherit_weights(old: Supernet, new: Supernet, tensors: Tensors, seed: int) -> Tensors:
    """Convert `tensors`, a state dict of supernet `old`, into one for the pruned supernet `new`.

    Layers that are wider in `new` duplicate randomly chosen channels. The choice depends on `seed`,
    so use the same seed for the weights and for their optimizer moments.
    """
    generator, template = torch.Generator().manual_seed(seed), new.state_dict()
    inherited = {key: tensor for key, tensor in tensors.items() if ".leaving." not in key}
    old_edges = {key_in_cell: edges for key_in_cell, _, edges, _ in _candidates(old)}
    for key_in_cell, mode, edges, prefix in _candidates(new):
        old_tensors, shapes = _with_prefix(tensors, prefix), _with_prefix(template, prefix)
        pieces = [
            _widen(
                _edge_tensors(old_tensors, mode, old_edges[key_in_cell], i),
                _edge_tensors(shapes, mode, edges, i),
                generator,
            )
            for i in (edges[:1] if mode == "shared" else edges)
        ]
        if mode == "separate":
            inherited |= {
                f"{prefix}{i}.{name}": tensor
                for i, op in enumerate(pieces)
                for name, tensor in op.items()
            }
        else:
            for key, first in pieces[0].items():
                joined = mode == "joined"
                inherited[prefix + key] = torch.cat([op[key] for op in pieces]) if joined else first
    return inherited
