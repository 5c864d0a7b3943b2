"""Forward and backward for one batch."""

import numpy as np
import torch
from torch import Tensor

from exchange.base import Exchange
from loaders.augment import Augmenter
from loaders.batches import Batch
from models.networks import Network
from training.loss import figures, training_loss
from training.options import Options
from training.schedules import drop_path_rate
from utils.draws import Purpose, derive_seed, uniform

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def drop_path_factors(
    seed: int, epoch: int, indices: np.ndarray, edges: int, rate: float
) -> Tensor:
    """Edges × samples: 0 where a path is dropped, 1 / (1 - rate) where it is kept."""
    kept = rate <= uniform((seed, Purpose.DROP_PATH, epoch), indices, edges).T
    return torch.from_numpy(np.ascontiguousarray(kept / (1 - rate), np.float32))


class Passes:
    """Calling it adds a batch's gradient to the flat one, and returns the batch's `figures`."""

    def __init__(
        self, network: Network, exchange: Exchange, augmenter: Augmenter, options: Options
    ) -> None:
        self.network, self.exchange, self.augmenter = network, exchange, augmenter
        self.options = options
        self.device = exchange.flat.weights.device
        self.dtype = DTYPES[options.precision]

    def __call__(self, batch: Batch, indices: np.ndarray, epoch: int, weight: float) -> Tensor:
        """`weight` is each image's share of this rank's loss."""
        options, keep = self.options, None
        if self.network.edges and (rate := drop_path_rate(options, epoch)):
            keep = drop_path_factors(options.seed, epoch, indices, self.network.edges, rate)
            keep = keep.to(self.device, non_blocking=True)
        if self.network.spec.cells is None:
            # torchvision's dropout draws from the global generator.
            torch.manual_seed(derive_seed(options.seed, Purpose.DROPOUT, epoch, int(indices[0])))
        loss, logits = self.forward(self.augmenter(batch.images, batch.plans), batch.labels, keep)
        self.exchange.scaler.scale(loss * weight).backward()
        return figures(loss, logits, batch.labels)

    def forward(self, images: Tensor, labels: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.network(images, keep)
        options = self.options
        loss = training_loss(outputs, labels, options.label_smooth, options.auxiliary_weight)
        return loss, outputs[0].detach()
