"""Forward and backward for one batch, with only the gradients that are wanted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.nas.supernet.network import Supernet


class Wanted(Flag):
    WEIGHTS = auto()
    ARCHITECTURE = auto()
    BOTH = WEIGHTS | ARCHITECTURE


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Leaving them out of `autograd.grad` is not enough: our own backwards would not know."""
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def run_pass(
    supernet: Supernet,
    mixing: nn.Parameter,
    wanted: Wanted,
    images: Tensor,
    labels: Tensor,
    factor: Tensor,
    *,
    running: list[list[list[bool]]] | None = None,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    summed_loss: Callable[[Tensor, Tensor], Tensor] = partial(F.cross_entropy, reduction="sum"),
) -> tuple[Tensor, Tensor]:
    """Add the gradient of `factor` × the summed loss to each wanted `.grad`, which must exist.

    The architecture's goes as far as `mixing`.
    Returns the summed loss and the logits. The host never waits, so a CUDA graph can hold it.
    """
    weights = [parameter for parameter in supernet.parameters() if parameter.requires_grad]
    chosen: list[Any] = []
    others: list[nn.Parameter] = []
    for kind, own in ((Wanted.WEIGHTS, weights), (Wanted.ARCHITECTURE, [mixing])):
        (chosen if kind in wanted else others).extend(own)
    with _frozen(others):
        with autocast():
            logits = supernet(images, mixing, running)
        loss = summed_loss(logits.to(mixing.dtype), labels)
        if loss.requires_grad:  # It does not where α's pass runs no candidate.
            gradients = torch.autograd.grad(loss * factor, chosen, allow_unused=True)
            pairs = [(x.grad, g) for x, g in zip(chosen, gradients, strict=True) if g is not None]
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)))
    return loss.detach(), logits.detach()
