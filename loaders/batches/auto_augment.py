"""Applies torchvision's RandAugment, TrivialAugment or AutoAugment reproducibly for each sample."""

import numpy as np
import torch
from PIL import Image

from hvdarts.utils.rng import Purpose, derive_seed


class AutoAugment:
    """Applies torchvision's RandAugment, TrivialAugment or AutoAugment, with a seed per image."""

    def __init__(self, name: str, seed: int) -> None:
        from torchvision import transforms  # It takes a second to load, and few runs need it.

        self.seed = seed
        if name == "rand":
            self.transform = transforms.RandAugment()
        elif name == "trivial":
            self.transform = transforms.TrivialAugmentWide()
        else:
            self.transform = transforms.AutoAugment(transforms.AutoAugmentPolicy(name))

    def apply(self, pixels: np.ndarray, epoch: int, samples: np.ndarray) -> None:
        """Augment the batch of uint8 images `pixels` in place.

        `samples` has each image's index in the data set. That index and `epoch` seed the image's
        augmentation.
        """
        # torchvision uses torch's global random generator, so restore its state afterwards.
        with torch.random.fork_rng(devices=[]):
            for image, sample in zip(pixels, samples.tolist(), strict=True):
                seed = derive_seed(self.seed, Purpose.AUTO_AUGMENT, epoch, sample)
                torch.default_generator.manual_seed(seed)
                image[:] = np.asarray(self.transform(Image.fromarray(image)))
