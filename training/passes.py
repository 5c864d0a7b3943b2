"""Forward and backward for one batch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exchange.base import Exchange
from loaders.augment import Augmenter
from loaders.batches import Batch
from loaders.mixing import mix
from models.networks import Network
from training.graphs import Graphed, Pass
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
        self,
        network: Network,
        exchange: Exchange,
        augmenter: Augmenter,
        options: Options,
        usual_sizes: list[int],
    ) -> None:
        self.usual_sizes = usual_sizes
        self.network, self.exchange, self.augmenter = network, exchange, augmenter
        self.options, self.flat = options, exchange.flat
        self.device, self.dtype = self.flat.weights.device, DTYPES[options.precision]
        self.warnings: list[str] = []  # For the loop to show.
        self._gradients = self.flat.views(self.flat.gradient)
        self._compiled: Callable[..., Any] | None = None
        self.learn: Pass = self._learn
        network.recompute = options.grad_checkpointing
        if options.grad_checkpointing and network.spec.cells is None:
            self.warnings.append("--grad-checkpointing applies only to cells; going on without.")
        if options.compile:
            self._compiled = torch.compile(network, dynamic=False)
        if options.cuda_graphs and self.device.type == "cuda":
            self.learn = Graphed(self._learn, self.warnings.append)
        elif options.cuda_graphs:
            self.warnings.append("--cuda-graphs needs a GPU; going on without.")

    def __call__(self, batch: Batch, indices: np.ndarray, epoch: int, weight: float) -> Tensor:
        """`weight` is each image's share of this rank's loss."""
        options, keep = self.options, None
        if self.network.edges and (rate := drop_path_rate(options, epoch)):
            keep = drop_path_factors(options.seed, epoch, indices, self.network.edges, rate)
            keep = keep.to(self.device, non_blocking=True)
        if self.network.spec.cells is None:
            # torchvision's dropout draws from the global generator.
            torch.manual_seed(derive_seed(options.seed, Purpose.DROPOUT, epoch, int(indices[0])))
        seed = derive_seed(options.seed, Purpose.MIX, epoch, int(indices[0]))
        images = self.augmenter(batch.images, batch.plans)
        images, own_share = mix(images, options.mixup, options.cutmix, seed)
        factors = torch.tensor([weight, own_share]).to(self.device, non_blocking=True)
        return self.learn(images, batch.labels, keep, factors)

    def _learn(
        self, images: Tensor, labels: Tensor, keep: Tensor | None, factors: Tensor
    ) -> Tensor:
        """All inputs are tensors, so that a CUDA graph can be given new ones."""
        arguments = (images, labels, keep, factors)
        # Each shape takes minutes to compile, so an epoch's short last batch runs as it is.
        if self._compiled is None or len(images) not in self.usual_sizes:
            return self._learn_with(self.network, *arguments)
        from torch._dynamo.exc import TorchDynamoException

        before = self.flat.copy_statistics()
        try:
            return self._learn_with(self._compiled, *arguments)
        except (TorchDynamoException, OSError) as error:
            self.flat.restore_statistics(before)
            self._compiled = None
            self.warnings.append(
                f"--compile failed ({str(error).splitlines()[0]}); going on without."
            )
            return self._learn_with(self.network, *arguments)

    def forward(
        self,
        network: Callable[..., Any],
        images: Tensor,
        labels: Tensor,
        keep: Tensor | None,
        share: Tensor,
    ) -> tuple[Tensor, Tensor]:
        options = self.options
        precision: Any = nullcontext()
        if self.dtype != torch.float32:
            precision = torch.autocast(self.device.type, self.dtype, cache_enabled=False)
        with precision:
            outputs = network(images, keep)
        loss = training_loss(outputs, labels, options.label_smooth, options.auxiliary_weight)
        if options.mixup or options.cutmix:
            other = training_loss(
                outputs, labels.flip(0), options.label_smooth, options.auxiliary_weight
            )
            loss = torch.lerp(other, loss, share)
        return loss, outputs[0].detach()

    def _learn_with(
        self,
        network: Callable[..., Any],
        images: Tensor,
        labels: Tensor,
        keep: Tensor | None,
        factors: Tensor,
    ) -> Tensor:
        loss, logits = self.forward(network, images, labels, keep, factors[1])
        statistics = self.flat.copy_statistics() if self.network.recompute else None
        scaled = self.exchange.scaler.scale(loss * factors[0])
        gradients = torch.autograd.grad(scaled, self.flat.parameters, materialize_grads=True)
        # A few kernels, where backward() would launch one for each of hundreds of parameters.
        torch._foreach_add_(self._gradients, gradients)
        if statistics:  # Running the cells again has updated them a second time.
            self.flat.restore_statistics(statistics)
        return figures(loss, logits, labels)
