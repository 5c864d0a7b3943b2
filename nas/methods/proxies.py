"""Zero-cost proxies, which score a network without training it. Higher scores are better."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import DAMAGED_LABEL, BatchMaker, BatchRequest
from hvdarts.loaders.files.source import ImageSource
from hvdarts.loaders.sets.hashing import hash_contents, known_hashes
from hvdarts.models.cell import Cell
from hvdarts.models.networks import Network
from hvdarts.models.provenance import UsedImages
from hvdarts.models.skeleton import ResidualBlock
from hvdarts.runtime.machine import exact_fp32
from hvdarts.utils.errors import UsageError
from hvdarts.utils.rng import Purpose, permutation

PROXY_BATCH_SIZE = 128


def sample_proxy_batch(
    source: ImageSource, settings: Preprocessing, seed: int
) -> tuple[Tensor, UsedImages]:
    """Sample a batch of distinct images, without augmentation, for scoring untrained networks.

    An image with the same pixels as an earlier one is replaced, since it would make NASWOT's kernel
    singular. Return the batch and the hashes of the images that were read.
    """
    maker = BatchMaker({"train": source}, settings, Augmentation())
    order, read = permutation((seed, Purpose.SEARCH), len(source)), 0
    by_pixels: dict[bytes, Tensor] = {}
    while len(by_pixels) < PROXY_BATCH_SIZE and read < len(order):
        indices = np.sort(order[read : read + PROXY_BATCH_SIZE - len(by_pixels)])
        batch = maker[BatchRequest("train", indices)]
        for image in batch.images[batch.labels != DAMAGED_LABEL]:
            by_pixels.setdefault(image.numpy().tobytes(), image)
        read += len(indices)
    if not by_pixels:
        raise UsageError("None of the training images can be read. Check --data.")
    images = Augmenter(settings, torch.device("cpu"))(torch.stack(list(by_pixels.values())))
    chosen = np.sort(order[:read]).tolist()
    return images, UsedImages(contents=known_hashes(hash_contents(source, chosen)))


def count_parameters(network: Network, images: Tensor) -> float:
    """Return the network's number of parameters, the simplest zero-cost score for a network."""
    return sum(parameter.numel() for parameter in network.parameters())


def synflow(network: Network, images: Tensor) -> float:
    """Return the network's SynFlow score (Tanaka et al. 2020).

    The score is Σ|w·∂R/∂w|, where R is the sum of the logits for an image of ones, with all weights
    made positive and BatchNorm removed.
    """
    network = copy.deepcopy(network).double().eval()
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d):
                module.add_module(name, nn.Identity())
    for parameter in network.parameters():
        parameter.detach().abs_()
    weights = [m.weight for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    total = network(torch.ones_like(images[:1], dtype=torch.float64))[0].sum()
    gradients = torch.autograd.grad(total, weights, materialize_grads=True)
    return sum((w * g).abs().sum().item() for w, g in zip(weights, gradients, strict=True))


def _relu_modules(network: Any) -> list[nn.Module]:
    """Return the modules to hook in order to see which ReLUs are active, for the NASWOT score.

    These are the `nn.ReLU` modules, and the layers whose input passes through a functional ReLU.
    """
    modules = [network.stem1] if hasattr(network, "stem1") else []
    for module in network.modules():
        if isinstance(module, nn.ReLU):
            modules.append(module)
        elif isinstance(module, ResidualBlock):
            modules += [module.first, module.second]
        elif isinstance(module, Cell):
            edges = (edge for node in module.nodes for edge in node)
            modules += [module._ops[edge.index] for edge in edges if edge.operation.after_relu]
            modules += [child for name, child in module.named_children() if name != "_ops"]
    return modules


@torch.no_grad()
def naswot(network: Network, images: Tensor) -> float:
    """Return the network's NASWOT score (Mellor et al. 2021).

    The score is ln|det K|, where K[i, j] counts the ReLUs that are in the same state for images i
    and j.
    """
    network = copy.deepcopy(network).train()
    agree = images.new_zeros(len(images), len(images), dtype=torch.float64)

    def count(x: Tensor) -> None:
        signs = (x > 0).flatten(1).float() * 2 - 1
        agree.add_((signs @ signs.T).double() + signs.shape[1], alpha=0.5)

    for module in _relu_modules(network):
        module.register_forward_pre_hook(lambda _, inputs: count(inputs[0]))
    last_norm = getattr(network, "last_norm", None)
    if last_norm:
        last_norm.register_forward_hook(lambda _, inputs, result: count(result))
    with exact_fp32():
        network(images)
    return torch.linalg.slogdet(agree).logabsdet.item()


@dataclass(frozen=True)
class ZeroCostProxy:
    """A function that scores an untrained network, with a flag for whether it needs real images."""

    score: Callable[[Network, Tensor], float]  # The network must have no auxiliary head.
    reads_images: bool = False  # If False, the score depends at most on the images' size.


PROXIES = {
    "synflow": ZeroCostProxy(synflow),
    "naswot": ZeroCostProxy(naswot, True),
    "params": ZeroCostProxy(count_parameters),
}
