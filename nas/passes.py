"""Forward and backward for one batch, with only the gradients that are wanted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas.architecture import Architecture
from nas.supernet.network import Supernet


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
    architecture: Architecture,
    wanted: Wanted,
    images: Tensor,
    labels: Tensor,
    factor: Tensor,
    *,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    summed_loss: Callable[[Tensor, Tensor], Tensor] = partial(F.cross_entropy, reduction="sum"),
) -> tuple[Tensor, Tensor]:
    """Add the gradient of `factor` × the summed loss to each wanted `.grad`, which must exist.

    Returns the summed loss and the logits. The host never waits, so a CUDA graph can hold it.
    """
    chosen: list[Any] = []
    others: list[nn.Parameter] = []
    for kind, module in ((Wanted.WEIGHTS, supernet), (Wanted.ARCHITECTURE, architecture)):
        learnable = (parameter for parameter in module.parameters() if parameter.requires_grad)
        (chosen if kind in wanted else others).extend(learnable)
    with _frozen(others):
        mixing = architecture()
        with autocast():
            logits = supernet(images, mixing)
        loss = summed_loss(logits.to(mixing.dtype), labels)
        gradients = torch.autograd.grad(loss * factor, chosen, materialize_grads=True)
    torch._foreach_add_([parameter.grad for parameter in chosen], gradients)
    return loss.detach(), logits.detach()
