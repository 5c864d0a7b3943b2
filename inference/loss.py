"""Computes a batch's summed loss and its top-1 and top-5 hits, ignoring unreadable images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hvdarts.loaders.batches.worker import DAMAGED_LABEL

# The main logits, and the auxiliary head's logits if any.
NetworkOutputs = tuple[Tensor, Tensor | None]


def summed_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the cross-entropy summed over the batch, in at least fp32.

    Images that could not be read have the label `DAMAGED_LABEL`, and are ignored.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(
        logits, labels, ignore_index=DAMAGED_LABEL, reduction="sum", label_smoothing=smoothing
    )


@dataclass(frozen=True)
class SmoothedCrossEntropy:
    """The training loss: label-smoothed cross-entropy, with an optional auxiliary-head term.

    It supports Mixup and CutMix. Each field holds the command-line option of the same name.
    """

    label_smooth: float
    auxiliary_weight: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, outputs: NetworkOutputs, labels: Tensor, label_weight: Tensor) -> Tensor:
        """Return the cross-entropy of the main and auxiliary heads, summed over the batch.

        Mixup and CutMix blend each image with a partner, taken from the batch in reverse order. The
        image's own label then has the weight `label_weight`, and its partner's label has the weight
        `1 - label_weight`.
        """
        loss = self.without_mixing(outputs, labels)
        if self.mixup or self.cutmix:
            loss = torch.lerp(self.without_mixing(outputs, labels.flip(0)), loss, label_weight)
        return loss

    def without_mixing(self, outputs: NetworkOutputs, labels: Tensor) -> Tensor:
        """Return the summed loss of the main and auxiliary heads, without Mixup or CutMix."""
        logits, auxiliary = outputs
        loss = summed_loss(logits, labels, self.label_smooth)
        if auxiliary is not None:
            loss = loss + self.auxiliary_weight * summed_loss(auxiliary, labels, self.label_smooth)
        return loss


def top_predictions(logits: Tensor) -> Tensor:
    """Return each image's five most likely classes, best first.

    Every metric uses this function, so that all of them break ties in the same way.
    """
    return logits.detach().topk(min(5, logits.shape[1])).indices


def batch_metrics(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Return a batch's loss, top-1 hits, top-5 hits and image count as one float64 tensor.

    This does not synchronise with the device.
    """
    hits = top_predictions(logits) == labels[:, None]
    sums = (loss.detach(), hits[:, 0].sum(), hits.sum(), (labels != DAMAGED_LABEL).sum())
    return torch.stack([value.double() for value in sums])
