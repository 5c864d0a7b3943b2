"""The training loss and the accuracy counts, as sums that ignore damaged images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hvdarts.loaders.batches.worker import DAMAGED

Outputs = tuple[Tensor, Tensor | None]  # The logits, and the auxiliary head's.


def summed_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(
        logits, labels, ignore_index=DAMAGED, reduction="sum", label_smoothing=smoothing
    )


@dataclass(frozen=True)
class SmoothedCrossEntropy:
    """The training loss. Its fields are the options of the same names."""

    label_smooth: float
    auxiliary_weight: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, outputs: Outputs, labels: Tensor, own_share: Tensor) -> Tensor:
        """A mixed image has `own_share` of its own label; the rest is the opposite image's."""
        loss = self.unmixed(outputs, labels)
        if self.mixup or self.cutmix:
            loss = torch.lerp(self.unmixed(outputs, labels.flip(0)), loss, own_share)
        return loss

    def unmixed(self, outputs: Outputs, labels: Tensor) -> Tensor:
        logits, auxiliary = outputs
        loss = summed_loss(logits, labels, self.label_smooth)
        if auxiliary is not None:
            loss = loss + self.auxiliary_weight * summed_loss(auxiliary, labels, self.label_smooth)
        return loss


def figures(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """The loss, top-1 hits, top-5 hits and images, with no wait for the device."""
    hits = logits.detach().topk(min(5, logits.shape[1])).indices == labels[:, None]
    sums = (loss.detach(), hits[:, 0].sum(), hits.sum(), (labels != DAMAGED).sum())
    return torch.stack([value.double() for value in sums])
