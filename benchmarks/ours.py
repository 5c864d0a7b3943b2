"""The product's own objects, built the way train.py builds them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config.request import Request
from exchange.base import Place, Votes
from exchange.optimizer import Rates
from exchange.world import World
from loaders.source import ArrayStore, Dataset, Names, Source
from runtime.machine import claim_machine
from training.run import Run
from training.start.settle import fresh_experiment


def make_run(arch: str, batch: int, world: World | None = None, **flags: Any) -> Run:
    """Width 48, 14 cells, 1,000 classes and the auxiliary head."""
    world = world or World()
    count = batch * world.size
    store = ArrayStore(np.zeros((count, 1, 2), np.uint8))
    source = Source(Names.of(["-"] * count), list(map(str, range(1000))), np.zeros(count), store)
    dataset = Dataset("", source, source)
    request = Request(
        "msr-darts", {}, {"arch": arch, "batch_size": batch, "num_workers": 0, **flags}
    )
    experiment = fresh_experiment(request, dataset, world.size)
    run = Run(experiment, dataset, world, claim_machine(experiment.options, world))
    run.take_state_from_rank_0()
    run.network.train()
    return run


def random_batch(batch: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, size, size, device=device), torch.randint(
        1000, (batch,), device=device
    )


def stepper(run: Run, batch: int) -> Callable[..., float]:
    """One whole step, from normalised images on the device to updated weights."""
    device = run.machine.device
    images, labels = random_batch(batch, run.network.spec.image_size, device)
    images = images.contiguous(memory_format=torch.channels_last)
    factors = torch.tensor([1 / batch, 1], device=device)
    run.passes.prepare_graphs(0, [batch])

    def step(last: bool = False) -> float:
        run.progress.step += 1
        run.exchange.begin_step()
        run.passes.learn(images, labels, None, factors)
        outcome = run.exchange.step(Rates(0.01), Votes(), Place(0, run.progress.step, last))
        if run.passes.warnings or (not outcome.applied and run.exchange.failures):
            raise RuntimeError(run.passes.warnings or "the step was not finite")
        return batch

    return step
