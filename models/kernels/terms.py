"""The launches for BatchNorm and for a node's sum, forward and backward."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.arena import Pass
from hvdarts.models.kernels.device import norms
from hvdarts.models.kernels.launching import Map
from hvdarts.models.kernels.tiles import FEWEST_ROWS

MOST_TERMS = 4  # In one launch, since each takes registers.
Back = Callable[[Map], Map]  # From the gradient of a term to that of the edge's input.


class Term(NamedTuple):
    """A map that has yet to pass its BatchNorm and drop-path. Whoever reads it applies them."""

    y: Map
    norm: tuple[Tensor, ...] | None = None
    keep: Tensor | None = None


def add_terms(run: Pass, terms: Sequence[Term], out: Map, relu: bool = False) -> Map:
    if len(terms) > MOST_TERMS:
        terms = [Term(add_terms(run, terms[MOST_TERMS - 1 :], out.new())), *terms[: MOST_TERMS - 1]]
    fixed = {"C": out.channels, "N": len(terms), "RELU": relu}
    run.launch(norms.node_forward, out, (out, tuple(terms)), (out.area,), [out], **fixed)
    return out


def sum_of(run: Pass, terms: Sequence[Term]) -> Map:
    """Return the sum of the terms. A single plain map needs no launch."""
    y, norm, keep = terms[0]
    if len(terms) == 1 and norm is None and keep is None:
        return y
    return add_terms(run, terms, y.new())


def add_gradients(run: Pass, parts: list[Map], terms: Sequence[Term], relu: bool = False) -> Map:
    """Add up the parts of a node's gradient, and the sums that its terms' BatchNorms need."""
    with_norm = [term for term in terms if term.norm]
    while len(parts) > 1 or with_norm:
        now, parts = tuple(parts[: 2 * MOST_TERMS]), parts[2 * MOST_TERMS :]
        own = () if parts else tuple(with_norm[:MOST_TERMS])
        total = now[0].new() if len(now) > 1 else Map(now[0].pixels)
        operands = (total if len(now) > 1 else None, now, own or None)
        fixed = {"C": total.channels, "N": len(own), "RELU": relu}
        run.launch(norms.node_backward, total, operands, (total.area,), [total], **fixed)
        parts, with_norm = [total, *parts], with_norm[len(own) :]
    return parts[0]


def new_moments(y: Map) -> list[Map]:
    """Allocate room for the means and the squares of each program that handles a part of `y`."""
    shape = (1, 1, math.ceil(y.rows / FEWEST_ROWS), y.channels)
    return [Map(y.pixels.new_empty(shape, dtype=torch.float32)) for _ in range(2)]


def finish_norm(
    run: Pass, y: Map, layer: nn.Module, moments: Sequence[Map], each: int, keep: Tensor | None
) -> Term:
    """Compute a BatchNorm's scale and shift, from the moments of every `each` rows of `y`."""
    run.normalised_rows[layer] = y.rows
    filled = Map(moments[0].pixels[:, :, : math.ceil(y.rows / each)])
    operands = (tuple(moments), run.weights(layer), run.norm(layer))
    run.launch(norms.finish_norm, filled, operands, (y.rows, each), [y], C=y.channels)
    return Term(y, run.norm(layer), keep)


def norm_backward(run: Pass, g: Map, term: Term, dy: Map, relu: bool = False) -> Map:
    """Write the gradient of `term.y` into `dy`. `g` must come from `add_gradients`."""
    run.launch(norms.norm_backward, dy, (g, term, dy), (dy.area,), [dy], C=dy.channels, RELU=relu)
    return dy


def normed(
    run: Pass, y: Map, layer: nn.Module, keep: Tensor | None, relu: bool = False
) -> tuple[Term, Back]:
    """Apply a BatchNorm after a layer that does not store the moments of its result."""
    moments = new_moments(y)
    launch = run.launch(norms.moments, y, (y, tuple(moments)), (), moments, C=y.channels)
    term = finish_norm(run, y, layer, moments, launch.rows_per_program(), keep)
    return term, lambda g: norm_backward(run, g, term, y.new(), relu)
