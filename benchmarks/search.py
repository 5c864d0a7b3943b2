"""A first-order search's step and saved memory: width 16, 8 cells, 32 px, 10 classes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.plain_supernet import PlainSupernet
from benchmarks.steps import _bytes_saved
from benchmarks.timing import Contender
from exchange.flat import FlatNetwork
from exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from models.kernels.dense_maps import dense
from nas.architecture import Learnt
from nas.passes import Wanted, run_pass
from nas.spaces.space import SupernetSpec
from nas.supernet.network import Supernet
from utils.machine import keep_freed_memory

SPEC = SupernetSpec()
RATE, ARCHITECTURE_RATE = 0.025, 3e-4


def _batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    images = torch.randn(size, 3, SPEC.image_size, SPEC.image_size, device=device)
    return images, torch.randint(SPEC.classes, (size,), device=device)


def plain_step(batch: int, device: torch.device) -> Callable[[], float]:
    torch.backends.cudnn.benchmark = True
    supernet, alpha = PlainSupernet(SPEC).to(device), Learnt(SPEC).to(device).alpha
    adam = torch.optim.Adam([alpha], ARCHITECTURE_RATE, (0.5, 0.999), weight_decay=1e-3)
    sgd = torch.optim.SGD(supernet.parameters(), RATE, momentum=0.9, weight_decay=3e-4)
    batches = [_batch(batch, device) for _ in range(2)]

    def step() -> float:
        for optimizer, (images, labels) in zip((adam, sgd), batches, strict=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(supernet(images, alpha), labels)
            loss.backward()
            if optimizer is sgd:
                nn.utils.clip_grad_norm_(supernet.parameters(), 5)
            optimizer.step()
        loss.item()
        return batch

    return step


def our_step(batch: int, device: torch.device) -> Callable[[], float]:
    """Eager and in fp32, on any device."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    supernet, architecture = Supernet(SPEC).placed(device), Learnt(SPEC).to(device)
    adam = OptimizerSettings(optimizer="adam", momentum=0.5, weight_decay=1e-3)
    sgd = OptimizerSettings(weight_decay=3e-4, grad_clip=5)
    factor = torch.tensor(1 / batch, device=device)

    def half(
        module: nn.Module, wanted: Wanted, settings: OptimizerSettings, rates: Rates
    ) -> Callable[[], Tensor]:
        flat, (images, labels) = FlatNetwork(module), _batch(batch, device)
        optimizer = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        inputs = (dense(images), labels, factor)

        def update() -> Tensor:
            flat.gradient.zero_()
            loss, _ = run_pass(supernet, architecture, wanted, *inputs)
            optimizer.step(rates, optimizer.norm(rates))
            return loss

        return update

    update_alpha = half(architecture, Wanted.ARCHITECTURE, adam, Rates(ARCHITECTURE_RATE))
    update_weights = half(supernet, Wanted.WEIGHTS, sgd, Rates(RATE))

    def step() -> float:
        update_alpha()
        update_weights().item()
        return batch

    return step


def contenders(batch: int, device: torch.device) -> dict[str, Contender]:
    return {
        "search/plain": partial(plain_step, batch, device),
        "search/ours": partial(our_step, batch, device),
    }


def saved_megabytes(batch: int = 4) -> dict[str, list[float]]:
    """What autograd keeps for each image, in fp32, in the larger of a step's two passes."""
    cpu = torch.device("cpu")
    images, _ = _batch(batch, cpu)
    baseline, supernet, architecture = PlainSupernet(SPEC), Supernet(SPEC).placed(cpu), Learnt(SPEC)
    theirs = _bytes_saved(lambda: baseline(images, architecture.alpha), baseline)
    own = 0
    for learning_alpha in (True, False):
        architecture.requires_grad_(learning_alpha)
        supernet.requires_grad_(not learning_alpha)
        own = max(own, _bytes_saved(lambda: supernet(dense(images), architecture()), supernet))
    return {"search_mb/plain": [theirs / batch / 1e6], "search_mb/ours": [own / batch / 1e6]}
