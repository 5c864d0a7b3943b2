"""Reads, decodes and crops the images of a batch, inside a DataLoader worker."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset

from hvdarts.loaders.batches import crops
from hvdarts.loaders.batches.augment import sample_augmentation_plans
from hvdarts.loaders.batches.auto_augment import AutoAugment
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.files.decode import damage_reason
from hvdarts.loaders.files.retrying import RetryingReader, StorageOutage
from hvdarts.loaders.files.source import ImageSource
from hvdarts.utils.rng import Purpose, uniform

DAMAGED_LABEL = -1  # The label of an image that could not be read.
MAX_RETRY_SECONDS = 120  # The longest wait for storage that is down.


class BatchRequest(NamedTuple):
    """A request to a loader worker for one batch: which images, and how to prepare them.

    The epoch and the image size travel with each request, because persistent workers are never told
    that a new epoch has begun.
    """

    split: str
    indices: np.ndarray  # An index past the split's end wraps round, and is augmented differently.
    epoch: int | None = None  # None: prepare the images for evaluation.
    size: int | None = None


class RawBatch(NamedTuple):
    """A batch of cropped uint8 images from a loader worker, before augmentation on the device."""

    images: Tensor
    labels: Tensor
    plans: np.ndarray | None  # The random parameters of the augmentation on the device.
    damaged: dict[int, str]  # Maps the index of each unreadable image in its split to the reason.
    outage: str = ""  # The error, if the storage was down. The batch is then unusable.


class BatchMaker(TorchDataset[RawBatch]):
    """A torch Dataset whose items are whole batches of decoded and cropped images.

    `timeout` is in seconds. If it is given, a read that fails during a storage outage is retried
    for at most a quarter of that time.
    """

    def __init__(
        self,
        sources: Mapping[str, ImageSource],
        settings: Preprocessing,
        augmentation: Augmentation,
        timeout: float | None = None,
    ) -> None:
        self._read = (
            RetryingReader(min(timeout / 4, MAX_RETRY_SECONDS)) if timeout else ImageSource.read
        )
        self.sources, self.settings, self.augmentation = sources, settings, augmentation
        self._auto = (
            AutoAugment(augmentation.auto, augmentation.seed) if augmentation.auto else None
        )

    def __getitem__(self, request: BatchRequest) -> RawBatch:
        source, size = self.sources[request.split], request.size or self.settings.image_size
        images = torch.empty(len(request.indices), size, size, 3, dtype=torch.uint8)
        rows = request.indices % len(source)
        pixels, labels = images.numpy(), source.labels[rows].astype(np.int64)
        plans, randoms, damaged = None, None, {}
        if request.epoch is not None:
            keys = (self.augmentation.seed, Purpose.CROP, request.epoch)
            randoms = uniform(keys, request.indices, crops.RANDOMS_PER_IMAGE).tolist()
            plans = sample_augmentation_plans(
                self.augmentation, request.epoch, request.indices, size
            )
        for i, index in enumerate(rows.tolist()):
            try:
                payload = self._read(source, index)
                pixels[i] = (
                    crops.centre_crop(payload, self.settings)
                    if randoms is None
                    else crops.random_crop(
                        payload, self.settings, self.augmentation, size, randoms[i]
                    )
                )
            except StorageOutage as error:
                return RawBatch(images.zero_(), torch.from_numpy(labels), plans, {}, str(error))
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise many kinds of error on bad bytes.
                labels[i], damaged[index] = DAMAGED_LABEL, damage_reason(error)
        if damaged:
            # Substitute a good image, to keep the batch's shape and BatchNorm's statistics sane.
            good = np.flatnonzero(labels != DAMAGED_LABEL)
            pixels[labels == DAMAGED_LABEL] = pixels[good[0]] if len(good) else 0
        if self._auto and request.epoch is not None:
            self._auto.apply(pixels, request.epoch, request.indices)
        return RawBatch(images, torch.from_numpy(labels), plans, damaged)
