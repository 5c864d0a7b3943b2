"""Lets a search method inspect the supernet, and measure its accuracy on held-out images."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from hvdarts.inference.evaluation import AfterRound
from hvdarts.loaders.batches.sampler import evaluation_rounds
from hvdarts.loaders.batches.worker import BatchRequest
from hvdarts.models.ops.fingerprints import digest
from hvdarts.models.ops.seeding import seeded
from hvdarts.nas.learning.agreement import TOP1_CALLS, require_agreement
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.hooks import ScoringInterrupted
from hvdarts.nas.method import SupernetEvaluator
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runtime.precision import autocast
from hvdarts.training.data import DeviceBatch, TrainingData
from hvdarts.utils.rng import permutation


class HeldOutEvaluator(SupernetEvaluator):
    """Measures the supernet's accuracy on held-out images, under any given mixing weights.

    An instance is passed as the `judge` argument to a search method's callbacks, such as
    `before_epoch`.
    """

    def __init__(
        self,
        architect: Architect,
        data: TrainingData,
        seed: int,
        ledger: DamagedImageTracker | None = None,
        after_round: AfterRound = lambda done, total: False,
    ) -> None:
        """Create an evaluator that measures the supernet's accuracy on the images in `data`.

        `ledger` records unreadable images; `self.top1` cannot run without it. `after_round` is a
        progress callback, and can return True to stop the evaluation.
        """
        self.supernet, self._architect = architect.supernet, architect
        self._data, self._ledger, self._after_round = data, ledger, after_round
        self._seed = seed % 2**31

    @property
    def alpha(self) -> Tensor:
        """Return a detached copy of the architecture parameters (α)."""
        return self._architect.architecture.current_alpha().detach()

    def top1(
        self, mixings: Sequence[Tensor], batches: int | None = None, training: bool = False
    ) -> Tensor:
        """Return the supernet's top-1 accuracy (%) on held-out images, once for each of `mixings`.

        Each entry of `mixings` holds operation weights in α's shape. `batches` limits the number of
        batches. If `training` is true, BatchNorm uses batch statistics, but its running statistics
        are left unchanged. All ranks must call this together.
        """
        data, image_size = self._data, self._architect.options.image_size
        steps = list(islice(data.sampler.steps(self._seed), batches))

        def rounds() -> Iterator[list[DeviceBatch]]:
            feed = data.feed(steps, self._seed, image_size, lambda _: None)
            for step in steps:
                yield [next(feed) for _ in step.micro_batches]

        return self._accuracies(mixings, rounds(), len(steps), training)

    def unaugmented_top1(self, mixings: Sequence[Tensor], images: int) -> Tensor:
        """Return accuracies as `top1` does, but on `images` random held-out images, unaugmented."""
        data, world = self._data, self._architect.optimizer.world
        chosen = permutation((self._seed,), data.sampler.images)[:images]
        positions = evaluation_rounds(len(chosen), data.val_batch_size, world.rank, world.size)
        shares = [chosen[share] for share in positions]

        def rounds() -> Iterator[list[DeviceBatch]]:
            loaded = data.loader.batches(
                [BatchRequest("train", indices) for indices in shares if len(indices)]
            )
            for indices in shares:
                if len(indices):
                    raw = next(loaded)
                    inputs = data.augmenter(raw.images), raw.labels, None, torch.ones(2)
                    yield [DeviceBatch(*inputs, indices, raw.damaged, raw.outage)]
                else:
                    yield []

        return self._accuracies(mixings, rounds(), len(shares), training=False)

    @torch.no_grad()
    def _accuracies(
        self,
        mixings: Sequence[Tensor],
        rounds: Iterator[list[DeviceBatch]],
        round_count: int,
        training: bool,
    ) -> Tensor:
        """Return the top-1 accuracy (%) under each of `mixings`, over all ranks' batches.

        `rounds` yields this rank's micro-batches `round_count` times.
        """
        if self._ledger is None:
            raise RuntimeError("judge.top1 can be called only in before_epoch and after_epoch")
        architecture, device = self._architect.architecture, self._data.device
        flat, world = self._architect.optimizer.flat, self._architect.optimizer.world
        if architecture.hooks.file:
            call = [*map(digest, mixings), round_count, training]
            require_agreement(world, architecture.hooks.name, {TOP1_CALLS: call})
        # The correct predictions under each mixing, followed by the number of images.
        hits = flat.weights.new_zeros(len(mixings) + 1, dtype=torch.float64)
        statistics = flat.copy_statistics()
        self.supernet.train(training)
        try:
            for done, micro_batches in enumerate(rounds):
                for batch in micro_batches:
                    self._ledger.record("val", batch.damaged, batch.outage)
                    hits[-1] += (batch.labels >= 0).sum()
                for i, weights in enumerate(mixings):
                    mixing = architecture.to_columns(
                        architecture.apply_beta(weights.to(flat.weights.dtype))
                    )
                    inputs = mixing.to(device), (mixing != 0).tolist()
                    for batch in micro_batches:
                        # A layer may use random numbers. The ranks have different batches, so
                        # these must not affect the numbers that the hook draws afterwards.
                        with (
                            seeded(self._seed + int(batch.indices[0])),
                            autocast(device, self._architect.options.precision),
                        ):
                            logits = self.supernet(batch.images, *inputs)
                        hits[i] += (logits.argmax(1) == batch.labels).sum()
                    passes = done * len(mixings) + i + 1
                    stop = self._after_round(passes, round_count * len(mixings))
                    if world.sum(torch.tensor([stop], dtype=torch.int32)).item():
                        raise ScoringInterrupted
        finally:
            flat.restore_statistics(statistics)
        total = world.sum(hits.cpu())
        return 100 * total[:-1] / total[-1].clamp(min=1)
