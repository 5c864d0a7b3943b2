"""A task's batches: dealt out, loaded, and augmented on the device one ahead of need."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdarts.config.options import KernelOptions, Resolved
from hvdarts.exchange.base import Exchange
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.feed import Feed, side_stream
from hvdarts.loaders.batches.loader import Loader
from hvdarts.loaders.batches.mixing import mix
from hvdarts.loaders.batches.sampler import LEAST_PER_PASS, Sampler, Step
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import Batch, BatchMaker, Order
from hvdarts.loaders.files.source import Dataset
from hvdarts.runtime.checks import check_shared_memory
from hvdarts.runtime.machine import Machine
from hvdarts.utils.draws import Purpose, derive_seed
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import group

DropPath = Callable[[np.ndarray], Tensor | None]  # From the indices of a batch.


class Ready(NamedTuple):
    """A batch on the device, with all else that its pass needs."""

    images: Tensor
    labels: Tensor
    keep: Tensor | None  # Drop-path's factors.
    factors: Tensor  # Each image's share of this rank's loss, and its own share of a mixed image.
    indices: np.ndarray
    damaged: dict[int, str]
    outage: str = ""


def require_batch(batch: int, images: int, workers: int) -> None:
    if batch > images:
        raise UsageError(
            f"The global batch of {batch:,} is larger than the {images:,} training images. "
            "Lower --global-batch-size (or --batch-size, where the batch is set per worker)."
        )
    if batch < LEAST_PER_PASS * workers:
        raise UsageError(
            f"The global batch of {batch} leaves fewer than {LEAST_PER_PASS} images for each of "
            f"{workers} workers. Use fewer workers, or raise --global-batch-size."
        )


class TrainingData:
    def __init__(
        self,
        dataset: Dataset,
        settings: Preprocessing,
        options: Resolved,
        machine: Machine,
        optimizer: Exchange,
    ) -> None:
        """`optimizer` says which ranks take a share of the data."""
        require_batch(options.global_batch_size, len(dataset.train), optimizer.workers)
        self.sources, self.device = dataset.splits, machine.device
        self.sampler = Sampler(
            images=len(dataset.train),
            global_batch=options.global_batch_size,
            most_per_pass=options.batch_size,
            workers=optimizer.workers,
            worker=optimizer.worker,
            seed=options.seed,
            balance=dataset.train.labels if options.balance else None,
        )
        self.val_batch_size, self._mixing = options.val_batch_size, (options.mixup, options.cutmix)
        largest = max(*self.sampler.pass_sizes()[1], min(self.val_batch_size, len(dataset.val)))
        check_shared_memory(machine, optimizer.world.local_size, largest, settings.image_size)
        augmentation = Augmentation(
            seed=options.seed,
            pad=options.pad if options.network == "cifar" else None,
            crop_scale=options.crop_scale,
            flip=options.flip,
            jitter=options.color_jitter,
            cutout=options.cutout,
            auto=options.auto_augment,
        )
        maker = BatchMaker(self.sources, settings, augmentation, options.timeout)
        self._maker, self.loader = maker, Loader(maker, machine.loader_workers, self.device)
        fused = group(KernelOptions, options).kernels == "fused"
        self.augmenter = Augmenter(settings, self.device, augmentation, fused)
        self._stream = side_stream(self.device)

    def load_seconds(self) -> float:
        """How long this core takes to load this rank's images for one step."""
        share = np.concatenate(next(self.sampler.steps(0)).passes)
        started = time.perf_counter()
        loaded = self._maker[Order("train", share[:128], epoch=0)]
        return (time.perf_counter() - started) * len(share) / len(loaded.images)

    def feed(
        self, steps: Iterable[Step], epoch: int, size: int, drop_path: DropPath
    ) -> Feed[Ready]:
        """A batch for each pass of `steps`, in order."""
        # The ranks' gradients are averaged, so this weight makes every image count alike.
        passes, ahead = tee(
            (indices, self.sampler.workers / step.samples)
            for step in steps
            for indices in step.passes
        )
        batches = self.loader.batches(Order("train", own, epoch, size) for own, _ in ahead)

        def ready(batch: Batch, indices: np.ndarray, weight: float) -> Ready:
            seed = derive_seed(self.sampler.seed, Purpose.MIX, epoch, int(indices[0]))
            images, own_share = mix(self.augmenter(batch.images, batch.plans), *self._mixing, seed)
            weight = math.nan if batch.outage else weight  # So that the step leaves no trace.
            factors = torch.tensor([weight, own_share]).to(self.device, non_blocking=True)
            faults = batch.damaged, batch.outage
            return Ready(images, batch.labels, drop_path(indices), factors, indices, *faults)

        return Feed((ready(next(batches), *own) for own in passes), self._stream)


def made_up_batch(
    side: int, classes: int, optimizer: Exchange, count: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The images, labels and factors of a `Ready`, to try a pass on."""
    device = optimizer.weights.device
    draws = torch.Generator(device).manual_seed(seed)
    images = torch.randn(count, side, side, 3, generator=draws, device=device)
    labels = torch.randint(classes, (count,), generator=draws, device=device)
    weight = (1 + seed) / optimizer.scaler.get_scale()  # Or fp16 overflows.
    return images.permute(0, 3, 1, 2), labels, torch.tensor([weight, 1 / (1 + seed)], device=device)
