"""Launches the Triton kernels for BatchNorm, and for adding up a cell node's incoming edges."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.arena import FusedPass
from hvdarts.models.kernels.device import norms
from hvdarts.models.kernels.launching import FeatureMap
from hvdarts.models.kernels.tiles import MIN_TILE_ROWS

MAX_TERMS = 4  # The most terms that one launch sums, since each term takes registers.
# An edge's backward function: takes the gradient of its term, and returns that of its input.
Backward = Callable[[FeatureMap], FeatureMap]


class NodeTerm(NamedTuple):
    """An edge's output, together with the BatchNorm and drop-path still to be applied to it.

    The next kernel applies both as it reads the feature map, which saves a pass over memory.
    """

    y: FeatureMap
    norm: tuple[Tensor, ...] | None = None  # From `FusedPass.norm_buffers`.
    keep_mask: Tensor | None = None  # A drop-path factor for each image.


def add_terms(
    fused_pass: FusedPass, terms: Sequence[NodeTerm], out: FeatureMap, relu: bool = False
) -> FeatureMap:
    """Write the sum of `terms`, the outputs of a node's incoming edges, to `out`. Return `out`.

    Each edge's BatchNorm and drop-path are applied before the sum.
    """
    if len(terms) > MAX_TERMS:
        terms = [
            NodeTerm(add_terms(fused_pass, terms[MAX_TERMS - 1 :], out.new())),
            *terms[: MAX_TERMS - 1],
        ]
    constants = {"C": out.channels, "N": len(terms), "RELU": relu}
    fused_pass.launch(norms.node_forward, out, (out, tuple(terms)), (out.area,), [out], **constants)
    return out


def sum_terms(fused_pass: FusedPass, terms: Sequence[NodeTerm]) -> FeatureMap:
    """Return the sum of `terms`, the outputs of the edges that lead into a cell's node.

    Each edge's BatchNorm and drop-path are applied before the sum.
    """
    y, norm, keep_mask = terms[0]
    if len(terms) == 1 and norm is None and keep_mask is None:
        return y
    return add_terms(fused_pass, terms, y.new())


def add_gradients(
    fused_pass: FusedPass, parts: list[FeatureMap], terms: Sequence[NodeTerm], relu: bool = False
) -> FeatureMap:
    """Return the sum of `parts`, the gradients that flow back into one node of a cell.

    Also accumulate the weight and bias gradients of any BatchNorms on the node's incoming edges.
    `terms` holds the outputs of those edges.
    """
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
    """Allocate two buffers for the partial BatchNorm statistics of the feature map `y`.

    Return [means, sums of squared deviations]. Each buffer has one row per group of pixels, which a
    Triton kernel fills in later.
    """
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
    """Compute the scale and shift of the BatchNorm `layer` for its input `y`.

    `moments` holds the statistics of each group of `rows_each` pixels. Return `y` with the scale,
    the shift and the drop-path factors `keep_mask` attached, for the next kernel to apply.
    """
    fused_pass.normalised_rows[layer] = y.rows
    filled = FeatureMap(moments[0].pixels[:, :, : math.ceil(y.rows / rows_each)])
    operands = (tuple(moments), fused_pass.weights(layer), fused_pass.norm_buffers(layer))
    fused_pass.launch(norms.finish_norm, filled, operands, (y.rows, rows_each), [y], C=y.channels)
    return NodeTerm(y, fused_pass.norm_buffers(layer), keep_mask)


def norm_backward(
    fused_pass: FusedPass, g: FeatureMap, term: NodeTerm, dy: FeatureMap, relu: bool = False
) -> FeatureMap:
    """Backpropagate the gradient `g` through an edge's drop-path and BatchNorm.

    `term` holds the BatchNorm's input and statistics. The input's gradient is written to `dy`,
    which is returned. Call `add_gradients` first: it computes the BatchNorm's weight and bias
    gradients, which this function reads.
    """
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
    """Compute the batch statistics of `y` for the BatchNorm `layer`, without normalising `y` yet.

    Return (output, backward function). The output bundles `y` with its statistics and the drop-path
    factors `keep_mask`. The next kernel that reads `y` applies both.
    """
    # Only pools and the stems need this. The fused convolutions store their statistics themselves.
    moments = new_moments(y)
    launch = fused_pass.launch(norms.moments, y, (y, tuple(moments)), (), moments, C=y.channels)
    term = finish_norm(fused_pass, y, layer, moments, launch.rows_per_program(), keep_mask)
    return term, lambda g: norm_backward(fused_pass, g, term, y.new(), relu)
