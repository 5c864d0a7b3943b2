"""Weight inheritance: copies a supernet's tensors into the next stage's supernet.

The next supernet has fewer candidates, which may be wider. A candidate is widened with copies of
randomly chosen channels, and nothing is rescaled.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hvdarts.nas.supernet.network import Supernet

Tensors = dict[str, Tensor]
CandidateKey = tuple[int, int, str]  # A cell's index, one of its states, and a candidate's column.


def _candidates(supernet: Supernet) -> Iterator[tuple[CandidateKey, str, list[int], str]]:
    """Yield each candidate's location, mode, edges and state-dict prefix.

    The mode is "joined", "shared" or "separate", as `MixedEdges` describes.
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
    """Return one edge's part of a candidate's tensors, given all `edges` with that candidate."""
    if mode == "joined":
        return {key: tensor.chunk(len(edges))[edges.index(edge)] for key, tensor in tensors.items()}
    return _with_prefix(tensors, f"{edges.index(edge)}.") if mode == "separate" else tensors


def _widen(old: Tensors, template: Tensors, generator: torch.Generator) -> Tensors:
    """Widen one candidate's tensors to the shapes in `template`, by copying random channels.

    A layer's bias and the BatchNorm after it copy the same channels as the layer's outputs. The
    convolution after a depthwise one copies the same channels for its inputs.
    """

    def grown(size: int, to: int) -> Tensor:
        return torch.cat(
            [torch.arange(size), torch.randint(size, (to - size,), generator=generator)]
        )

    widened, rows, depthwise = {}, torch.arange(0), False
    for key, tensor in old.items():
        shape = template[key].shape
        if tensor.ndim > 1:
            after_depthwise = depthwise and len(rows) == shape[1]
            tensor = tensor[:, rows if after_depthwise else grown(tensor.shape[1], shape[1])]
            depthwise = tensor.ndim == 4 and shape[1] == 1 < shape[2]
        if tensor.ndim > 1 or (tensor.ndim and len(rows) != shape[0]):
            rows = grown(len(tensor), shape[0])
        widened[key] = tensor[rows] if tensor.ndim else tensor
    return widened


def inherit_weights(old: Supernet, new: Supernet, tensors: Tensors, seed: int) -> Tensors:
    """Convert `tensors` from the layout of supernet `old`'s state dict to that of `new`.

    The same `seed` always copies the same channels, so weights and optimizer moments stay aligned.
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
