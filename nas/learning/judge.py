"""What a method's hooks may look at, and their way to score mixings on the architecture's part."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from hvdarts.inference.evaluation import AfterRound
from hvdarts.nas.learning.hooks import Interrupted
from hvdarts.nas.learning.learner import Learner
from hvdarts.nas.method import SupernetEvaluator
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runtime.precision import autocast
from hvdarts.training.data import TrainingData


class Judge(SupernetEvaluator):
    def __init__(
        self,
        learner: Learner,
        data: TrainingData,
        seed: int,
        ledger: DamageLedger | None = None,
        after_round: AfterRound = lambda done, total: False,
    ) -> None:
        """Without a `ledger` it is in the midst of an epoch, and cannot score."""
        self.supernet, self._learner = learner.supernet, learner
        self._data, self._seed, self._ledger, self._after_round = data, seed, ledger, after_round

    @property
    def alpha(self) -> Tensor:
        """A copy."""
        return self._learner.architecture.current_alpha().detach()

    @torch.no_grad()
    @torch.random.fork_rng(
        []
    )  # Each rank seeds its own batches, but a hook must draw alike on all.
    def top1(
        self, mixings: Sequence[Tensor], batches: int | None = None, training: bool = False
    ) -> Tensor:
        """Percent, for each of `mixings` in α's shape. All meet the same augmented batches.

        By default that is the whole part. With `training`, BatchNorm takes each batch's statistics.
        """
        if self._ledger is None:
            raise RuntimeError("top1 is for before_epoch and after_epoch")
        learner, data, epoch = self._learner, self._data, self._seed % 2**31
        flat, world, options = learner.optimizer.flat, learner.optimizer.world, learner.options
        steps = list(islice(data.sampler.steps(epoch), batches))
        feed = data.feed(steps, epoch, options.image_size, lambda _: None)
        hits = flat.weights.new_zeros(len(mixings) + 1, dtype=torch.float64)  # Then the images.
        architecture, statistics = learner.architecture, flat.copy_statistics()
        self.supernet.train(training)
        try:
            for done, step in enumerate(steps):
                ready = [next(feed) for _ in step.passes]
                for batch in ready:
                    self._ledger.note("val", batch.damaged, batch.outage)
                    hits[-1] += (batch.labels >= 0).sum()
                for i, weights in enumerate(mixings):
                    mixing = architecture.spread(
                        architecture.with_beta(weights.to(flat.weights.dtype))
                    )
                    given = mixing.to(data.device), (mixing != 0).tolist()
                    for batch in ready:
                        torch.manual_seed(epoch + int(batch.indices[0]))  # A candidate may draw.
                        with autocast(data.device, options.precision):
                            logits = self.supernet(batch.images, *given)
                        hits[i] += (logits.argmax(1) == batch.labels).sum()
                    wish = self._after_round(done * len(mixings) + i + 1, len(steps) * len(mixings))
                    if world.sum(torch.tensor([wish], dtype=torch.int32)).item():
                        raise Interrupted
        finally:
            flat.restore_statistics(statistics)
        total = world.sum(hits.cpu())
        return 100 * total[:-1] / total[-1].clamp(min=1)
