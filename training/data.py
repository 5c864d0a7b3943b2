"""The training data pipeline, which samples, loads, augments and prefetches micro-batches."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdarts.config.options import KernelOptions, ResolvedOptions
from hvdarts.exchange.base import Exchange
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.loader import BatchLoader
from hvdarts.loaders.batches.mixing import mix_batch
from hvdarts.loaders.batches.prefetch import StreamPrefetcher, make_side_stream
from hvdarts.loaders.batches.sampler import MIN_MICRO_BATCH, EpochSampler, StepSamples
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import BatchMaker, BatchRequest, RawBatch
from hvdarts.loaders.files.source import Dataset
from hvdarts.runtime.checks import check_shared_memory
from hvdarts.runtime.machine import Machine
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import extract_options
from hvdarts.utils.rng import Purpose, derive_seed

DropPathSampler = Callable[[np.ndarray], Tensor | None]  # Maps sample indices to drop-path factors.


class DeviceBatch(NamedTuple):
    """An augmented micro-batch on the device, with its labels, drop-path mask and loss weights."""

    images: Tensor
    labels: Tensor
    drop_path_factors: Tensor | None  # The drop-path factors, edges × samples.
    # Two numbers: the weight of each image in this rank's loss, and the weight of an image's
    # original label after Mixup or CutMix.
    loss_factors: Tensor
    indices: np.ndarray
    damaged: dict[int, str]  # Why each unreadable image failed, by index.
    outage: str = ""  # The error, if the storage was unreachable.


def require_valid_global_batch(batch: int, images: int, workers: int) -> None:
    """Raise a UsageError if the global batch size `batch` is too large or too small.

    It must not exceed the number of training images, and must give each worker at least
    `MIN_MICRO_BATCH` images.
    """
    if batch > images:
        raise UsageError(
            f"The global batch of {batch:,} is larger than the {images:,} training images. "
            "Lower --global-batch-size (or --batch-size, where the batch is set per worker)."
        )
    if batch < MIN_MICRO_BATCH * workers:
        raise UsageError(
            f"The global batch of {batch} leaves fewer than {MIN_MICRO_BATCH} images for each of "
            f"{workers} workers. Use fewer workers, or raise --global-batch-size."
        )


class TrainingData:
    """One rank's sampler, loader and augmenter, which together produce its micro-batches."""

    def __init__(
        self,
        dataset: Dataset,
        settings: Preprocessing,
        options: ResolvedOptions,
        machine: Machine,
        optimizer: Exchange,
    ) -> None:
        """Build this rank's sampler, image loader and augmenter.

        `optimizer` is needed only to know the number of workers and which of them this rank is.
        """
        require_valid_global_batch(options.global_batch_size, len(dataset.train), optimizer.workers)
        self.sources, self.device = dataset.splits, machine.device
        self.sampler = EpochSampler(
            images=len(dataset.train),
            global_batch=options.global_batch_size,
            max_micro_batch=options.batch_size,
            workers=optimizer.workers,
            worker=optimizer.worker,
            seed=options.seed,
            balance=dataset.train.labels if options.balance else None,
        )
        self.val_batch_size, self._mixing = options.val_batch_size, (options.mixup, options.cutmix)
        largest = max(
            *self.sampler.micro_batch_counts_and_sizes()[1],
            min(self.val_batch_size, len(dataset.val)),
        )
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
        self._maker, self.loader = maker, BatchLoader(maker, machine.loader_workers, self.device)
        fused = extract_options(KernelOptions, options).kernels == "fused"
        self.augmenter = Augmenter(settings, self.device, augmentation, fused)
        self._stream = make_side_stream(self.device)

    def load_seconds(self) -> float:
        """Estimate the seconds that one core needs to load this rank's images for one step."""
        indices = np.concatenate(next(self.sampler.steps(0)).micro_batches)
        started = time.perf_counter()
        loaded = self._maker[BatchRequest("train", indices[:128], epoch=0)]
        return (time.perf_counter() - started) * len(indices) / len(loaded.images)

    def feed(
        self, steps: Iterable[StepSamples], epoch: int, size: int, drop_path: DropPathSampler
    ) -> StreamPrefetcher[DeviceBatch]:
        """Return an iterator over the micro-batches of `steps`, augmented and on the device."""
        # The ranks' gradients are averaged, so this weight makes every image count alike.
        micro_batches, to_load = tee(
            (indices, self.sampler.workers / step.global_size)
            for step in steps
            for indices in step.micro_batches
        )
        batches = self.loader.batches(
            BatchRequest("train", indices, epoch, size) for indices, _ in to_load
        )

        def to_device_batch(batch: RawBatch, indices: np.ndarray, weight: float) -> DeviceBatch:
            seed = derive_seed(self.sampler.seed, Purpose.MIX, epoch, int(indices[0]))
            images, label_weight = mix_batch(
                self.augmenter(batch.images, batch.plans), *self._mixing, seed
            )
            # After a storage outage, a NaN weight makes all ranks skip the step.
            weight = math.nan if batch.outage else weight
            factors = torch.tensor([weight, label_weight]).to(self.device, non_blocking=True)
            faults = batch.damaged, batch.outage
            return DeviceBatch(images, batch.labels, drop_path(indices), factors, indices, *faults)

        return StreamPrefetcher(
            (to_device_batch(next(batches), *micro_batch) for micro_batch in micro_batches),
            self._stream,
        )


def dummy_batch(
    image_size: int, classes: int, optimizer: Exchange, count: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `count` random images, random labels, and a tensor of two loss weights.

    The first weight scales the whole loss. The second is the Mixup weight of the original labels.
    """
    device = optimizer.weights.device
    generator = torch.Generator(device).manual_seed(seed)
    images = torch.randn(count, image_size, image_size, 3, generator=generator, device=device)
    labels = torch.randint(classes, (count,), generator=generator, device=device)
    weight = (1 + seed) / optimizer.scaler.get_scale()  # Undo loss scaling, or fp16 would overflow.
    return images.permute(0, 3, 1, 2), labels, torch.tensor([weight, 1 / (1 + seed)], device=device)
