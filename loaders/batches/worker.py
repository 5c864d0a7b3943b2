"""What a loader worker does: turn an order into a batch of uint8 images."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset

from hvdarts.loaders.batches import crops
from hvdarts.loaders.batches.augment import draw_plans
from hvdarts.loaders.batches.auto_augment import AutoAugment
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.files.decode import damage
from hvdarts.loaders.files.reading import Outage, PatientReader
from hvdarts.loaders.files.source import Source
from hvdarts.utils.draws import Purpose, uniform

DAMAGED = -1  # The label of an image that could not be read.
MOST_PATIENCE = 120  # Seconds.


class Order(NamedTuple):
    """Carries its epoch and size, since persistent workers never hear of a new epoch."""

    split: str
    indices: np.ndarray  # Beyond the split's length they start over, with other draws.
    epoch: int | None = None  # None: prepare the images for evaluation.
    size: int | None = None


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    plans: np.ndarray | None  # The random choices of the device's augmentation.
    damaged: dict[int, str]  # Index in the source: the reason.
    outage: str = ""  # Why the storage gave out. The batch is then of no use.


class BatchMaker(TorchDataset[Batch]):
    def __init__(
        self,
        sources: Mapping[str, Source],
        settings: Preprocessing,
        augmentation: Augmentation,
        timeout: float | None = None,
    ) -> None:
        """With the job's `timeout`, it waits for storage that fails; without, that is damage."""
        self._read = PatientReader(min(timeout / 4, MOST_PATIENCE)) if timeout else Source.read
        self.sources, self.settings, self.augmentation = sources, settings, augmentation
        self._auto = (
            AutoAugment(augmentation.auto, augmentation.seed) if augmentation.auto else None
        )

    def __getitem__(self, order: Order) -> Batch:
        source, size = self.sources[order.split], order.size or self.settings.image_size
        images = torch.empty(len(order.indices), size, size, 3, dtype=torch.uint8)
        rows = order.indices % len(source)
        pixels, labels = images.numpy(), source.labels[rows].astype(np.int64)
        plans, draws, damaged = None, None, {}
        if order.epoch is not None:
            keys = (self.augmentation.seed, Purpose.CROP, order.epoch)
            draws = uniform(keys, order.indices, crops.DRAWS).tolist()
            plans = draw_plans(self.augmentation, order.epoch, order.indices, size)
        for i, index in enumerate(rows.tolist()):
            try:
                payload = self._read(source, index)
                pixels[i] = (
                    crops.centre_crop(payload, self.settings)
                    if draws is None
                    else crops.random_crop(
                        payload, self.settings, self.augmentation, size, draws[i]
                    )
                )
            except Outage as error:
                return Batch(images.zero_(), torch.from_numpy(labels), plans, {}, str(error))
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise many kinds of error on bad bytes.
                labels[i], damaged[index] = DAMAGED, damage(error)
        if damaged:
            # A stand-in keeps the batch's shape, and BatchNorm's statistics sane.
            good = np.flatnonzero(labels != DAMAGED)
            pixels[labels == DAMAGED] = pixels[good[0]] if len(good) else 0
        if self._auto and order.epoch is not None:
            self._auto.apply(pixels, order.epoch, order.indices)
        return Batch(images, torch.from_numpy(labels), plans, damaged)
