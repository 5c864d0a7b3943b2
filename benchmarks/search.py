"""Benchmarks a search step's time and activation memory, in hvdarts and in plain PyTorch.

By default the supernet has width 16, 8 cells, 32 px images and 10 classes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.benchmarks.plain_supernet import PlainSupernet
from hvdarts.benchmarks.steps import bytes_saved_for_backward
from hvdarts.benchmarks.timing import Contender
from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.world import World
from hvdarts.models.kernels.channels_last import to_channels_last
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.stages import SearchStages, prune_space
from hvdarts.nas.options import ResolvedSearch, SearchOptions
from hvdarts.nas.spaces.rules import random_scores
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.training.data import DeviceBatch
from hvdarts.training.optimizer import distributed_optimizer
from hvdarts.utils.machine import keep_freed_memory

SPEC = SupernetSpec()
LR, ARCHITECTURE_LR = 0.025, 3e-4


def _pruned_space() -> SearchSpace:
    """Return a search space with three random candidates per edge, like P-DARTS's last stage.

    Call this only in a child process. The call starts torch's threads, and forking a process after
    that causes a hang.
    """
    return prune_space(SPEC.space, random_scores(SPEC.space, 0), 3)


def _random_batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    images = torch.randn(size, 3, SPEC.image_size, SPEC.image_size, device=device)
    return images, torch.randint(SPEC.classes, (size,), device=device)


def plain_step(batch: int, device: torch.device, spec: SupernetSpec = SPEC) -> Callable[[], float]:
    """Return a function that runs one first-order DARTS step on the baseline supernet."""
    torch.backends.cudnn.benchmark = True
    supernet = PlainSupernet(spec).to(device)
    alpha = nn.Parameter(1e-3 * torch.randn(spec.space.shape, device=device))
    adam = torch.optim.Adam([alpha], ARCHITECTURE_LR, (0.5, 0.999), weight_decay=1e-3)
    sgd = torch.optim.SGD(supernet.parameters(), LR, momentum=0.9, weight_decay=3e-4)
    batches = [_random_batch(batch, device) for _ in range(2)]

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


def our_step(
    batch: int,
    device: torch.device,
    recipe: str = "darts",
    space: SearchSpace | None = None,
    **flags: Any,
) -> Callable[[], float]:
    """Return a function that runs one step of hvdarts's architecture search, eagerly in fp32.

    If the recipe searches in several stages, as P-DARTS does, the last stage's supernet is used.
    """
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    flags = {"layers": SPEC.layers, "arch_start_epoch": 0, "precision": "fp32", **flags}
    request = RunRequest(recipe, {}, flags, options_type=SearchOptions)
    options = cast(ResolvedSearch, resolve(request, 1, DataTraits(SPEC.image_size)))
    sizes = {name: getattr(options, name) for name in ("network", "init_channels", "layers")}
    network = NetworkSpec(name="", classes=SPEC.classes, image_size=SPEC.image_size, **sizes)
    stages = SearchStages(options, network)
    supernet, architecture = stages.build(len(stages.all) - 1, space)
    optimizer = distributed_optimizer(supernet.to_device(device), options, World())
    learner, step_numbers = Architect(supernet, architecture, optimizer), count(1)
    factors = torch.tensor([1 / batch, 1], device=device)
    batches = [
        [DeviceBatch(to_channels_last(images), labels, None, factors, np.zeros(0), {})]
        for images, labels in (_random_batch(batch, device) for _ in range(2))
    ]

    def step() -> float:
        progress, rates = stages.progress(options.epochs - 1, next(step_numbers)), LrSetting(LR)
        optimizer.begin_step()
        learner.step(
            batches[0], batches[1], rates, progress, partial(optimizer.step, rates, ControlFlags())
        )
        return batch

    return step


def contenders(batch: int, device: torch.device) -> dict[str, Contender]:
    return {
        "search/plain": partial(plain_step, batch, device),
        "search/ours": partial(our_step, batch, device),
        "search/gdas": partial(our_step, batch, device, "gdas"),
        "search/pruned": lambda: our_step(batch, device, "pdarts", _pruned_space()),
        "search/pruned_plain": lambda: plain_step(
            batch, device, replace(SPEC, space=_pruned_space())
        ),
    }


def saved_megabytes(batch: int = 4) -> dict[str, list[float]]:
    """Return the MB per image that autograd saves in hvdarts's supernet and in a plain PyTorch one.

    Both run in fp32. hvdarts saves different tensors for the α update and for the weight update, so
    the larger of those two amounts is reported.
    """
    cpu = torch.device("cpu")
    images, _ = _random_batch(batch, cpu)
    baseline, supernet = PlainSupernet(SPEC), Supernet(SPEC).to_device(cpu)
    alpha = torch.zeros(SPEC.space.shape, requires_grad=True)
    baseline_bytes = bytes_saved_for_backward(lambda: baseline(images, alpha), baseline)
    our_bytes, mixing = 0, alpha.detach().softmax(2)[SPEC.kinds]
    for learning_alpha in (True, False):
        mixing.requires_grad_(learning_alpha)
        supernet.requires_grad_(not learning_alpha)
        our_bytes = max(
            our_bytes,
            bytes_saved_for_backward(lambda: supernet(to_channels_last(images), mixing), supernet),
        )
    return {
        "search_mb/plain": [baseline_bytes / batch / 1e6],
        "search_mb/ours": [our_bytes / batch / 1e6],
    }
