"""Runs the supernet forward and backward on a micro-batch, computing only the gradients needed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.nas.supernet.network import Supernet


class GradientTarget(Flag):
    """Selects the gradients that a backward pass computes: of the weights, of α, or both."""

    WEIGHTS = auto()
    ARCHITECTURE = auto()
    BOTH = WEIGHTS | ARCHITECTURE


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Turn off `requires_grad` for `parameters` inside the block, to skip their gradients."""
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def forward_backward(
    supernet: Supernet,
    mixing: nn.Parameter,
    target: GradientTarget,
    images: Tensor,
    labels: Tensor,
    factor: Tensor,
    *,
    active: list[list[list[bool]]] | None = None,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    summed_loss: Callable[[Tensor, Tensor], Tensor] = partial(F.cross_entropy, reduction="sum"),
) -> tuple[Tensor, Tensor]:
    """Run forward and backward on one micro-batch, and return the summed loss and the logits.

    `target` selects which tensors get gradients: the supernet's weights, the operations' `mixing`
    weights, or both. The loss is multiplied by `factor` for the backward pass, and the gradients
    are added to existing `.grad` tensors. A CUDA graph can capture this call.
    """
    weights = [parameter for parameter in supernet.parameters() if parameter.requires_grad]
    trained: list[Any] = []
    frozen: list[nn.Parameter] = []
    for part, parameters in (
        (GradientTarget.WEIGHTS, weights),
        (GradientTarget.ARCHITECTURE, [mixing]),
    ):
        if part in target:
            trained += parameters
        else:
            frozen += parameters
    # Leaving parameters out of `autograd.grad` is not enough, since our custom backward functions
    # would still compute their gradients.
    with _frozen(frozen):
        with autocast():
            logits = supernet(images, mixing, active)
        loss = summed_loss(logits.to(mixing.dtype), labels)
        if loss.requires_grad:  # False in an architecture step in which no candidate ran.
            gradients = torch.autograd.grad(loss * factor, trained, allow_unused=True)
            pairs = [
                (leaf.grad, g) for leaf, g in zip(trained, gradients, strict=True) if g is not None
            ]
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)))
    return loss.detach(), logits.detach()
