"""Scores of an untrained network. Higher is better."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import DAMAGED, BatchMaker, Order
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.sets.marks import content_marks, known
from hvdarts.models.cell import Cell
from hvdarts.models.networks import Network
from hvdarts.models.provenance import Seen
from hvdarts.models.skeleton import ResidualBlock
from hvdarts.runtime.machine import exact_fp32
from hvdarts.utils.draws import Purpose, permutation

IMAGES = 128


def some_images(source: Source, settings: Preprocessing, seed: int) -> tuple[Tensor, Seen]:
    """Normalised but not augmented, and which they are."""
    chosen = np.sort(permutation((seed, Purpose.SEARCH), len(source))[:IMAGES])
    batch = BatchMaker({"train": source}, settings, Augmentation())[Order("train", chosen)]
    images = Augmenter(settings, torch.device("cpu"))(batch.images[batch.labels != DAMAGED])
    return images, Seen(contents=known(content_marks(source, chosen.tolist())))


def parameters(network: Network, images: Tensor) -> float:
    return sum(parameter.numel() for parameter in network.parameters())


def synflow(network: Network, images: Tensor) -> float:
    """Tanaka et al. 2020: Σ|w·∂R/∂w|, with R the summed logits of |weights| on an image of ones."""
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


def _rectifying(network: Any) -> list[nn.Module]:
    """The ReLUs, and the layers whose own ReLU is shared with other readers of their input."""
    found = [network.stem1] if hasattr(network, "stem1") else []
    for module in network.modules():
        if isinstance(module, nn.ReLU):
            found.append(module)
        elif isinstance(module, ResidualBlock):
            found += [module.first, module.second]
        elif isinstance(module, Cell):
            edges = (edge for node in module.nodes for edge in node)
            found += [module._ops[edge.index] for edge in edges if edge.operation.after_relu]
            found += [own for name, own in module.named_children() if name != "_ops"]
    return found


@torch.no_grad()
def naswot(network: Network, images: Tensor) -> float:
    """Mellor et al. 2021: ln|det K|, where K counts the ReLUs on which two images agree."""
    network = copy.deepcopy(network).train()
    agree = images.new_zeros(len(images), len(images), dtype=torch.float64)

    def count(x: Tensor) -> None:
        signs = (x > 0).flatten(1).float() * 2 - 1
        agree.add_((signs @ signs.T).double() + signs.shape[1], alpha=0.5)

    for module in _rectifying(network):
        module.register_forward_pre_hook(lambda _, given: count(given[0]))
    if last := getattr(network, "last_norm", None):
        last.register_forward_hook(lambda _, given, result: count(result))
    with exact_fp32():
        network(images)
    return torch.linalg.slogdet(agree).logabsdet.item()


@dataclass(frozen=True)
class Proxy:
    score: Callable[[Network, Tensor], float]  # Of a network with no auxiliary head.
    reads_images: bool = False  # Otherwise only their size counts.


PROXIES = {"synflow": Proxy(synflow), "naswot": Proxy(naswot, True), "params": Proxy(parameters)}
