"""The training loss and the accuracy counts, as sums that ignore damaged images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from loaders.batches import DAMAGED


def summed_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(
        logits.float(), labels, ignore_index=DAMAGED, reduction="sum", label_smoothing=smoothing
    )


def training_loss(
    outputs: tuple[Tensor, Tensor | None], labels: Tensor, smoothing: float, auxiliary_weight: float
) -> Tensor:
    logits, auxiliary = outputs
    loss = summed_loss(logits, labels, smoothing)
    if auxiliary is not None:
        loss = loss + auxiliary_weight * summed_loss(auxiliary, labels, smoothing)
    return loss


def figures(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """The loss, top-1 hits, top-5 hits and images, with no wait for the device."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    sums = (loss.detach(), hits[:, 0].sum(), hits.sum(), (labels != DAMAGED).sum())
    return torch.stack([value.double() for value in sums])
