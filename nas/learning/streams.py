"""A search's two streams of batches: the weights', whose epochs are the run's, and α's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from hvdarts.exchange.base import Exchange
from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.loaders.files.source import Dataset
from hvdarts.nas.options import ResolvedSearch
from hvdarts.runtime.machine import Machine
from hvdarts.training.data import Ready, TrainingData
from hvdarts.training.task import Turn
from hvdarts.utils.draws import Purpose, derive_seed


class Streams:
    def __init__(
        self,
        parts: Dataset,
        settings: Preprocessing,
        options: ResolvedSearch,
        machine: Machine,
        optimizer: Exchange,
    ) -> None:
        """`parts.val` is the architecture's part of the training set."""
        batch = min(options.global_batch_size, len(parts.val))
        seed = derive_seed(options.seed, Purpose.SEARCH)
        own, self._size = replace(options, global_batch_size=batch, seed=seed), options.image_size
        self.weights = TrainingData(parts, settings, options, machine, optimizer)
        self.alpha = TrainingData(
            replace(parts, train=parts.val), settings, own, machine, optimizer
        )

    def pass_sizes(self, learns: bool) -> set[int]:
        others = self.alpha.sampler.pass_sizes()[1] if learns else []
        return self.weights.sampler.own_pass_sizes() | set(others)

    def start(self, epoch: int, cursor: int) -> None:
        sampler = self.weights.sampler
        self.feed = self.weights.feed(
            sampler.steps(epoch, cursor), epoch, self._size, lambda _: None
        )
        self._steps = self._alpha_steps(
            epoch * sampler.steps_per_epoch + cursor // sampler.global_batch
        )

    def _alpha_steps(self, first: int) -> Iterator[list[Ready]]:
        """This rank's passes in each step from `first`. The stream has epochs of its own."""
        sampler = self.alpha.sampler
        length = sampler.images // sampler.global_batch  # A short last batch is left out.
        for epoch in count(first // length):
            place = max(first - epoch * length, 0)
            steps = list(islice(sampler.steps(epoch, place * sampler.global_batch), length - place))
            feed = self.alpha.feed(steps, epoch, self._size, lambda _: None)
            for step in steps:
                yield [next(feed) for _ in step.passes]

    def batches(self, turn: Turn, learns: bool) -> tuple[list[Ready], list[Ready]]:
        """The weights' for this step, and α's if it `learns`."""
        training = [next(self.feed) for _ in turn.step.passes]
        validation = next(self._steps) if learns else []
        for split, batches in (("train", training), ("val", validation)):
            for batch in batches:
                turn.note(split, batch.damaged, batch.outage)
        if any(batch.outage for batch in training):  # Then the architecture must not move either.
            for batch in validation:
                batch.factors.fill_(math.nan)
        return training, validation

    @property
    def waited(self) -> float:
        return self.weights.loader.waited + self.alpha.loader.waited

    def close(self) -> None:
        self.weights.loader.close()
        self.alpha.loader.close()
