"""Muon (Jordan et al. 2024), which updates each weight matrix by its orthogonalised momentum.

A network has hundreds of small matrices but few shapes. The matrices of one shape lie side by side
in the flat weights, so they are updated together, in place and without waiting for the device.
"""

import math

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork

MOMENTUM = 0.8
# The quintic Newton–Schulz iteration of Muon's authors. It brings singular values close to 1.
NEWTON_SCHULZ_STEPS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.775, 2.0315
# A matrix whose rows have a lower norm, such as one that starts at zero, may grow up to this norm.
MIN_ROW_NORM = 0.1


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return a stack of matrices with the same singular vectors, and singular values near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices) / (_norms(matrices) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=LINEAR)
    return x.mT if is_tall else x


def muon_step(
    flat: FlatNetwork, weights: Tensor, gradient: Tensor, momentum: Tensor, lr: float
) -> None:
    """Update `weights`, which is the part of the flat weights that holds the matrices.

    `gradient` and `momentum` are the same part of theirs, and `momentum` includes this gradient.
    A step moves a matrix by about `lr` times its norm. The norm is then restored, which takes the
    place of weight decay.
    """
    directions = flat.matrix_stacks(gradient.add(momentum, alpha=MOMENTUM))  # As in Nesterov's SGD.
    for matrices, direction in zip(flat.matrix_stacks(weights), directions, strict=True):
        _, rows, columns = matrices.shape
        norms = _norms(matrices)
        radius = norms.clamp_min(MIN_ROW_NORM * math.sqrt(rows))
        matrices.addcmul_(orthogonalise(direction), radius, value=-lr / min(rows, columns) ** 0.5)
        new_norms = _norms(matrices)
        matrices.mul_(new_norms.clamp(norms, radius) / new_norms.clamp_min(1e-30))
