"""The host's work to load one image, on one core; and the device's share beside it."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.datasets import ImageFolder

from hvdarts.benchmarks import plain
from hvdarts.benchmarks.timing import Contender
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import BatchMaker, Order
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.finding import DataPaths
from hvdarts.utils.machine import keep_freed_memory

BATCH = 32


def _batches(count: int) -> Any:
    return itertools.cycle(
        np.random.default_rng(0).permutation(count)[: count // BATCH * BATCH].reshape(-1, BATCH)
    )


def _per_image(dataset: Any, collate: Callable[..., Any]) -> Callable[[], float]:
    batches = _batches(len(dataset))
    return lambda: len(collate([dataset[i] for i in next(batches)])[0])


def plain_loader(folder: Path, jitter: bool) -> Callable[[], float]:
    return _per_image(plain.image_folder(folder / "train", jitter), default_collate)


def timm_loader(folder: Path, jitter: bool) -> Callable[[], float]:
    """With its prefetcher, timm also leaves normalisation to the device."""
    from timm.data import create_transform
    from timm.data.loader import fast_collate

    amounts: Any = plain.JITTER if jitter else None
    transform = create_transform(
        224,
        is_training=True,
        color_jitter=amounts,
        interpolation="bilinear",
        use_prefetcher=True,
    )
    return _per_image(ImageFolder(folder / "train", transform), fast_collate)


def _maker(data: Path, jitter: bool) -> BatchMaker:
    keep_freed_memory()
    paths = DataPaths(str(data))
    augmentation = Augmentation(jitter=plain.JITTER if jitter else (0, 0, 0, 0))
    return BatchMaker(open_dataset(paths, paths.index()).splits, Preprocessing(), augmentation)


def our_loader(data: Path, jitter: bool) -> Callable[[], float]:
    maker, epochs = _maker(data, jitter), itertools.count()
    batches = _batches(len(maker.sources["train"]))

    def load() -> float:
        batch = maker[Order("train", next(batches), next(epochs))]
        return len(batch.images) - len(batch.damaged)

    return load


def device_share(data: Path, jitter: bool, device: torch.device, size: int) -> Callable[[], float]:
    maker = _maker(data, jitter)
    batch = maker[Order("train", np.arange(size), 0)]
    assert batch.plans is not None
    images, plans = batch.images.to(device), batch.plans
    augmenter = Augmenter(maker.settings, device, maker.augmentation)
    return lambda: len(augmenter(images, plans))


def contenders(
    folder: Path, pack: Path, raw: Path, device: torch.device, batch: int
) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    for jitter, suffix in ((True, ""), (False, "_no_jitter")):
        found[f"load/plain{suffix}"] = partial(plain_loader, folder, jitter)
        found[f"load/timm{suffix}"] = partial(timm_loader, folder, jitter)
        found[f"load/folder{suffix}"] = partial(our_loader, folder, jitter)
        found[f"load/pack{suffix}"] = partial(our_loader, pack, jitter)
        found[f"load/raw{suffix}"] = partial(our_loader, raw, jitter)
        found[f"load/device_share{suffix}"] = partial(device_share, folder, jitter, device, batch)
    return found
