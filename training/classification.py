"""Forward and backward for one batch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from config.options import Options
from exchange.base import Exchange
from inference.loss import figures, training_loss
from loaders.augment import Augmenter
from loaders.batches import Batch
from loaders.feed import Feed, side_stream
from loaders.mixing import mix
from models.networks import Network
from runtime.precision import autocast
from training import cuda_graphs as graphs
from training.schedules import drop_path_rate, image_size
from utils.draws import Purpose, derive_seed, uniform
from utils.errors import first_line


class Ready(NamedTuple):
    """A batch on the device, augmented, with all else that its pass needs."""

    images: Tensor
    labels: Tensor
    keep: Tensor | None  # Drop-path's factors.
    factors: Tensor  # Each image's share of this rank's loss, and its own share of a mixed image.
    indices: np.ndarray
    damaged: dict[int, str]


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
        self.device = self.flat.weights.device
        self.warnings: list[str] = []  # For the loop to show.
        self._gradients = self.flat.views(self.flat.gradient)
        self._compiled: Callable[..., Any] | None = None
        self._stream = side_stream(self.device)
        statistics = (self.flat.statistics, self.flat.counters)
        self.learn = graphs.Graphed(self._learn, self.flat.gradient, statistics)
        self.uses_graphs = options.cuda_graphs and graphs.available(self.device)
        network.recompute = options.grad_checkpointing
        if options.grad_checkpointing and network.spec.cells is None:
            self.warnings.append("--grad-checkpointing applies only to cells; going on without.")
        if options.compile:
            self._compiled = torch.compile(network, dynamic=False)

    def prepare_graphs(self, epoch: int, sizes: Iterable[int]) -> None:
        """A collective. `sizes` are those of this rank's passes in the epoch."""
        if not self.uses_graphs:
            return
        examples = [partial(self._example, epoch, size) for size in sorted(sizes, reverse=True)]
        causes = self.exchange.world.gather(self.learn.prepare(examples))
        if failed := [(rank, cause) for rank, cause in enumerate(causes) if cause]:
            self.learn.drop()
            self.uses_graphs = False
            self.warnings.append(
                "Going on without CUDA graphs, which is slower: on rank {}, {}.".format(*failed[0])
            )

    def _example(self, epoch: int, size: int, seed: int) -> graphs.Inputs:
        side, draws = (
            image_size(self.options, epoch),
            torch.Generator(self.device).manual_seed(seed),
        )
        images = torch.randn(size, side, side, 3, generator=draws, device=self.device)
        classes = self.network.spec.classes
        labels = torch.randint(classes, (size,), generator=draws, device=self.device)
        weight = (1 + seed) / self.exchange.scaler.get_scale()  # So that fp16 does not overflow.
        factors = torch.tensor([weight, 1 / (1 + seed)], device=self.device)
        keep = self._keep(epoch, seed * size + np.arange(size))
        return images.permute(0, 3, 1, 2), labels, keep, factors

    def _keep(self, epoch: int, indices: np.ndarray) -> Tensor | None:
        if not (self.network.edges and (rate := drop_path_rate(self.options, epoch))):
            return None
        keep = drop_path_factors(self.options.seed, epoch, indices, self.network.edges, rate)
        return keep.to(self.device, non_blocking=True)

    def feed(
        self, batches: Iterator[Batch], passes: Iterable[tuple[np.ndarray, float]], epoch: int
    ) -> Feed[Ready]:
        """`passes` has each batch's indices, and each image's share of this rank's loss."""
        ready = (self.ready(next(batches), indices, epoch, weight) for indices, weight in passes)
        return Feed(ready, self._stream)

    def ready(self, batch: Batch, indices: np.ndarray, epoch: int, weight: float) -> Ready:
        options = self.options
        seed = derive_seed(options.seed, Purpose.MIX, epoch, int(indices[0]))
        images = self.augmenter(batch.images, batch.plans)
        images, own_share = mix(images, options.mixup, options.cutmix, seed)
        factors = torch.tensor([weight, own_share]).to(self.device, non_blocking=True)
        keep = self._keep(epoch, indices)
        return Ready(images, batch.labels, keep, factors, indices, batch.damaged)

    def __call__(self, batch: Ready, epoch: int) -> Tensor:
        if self.network.spec.cells is None:
            # torchvision's dropout draws from the global generator.
            first = int(batch.indices[0])
            torch.manual_seed(derive_seed(self.options.seed, Purpose.DROPOUT, epoch, first))
        return self.learn(batch.images, batch.labels, batch.keep, batch.factors)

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
            self.warnings.append(f"--compile failed ({first_line(error)}); going on without.")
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
        with autocast(self.device, options.precision):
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
