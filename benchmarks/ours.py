"""Builds hvdarts's network, optimizer and training step for benchmarks, as train.py would."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdarts.config.options import ResolvedTraining
from hvdarts.config.request import RunRequest
from hvdarts.exchange.base import ControlFlags, WorkerPosition
from hvdarts.exchange.world import World
from hvdarts.inference.loss import SmoothedCrossEntropy
from hvdarts.loaders.batches.prefetch import StreamPrefetcher
from hvdarts.loaders.batches.sampler import StepSamples
from hvdarts.loaders.files.source import ArrayStore, Dataset, ImageSource, NameList
from hvdarts.models.build import initial_network
from hvdarts.runtime.machine import configure_machine
from hvdarts.runtime.precision import choose_precision
from hvdarts.training.classification import ClassificationTask
from hvdarts.training.data import DeviceBatch, TrainingData
from hvdarts.training.fusing.cache import KernelCache
from hvdarts.training.fusing.choice import choose_kernels
from hvdarts.training.fusing.trial import KernelWorkload
from hvdarts.training.optimizer import distributed_optimizer
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.new_run import new_experiment
from hvdarts.training.task import StepContext
from hvdarts.utils.options import extract_options


def make_task(
    arch: str, batch: int, world: World | None = None, **flags: Any
) -> ClassificationTask:
    """Return an object that trains the ImageNet network of the cell `arch` on dummy data.

    The network has width 48, 14 cells, 1,000 classes and the auxiliary head. `flags` are train.py
    options, such as `precision="fp32"`.
    """
    world = world or World()
    count = batch * world.size
    store = ArrayStore(np.zeros((count, 1, 2), np.uint8))
    source = ImageSource(
        NameList.from_strings(["-"] * count), list(map(str, range(1000))), np.zeros(count), store
    )
    source = replace(source, hashes=np.zeros((count, 2), np.int64))  # No hash is known.
    dataset = Dataset("", source, source)
    flags = {"arch": arch, "batch_size": batch, "learning_rate": 0.01, "num_workers": 0, **flags}
    flags |= {"network": "imagenet"}  # Otherwise the tiny dummy images would select the CIFAR one.
    flags |= {"recipe": "msr-darts"}  # Their small number would select another recipe.
    experiment, _ = new_experiment(RunRequest("msr-darts", {}, flags), dataset, world.size)
    options = extract_options(ResolvedTraining, experiment.options)
    machine = configure_machine(options, world)
    precision = choose_precision(options.precision, None, machine.device)
    work = KernelWorkload(spec=experiment.network, batch=batch, precision=precision)
    choice = choose_kernels(options.kernels, work, world, machine.device, cache=KernelCache(None))
    if choice.lines or choice.warnings:
        print(*choice.lines, *choice.warnings, sep="\n", flush=True)
    options = replace(options, precision=precision, kernels=choice.kernels)
    network = initial_network(experiment.network, 0, {}, machine.device)
    optimizer = distributed_optimizer(network, options, world)
    data = TrainingData(dataset, experiment.preprocessing, options, machine, optimizer)
    loss = extract_options(SmoothedCrossEntropy, options)
    schedule = extract_options(Schedule, options)
    task = ClassificationTask(network, optimizer, data, loss, schedule, options)
    task.load_state_dict(None)
    return task


def random_batch(batch: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    images = torch.randn(batch, 3, size, size, device=device)
    return images, torch.randint(1000, (batch,), device=device)


def make_step(task: ClassificationTask, batch: int) -> Callable[..., float]:
    """Return a function that runs one training step on a fixed batch and returns the batch size.

    The step starts from normalised images on the device, and ends with updated weights.
    """
    device, indices, place = task.data.device, np.arange(batch), WorkerPosition()
    images, labels = random_batch(batch, task.network.spec.image_size, device)
    images = images.contiguous(memory_format=torch.channels_last)
    ready = DeviceBatch(
        images, labels, None, torch.tensor([1 / batch, 1], device=device), indices, {}
    )
    task.data.feed = lambda *_: StreamPrefetcher(itertools.repeat(ready), None)  # type: ignore[method-assign]
    turn = StepContext(
        StepSamples(0, batch, [indices]), 1, lambda *_: None, lambda: (ControlFlags(), place)
    )
    steps = task.train(0, 0, itertools.repeat(turn))

    def step(last: bool = False) -> float:
        nonlocal place
        place = WorkerPosition(0, place.step + 1, last)
        applied = next(steps).outcome.applied
        if task.warnings or (not applied and task.optimizer.failures):
            raise RuntimeError(task.warnings or "the step was not finite")
        return batch

    return step
