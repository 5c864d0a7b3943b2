"""Sets up three data loaders for a speed comparison: hvdarts's, torchvision's and timm's.

Each loader runs on one CPU core. hvdarts does part of its augmentation on the training device, so
that part is timed separately.
"""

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
from hvdarts.loaders.batches.worker import BatchMaker, BatchRequest
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.utils.machine import keep_freed_memory

BATCH = 32


def _index_batches(count: int) -> Any:
    """Return an endless iterator over full batches of the shuffled indices below `count`."""
    return itertools.cycle(
        np.random.default_rng(0).permutation(count)[: count // BATCH * BATCH].reshape(-1, BATCH)
    )


def _per_image_loader(dataset: Any, collate: Callable[..., Any]) -> Callable[[], float]:
    """Return a function that loads one batch from `dataset` and returns the batch size."""
    batches = _index_batches(len(dataset))
    return lambda: len(collate([dataset[i] for i in next(batches)])[0])


def plain_loader(folder: Path, jitter: bool) -> Callable[[], float]:
    """Return a function that loads one batch with torchvision's ImageFolder and transforms."""
    return _per_image_loader(plain.image_folder(folder / "train", jitter), default_collate)


def timm_loader(folder: Path, jitter: bool) -> Callable[[], float]:
    """Return a function that loads one batch with timm's training transform.

    The transform is set up for timm's prefetcher, which leaves normalisation to the device.
    """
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
    return _per_image_loader(ImageFolder(folder / "train", transform), fast_collate)


def _batch_maker(data: Path, jitter: bool) -> BatchMaker:
    keep_freed_memory()
    paths = DataPaths(str(data))
    augmentation = Augmentation(jitter=plain.JITTER if jitter else (0, 0, 0, 0))
    return BatchMaker(open_dataset(paths, paths.index()).splits, Preprocessing(), augmentation)


def our_loader(data: Path, jitter: bool) -> Callable[[], float]:
    """Return a function that decodes and crops one batch with hvdarts's loader."""
    maker, epochs = _batch_maker(data, jitter), itertools.count()
    batches = _index_batches(len(maker.sources["train"]))

    def load() -> float:
        batch = maker[BatchRequest("train", next(batches), next(epochs))]
        return len(batch.images) - len(batch.damaged)

    return load


def device_augmenter(
    data: Path, jitter: bool, device: torch.device, size: int
) -> Callable[[], float]:
    """Return a function that runs hvdarts's on-device augmentation on a batch of `size` images."""
    maker = _batch_maker(data, jitter)
    batch = maker[BatchRequest("train", np.arange(size), 0)]
    assert batch.plans is not None
    images, plans = batch.images.to(device), batch.plans
    augmenter = Augmenter(maker.settings, device, maker.augmentation)
    return lambda: len(augmenter(images, plans))


def contenders(
    folder: Path, pack: Path, raw: Path, device: torch.device, batch: int
) -> dict[str, Contender]:
    """Return the data loaders to time, as a dict from a name to a function that builds the loader.

    The three paths hold the same images: `folder` as JPEG files, `pack` as tar files of JPEGs, and
    `raw` as tar files of decoded pixels.
    """
    by_name: dict[str, Contender] = {}
    for jitter, suffix in ((True, ""), (False, "_no_jitter")):
        by_name[f"load/plain{suffix}"] = partial(plain_loader, folder, jitter)
        by_name[f"load/timm{suffix}"] = partial(timm_loader, folder, jitter)
        by_name[f"load/folder{suffix}"] = partial(our_loader, folder, jitter)
        by_name[f"load/pack{suffix}"] = partial(our_loader, pack, jitter)
        by_name[f"load/raw{suffix}"] = partial(our_loader, raw, jitter)
        by_name[f"load/device_share{suffix}"] = partial(
            device_augmenter, folder, jitter, device, batch
        )
    return by_name
