"""Lets a search method inspect the supernet, and measure its accuracy on held-out images."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from hvdarts.inference.evaluation import AfterRound
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.hooks import ScoringInterrupted
from hvdarts.nas.method import SupernetEvaluator
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runtime.precision import autocast
from hvdarts.training.data import TrainingData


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
        self._data, self._seed, self._ledger, self._after_round = data, seed, ledger, after_round

    @property
    def alpha(self) -> Tensor:
        """Return a detached copy of the architecture parameters (α)."""
        return self._architect.architecture.current_alpha().detach()

    # Scoring seeds each batch, and the ranks have different batches. Forking the generator keeps
    # the hook's later random numbers equal on all ranks.
    @torch.no_grad()
    @torch.random.fork_rng([])
    def top1(
        self, mixings: Sequence[Tensor], batches: int | None = None, training: bool = False
    ) -> Tensor:
        """Return the supernet's top-1 accuracy (%) on held-out images, once for each of `mixings`.

        Each entry of `mixings` holds operation weights in α's shape. `batches` limits the number of
        batches. If `training` is true, BatchNorm uses batch statistics, but its running statistics
        are left unchanged. All ranks must call this together.
        """
        if self._ledger is None:
            raise RuntimeError("judge.top1 can be called only in before_epoch and after_epoch")
        architect, data, epoch = self._architect, self._data, self._seed % 2**31
        flat = architect.optimizer.flat
        world = architect.optimizer.world
        options = architect.options
        steps = list(islice(data.sampler.steps(epoch), batches))
        feed = data.feed(steps, epoch, options.image_size, lambda _: None)
        # The correct predictions under each mixing, followed by the number of images.
        hits = flat.weights.new_zeros(len(mixings) + 1, dtype=torch.float64)
        architecture, statistics = architect.architecture, flat.copy_statistics()
        self.supernet.train(training)
        try:
            for done, step in enumerate(steps):
                micro_batches = [next(feed) for _ in step.micro_batches]
                for batch in micro_batches:
                    self._ledger.record("val", batch.damaged, batch.outage)
                    hits[-1] += (batch.labels >= 0).sum()
                for i, weights in enumerate(mixings):
                    mixing = architecture.to_columns(
                        architecture.apply_beta(weights.to(flat.weights.dtype))
                    )
                    inputs = mixing.to(data.device), (mixing != 0).tolist()
                    for batch in micro_batches:
                        # A candidate may use random numbers.
                        torch.manual_seed(epoch + int(batch.indices[0]))
                        with autocast(data.device, options.precision):
                            logits = self.supernet(batch.images, *inputs)
                        hits[i] += (logits.argmax(1) == batch.labels).sum()
                    stop = self._after_round(done * len(mixings) + i + 1, len(steps) * len(mixings))
                    if world.sum(torch.tensor([stop], dtype=torch.int32)).item():
                        raise ScoringInterrupted
        finally:
            flat.restore_statistics(statistics)
        total = world.sum(hits.cpu())
        return 100 * total[:-1] / total[-1].clamp(min=1)
