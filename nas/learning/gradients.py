"""Computes DARTS's first-order and second-order gradients of the validation loss with respect to α.

"Validation" is the papers' word for the held-out part of the training set, on which the weights are
never trained.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from hvdarts.models.ops.seeding import python_and_numpy_seeded
from hvdarts.nas.learning.backward import GradientTarget

FINITE_DIFFERENCE_RADIUS = (
    0.01  # How far the finite difference moves the weights: ε‖v‖ in the DARTS paper.
)


class FlatGradients(NamedTuple):
    """The gradients of the weights and of the architecture parameters, each as one flat vector.

    The vectors may be reused buffers, which the next backward pass overwrites. If a pass computed
    only one of the two gradients, the other vector is meaningless.
    """

    weights: Tensor
    architecture: Tensor


# Runs this rank's micro-batches of one batch, and returns the gradients of the mean loss.
GradientFn = Callable[[GradientTarget], FlatGradients]
AverageFn = Callable[[Tensor], Tensor]  # Averages a tensor over the ranks, possibly in place.


class VirtualStep(NamedTuple):
    """The SGD settings and momentum with which second-order DARTS simulates one weight update."""

    lr: float
    momentum: float
    weight_decay: float
    velocity: Tensor | None  # The flat momentum buffer; None before the first step.


def first_order(validation: GradientFn, average: AverageFn) -> Tensor:
    """Return the first-order gradient ∇α L_val(w, α), averaged over the ranks."""
    return average(validation(GradientTarget.ARCHITECTURE).architecture.clone())


@torch.no_grad()
def _virtual_weights(weights: Tensor, gradient: Tensor, step: VirtualStep) -> Tensor:
    """Return the weights as they would be after one SGD step with `gradient`."""
    direction = gradient + step.weight_decay * weights
    if step.velocity is not None:
        direction += step.momentum * step.velocity
    return weights - step.lr * direction


@contextmanager
def _restoring(*tensors: Tensor) -> Iterator[None]:
    """Restore the values of `tensors` when the block ends."""
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)


def second_order(
    training: GradientFn,
    validation: GradientFn,
    average: AverageFn,
    weights: Tensor,  # The supernet's weights as a flat vector, changed and then restored.
    statistics: Sequence[Tensor],  # BatchNorm's, which the validation pass must leave unchanged.
    step: VirtualStep,
) -> Tensor:
    """Return DARTS's second-order gradient ∇α L_val(w′, α), averaged over the ranks.

    w′ is the supernet's weights after one simulated SGD step. The functions `training` and
    `validation` compute gradients on a training batch and a held-out batch.
    """
    # The simulated step does not clip the gradient.
    virtual_weights = _virtual_weights(
        weights, average(training(GradientTarget.WEIGHTS).weights), step
    )
    with _restoring(weights, *statistics):
        weights.copy_(virtual_weights)
        v, direct = (gradient.clone() for gradient in validation(GradientTarget.BOTH))
    v = average(v)
    epsilon = FINITE_DIFFERENCE_RADIUS / v.norm().clamp(min=1e-12)

    seed = random.getrandbits(63)

    # `training` must compute α's gradient in fp32, because the finite difference that approximates
    # the Hessian term is too small for fp16 or bf16.
    def gradient_at(distance: Tensor) -> Tensor:
        with _restoring(weights), python_and_numpy_seeded(seed):
            weights.add_(distance * v)
            return training(GradientTarget.ARCHITECTURE).architecture.clone()

    # A stochastic candidate must get the same random numbers on both sides of the difference.
    with torch.random.fork_rng([weights.device] if weights.is_cuda else []):
        above = gradient_at(epsilon)
    below = gradient_at(-epsilon)
    return average(direct - step.lr * (above - below) / (2 * epsilon.to(direct.device)))
