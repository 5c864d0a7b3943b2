"""Loads a search's two streams of batches: one trains the weights, the other trains α."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from hvdarts.exchange.base import Exchange
from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.loaders.files.source import Dataset
from hvdarts.nas.options import ResolvedSearch
from hvdarts.runtime.machine import Machine
from hvdarts.training.data import DeviceBatch, TrainingData
from hvdarts.training.task import StepContext
from hvdarts.utils.rng import Purpose, derive_seed


class BatchStreams:
    """Supplies each search step with a training batch for the weights and a held-out batch for α.

    An epoch is one pass over the training images. The held-out images start over whenever they run
    out, even in the middle of an epoch.
    """

    def __init__(
        self,
        splits: Dataset,
        settings: Preprocessing,
        options: ResolvedSearch,
        machine: Machine,
        optimizer: Exchange,
    ) -> None:
        """Create one loader for the weights (`splits.train`) and one for α (`splits.val`)."""
        alpha_batch_size = min(options.global_batch_size, len(splits.val))
        seed = derive_seed(options.seed, Purpose.SEARCH)
        alpha_options = replace(options, global_batch_size=alpha_batch_size, seed=seed)
        self._image_size = options.image_size
        self.weights = TrainingData(splits, settings, options, machine, optimizer)
        self.alpha = TrainingData(
            replace(splits, train=splits.val), settings, alpha_options, machine, optimizer
        )

    def micro_batch_sizes(self, learns: bool) -> set[int]:
        """Return every micro-batch size that this rank will see.

        If `learns` is true, α is being trained, so the held-out batches' sizes are included too.
        """
        alpha_sizes = self.alpha.sampler.micro_batch_counts_and_sizes()[1] if learns else []
        return self.weights.sampler.local_micro_batch_sizes() | set(alpha_sizes)

    def start(self, epoch: int, cursor: int) -> None:
        """Start loading `epoch`'s training and held-out batches, skipping the steps already done.

        `cursor` is the number of training images that this epoch has already used.
        """
        sampler = self.weights.sampler
        self.feed = self.weights.feed(
            sampler.steps(epoch, cursor), epoch, self._image_size, lambda _: None
        )
        self._steps = self._alpha_steps(
            epoch * sampler.steps_per_epoch + cursor // sampler.global_batch
        )

    def _alpha_steps(self, first: int) -> Iterator[list[DeviceBatch]]:
        """Yield, for each search step, this rank's held-out micro-batches for training α.

        `first` is the step to start at, counted over the whole run.
        """
        sampler = self.alpha.sampler
        steps_per_epoch = sampler.images // sampler.global_batch  # A short last batch is left out.
        for epoch in count(first // steps_per_epoch):
            offset = max(first - epoch * steps_per_epoch, 0)
            steps = list(
                islice(
                    sampler.steps(epoch, offset * sampler.global_batch), steps_per_epoch - offset
                )
            )
            feed = self.alpha.feed(steps, epoch, self._image_size, lambda _: None)
            for step in steps:
                yield [next(feed) for _ in step.micro_batches]

    def batches(
        self, turn: StepContext, learns: bool
    ) -> tuple[list[DeviceBatch], list[DeviceBatch]]:
        """Return this step's training micro-batches (for the weights) and held-out ones (for α).

        The second list is empty if `learns` is false, meaning that α is not being trained.
        """
        training = [next(self.feed) for _ in turn.step.micro_batches]
        validation = next(self._steps) if learns else []
        for split, batches in (("train", training), ("val", validation)):
            for batch in batches:
                turn.report_damage(split, batch.damaged, batch.outage)
        # A storage outage skips the weights' update, so α's update must be skipped too.
        if any(batch.outage for batch in training):
            for batch in validation:
                batch.loss_factors.fill_(math.nan)
        return training, validation

    @property
    def wait_seconds(self) -> float:
        """Return the seconds spent so far waiting for training batches and held-out batches."""
        return self.weights.loader.wait_seconds + self.alpha.loader.wait_seconds

    def close(self) -> None:
        self.weights.loader.close()
        self.alpha.loader.close()
