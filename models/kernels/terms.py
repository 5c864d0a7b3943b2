"""The launches for BatchNorm and for a node's sum, forward and backward."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.arena import FusedPass
from hvdarts.models.kernels.device import norms
from hvdarts.models.kernels.launching import FeatureMap
from hvdarts.models.kernels.tiles import MIN_TILE_ROWS

MAX_TERMS = 4  # In one launch, since each takes registers.
Backward = Callable[
    [FeatureMap], FeatureMap
]  # From the gradient of a term to that of the edge's input.


class NodeTerm(NamedTuple):
    """A map that has yet to pass its BatchNorm and drop-path. Whoever reads it applies them."""

    y: FeatureMap
    norm: tuple[Tensor, ...] | None = None
    keep_mask: Tensor | None = None


def add_terms(
    fused_pass: FusedPass, terms: Sequence[NodeTerm], out: FeatureMap, relu: bool = False
) -> FeatureMap:
    if len(terms) > MAX_TERMS:
        terms = [
            NodeTerm(add_terms(fused_pass, terms[MAX_TERMS - 1 :], out.new())),
            *terms[: MAX_TERMS - 1],
        ]
    constants = {"C": out.channels, "N": len(terms), "RELU": relu}
    fused_pass.launch(norms.node_forward, out, (out, tuple(terms)), (out.area,), [out], **constants)
    return out


def sum_terms(fused_pass: FusedPass, terms: Sequence[NodeTerm]) -> FeatureMap:
    """Return the sum of the terms. A single plain map needs no launch."""
    y, norm, keep_mask = terms[0]
    if len(terms) == 1 and norm is None and keep_mask is None:
        return y
    return add_terms(fused_pass, terms, y.new())


def add_gradients(
    fused_pass: FusedPass, parts: list[FeatureMap], terms: Sequence[NodeTerm], relu: bool = False
) -> FeatureMap:
    """Add up the parts of a node's gradient, and the sums that its terms' BatchNorms need."""
    with_norm = [term for term in terms if term.norm]
    while len(parts) > 1 or with_norm:
        summed, parts = tuple(parts[: 2 * MAX_TERMS]), parts[2 * MAX_TERMS :]
        norm_terms = () if parts else tuple(with_norm[:MAX_TERMS])
        total = summed[0].new() if len(summed) > 1 else FeatureMap(summed[0].pixels)
        operands = (total if len(summed) > 1 else None, summed, norm_terms or None)
        constants = {"C": total.channels, "N": len(norm_terms), "RELU": relu}
        fused_pass.launch(norms.node_backward, total, operands, (total.area,), [total], **constants)
        parts, with_norm = [total, *parts], with_norm[len(norm_terms) :]
    return parts[0]


def new_moments(y: FeatureMap) -> list[FeatureMap]:
    """Allocate room for the means and the squares of each program that handles a part of `y`."""
    shape = (1, 1, math.ceil(y.rows / MIN_TILE_ROWS), y.channels)
    return [FeatureMap(y.pixels.new_empty(shape, dtype=torch.float32)) for _ in range(2)]


def finish_norm(
    fused_pass: FusedPass,
    y: FeatureMap,
    layer: nn.Module,
    moments: Sequence[FeatureMap],
    rows_each: int,
    keep_mask: Tensor | None,
) -> NodeTerm:
    """Compute a BatchNorm's scale and shift, from the moments of every `each` rows of `y`."""
    fused_pass.normalised_rows[layer] = y.rows
    filled = FeatureMap(moments[0].pixels[:, :, : math.ceil(y.rows / rows_each)])
    operands = (tuple(moments), fused_pass.weights(layer), fused_pass.norm_buffers(layer))
    fused_pass.launch(norms.finish_norm, filled, operands, (y.rows, rows_each), [y], C=y.channels)
    return NodeTerm(y, fused_pass.norm_buffers(layer), keep_mask)


def norm_backward(
    fused_pass: FusedPass, g: FeatureMap, term: NodeTerm, dy: FeatureMap, relu: bool = False
) -> FeatureMap:
    """Write the gradient of `term.y` into `dy`. `g` must come from `add_gradients`."""
    fused_pass.launch(
        norms.norm_backward, dy, (g, term, dy), (dy.area,), [dy], C=dy.channels, RELU=relu
    )
    return dy


def batch_norm(
    fused_pass: FusedPass,
    y: FeatureMap,
    layer: nn.Module,
    keep_mask: Tensor | None,
    relu: bool = False,
) -> tuple[NodeTerm, Backward]:
    """Apply a BatchNorm after a layer that does not store the moments of its result."""
    moments = new_moments(y)
    launch = fused_pass.launch(norms.moments, y, (y, tuple(moments)), (), moments, C=y.channels)
    term = finish_norm(fused_pass, y, layer, moments, launch.rows_per_program(), keep_mask)
    return term, lambda g: norm_backward(fused_pass, g, term, y.new(), relu)
