"""The two gradients of the validation loss with respect to the architecture.

"Validation" is the papers' word for the part of the training set that the weights never see.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from hvdarts.nas.learning.passes import Wanted

RADIUS = 0.01  # Of the finite difference: ε‖v‖.


class Gradients(NamedTuple):
    """Flat vectors. One that was not wanted may hold anything; the next call may overwrite both."""

    weights: Tensor
    architecture: Tensor


# Runs all of this rank's passes over one batch, and gives the gradients of its mean loss.
Passes = Callable[[Wanted], Gradients]
Average = Callable[[Tensor], Tensor]  # The mean over the ranks. It may work in place.


class VirtualStep(NamedTuple):
    """The state of the weights' SGD."""

    rate: float
    momentum: float
    weight_decay: float
    velocity: Tensor | None  # The flat momentum buffer; None before the first step.


def first_order(validation: Passes, average: Average) -> Tensor:
    """∇α L_val(w, α), the same on every rank."""
    return average(validation(Wanted.ARCHITECTURE).architecture.clone())


@torch.no_grad()
def _virtual_weights(weights: Tensor, gradient: Tensor, step: VirtualStep) -> Tensor:
    direction = gradient + step.weight_decay * weights
    if step.velocity is not None:
        direction += step.momentum * step.velocity
    return weights - step.rate * direction


@contextmanager
def _restoring(*tensors: Tensor) -> Iterator[None]:
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)


def second_order(
    training: Passes,
    validation: Passes,
    average: Average,
    weights: Tensor,
    statistics: Sequence[Tensor],
    step: VirtualStep,
) -> Tensor:
    """∇α L_val(w′, α), where w′ is one unclipped step ahead of w; the same on every rank.

    `weights` is the flat vector that the passes read, and ends as it began. The running
    `statistics` keep the three passes over the training batch, and not the one at w′.
    The finite difference is far below what fp16 and bf16 resolve, so its passes need fp32.
    """
    ahead = _virtual_weights(weights, average(training(Wanted.WEIGHTS).weights), step)
    with _restoring(weights, *statistics):
        weights.copy_(ahead)
        v, direct = (gradient.clone() for gradient in validation(Wanted.BOTH))
    v = average(v)
    epsilon = RADIUS / v.norm().clamp(min=1e-12)

    def at(distance: Tensor) -> Tensor:
        with _restoring(weights):
            weights.add_(distance * v)
            return training(Wanted.ARCHITECTURE).architecture.clone()

    # A candidate that draws at random must draw the same on both sides of the difference.
    with torch.random.fork_rng([weights.device] if weights.is_cuda else []):
        above = at(epsilon)
    below = at(-epsilon)
    return average(direct - step.rate * (above - below) / (2 * epsilon.to(direct.device)))
