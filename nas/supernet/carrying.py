"""A supernet's tensors, carried over to the next stage's: fewer candidates, perhaps wider ones.

A candidate grows by copies of channels that are drawn at random, with nothing rescaled.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hvdarts.nas.supernet.network import Supernet

Tensors = dict[str, Tensor]
Place = tuple[int, int, str]  # A cell, one of its states, and a candidate's column.


def _candidates(supernet: Supernet) -> Iterator[tuple[Place, str, list[int], str]]:
    """Each one's place, the way in which it runs, its edges, and the prefix of its keys."""
    for i, cell in enumerate(supernet.cells):
        for state, edges in enumerate(cell.leaving):
            for way in ("joined", "shared", "separate"):
                for key in getattr(edges, way):
                    prefix = f"cells.{i}.leaving.{state}.{way}.{key}."
                    yield (i, state, key), way, edges.candidates[key].edges, prefix


def _below(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    return {key[len(prefix) :]: x for key, x in tensors.items() if key.startswith(prefix)}


def _of_edge(own: Tensors, way: str, edges: list[int], edge: int) -> Tensors:
    if way == "joined":
        return {key: x.chunk(len(edges))[edges.index(edge)] for key, x in own.items()}
    return _below(own, f"{edges.index(edge)}.") if way == "separate" else own


def _widened(old: Tensors, like: Tensors, draws: torch.Generator) -> Tensors:
    """A layer's tensors follow its outputs, and a BatchNorm those of the layer before it.

    The convolution after a depthwise one takes that one's channels as its inputs.
    """

    def grown(size: int, to: int) -> Tensor:
        return torch.cat([torch.arange(size), torch.randint(size, (to - size,), generator=draws)])

    found, rows, depthwise = {}, torch.arange(0), False
    for key, x in old.items():
        shape = like[key].shape
        if x.ndim > 1:
            follows = depthwise and len(rows) == shape[1]
            x = x[:, rows if follows else grown(x.shape[1], shape[1])]
            depthwise = x.ndim == 4 and shape[1] == 1 < shape[2]
        if x.ndim > 1 or (x.ndim and len(rows) != shape[0]):
            rows = grown(len(x), shape[0])
        found[key] = x[rows] if x.ndim else x
    return found


def carried(old: Supernet, new: Supernet, tensors: Tensors, seed: int) -> Tensors:
    """`tensors` are laid out as `old`'s state dict. One `seed` always copies the same channels."""
    draws, like = torch.Generator().manual_seed(seed), new.state_dict()
    found = {key: x for key, x in tensors.items() if ".leaving." not in key}
    before = {place: rest for place, *rest in _candidates(old)}
    for place, way, edges, prefix in _candidates(new):
        _, old_edges, _ = before[place]
        own, shapes = _below(tensors, prefix), _below(like, prefix)
        pieces = [
            _widened(_of_edge(own, way, old_edges, i), _of_edge(shapes, way, edges, i), draws)  # type: ignore[arg-type]
            for i in (edges[:1] if way == "shared" else edges)
        ]
        if way == "separate":
            found |= {f"{prefix}{i}.{k}": x for i, op in enumerate(pieces) for k, x in op.items()}
        else:
            for key, first in pieces[0].items():
                joined = way == "joined"
                found[prefix + key] = torch.cat([op[key] for op in pieces]) if joined else first
    return found
