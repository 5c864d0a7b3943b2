"""P-DARTS (Chen et al. 2019): each stage trains a new, deeper supernet with fewer candidates."""

import math

import torch
from torch import Tensor, nn

from hvdarts.nas.method import Draws, Method, Progress, Stage, SupernetEvaluator, split_epochs
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.rules import darts_rule
from hvdarts.nas.spaces.space import SKIP, SearchSpace
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.utils.errors import UsageError

# Cells added per stage, as a share of the last stage's. The paper has 5, 11, 17.
DEPTH_GROWTH = 6 / 17
DROPOUT_DECAY = (
    0.2  # The skip dropout falls by a factor of exp(-0.2) in each epoch in which α learns.
)


class SkipDropout(nn.Module):
    """Dropout whose rate is a tensor, so that a captured CUDA graph sees changes to the rate."""

    rate: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rate", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        kept = torch.rand_like(x, dtype=torch.float32) >= self.rate
        return x * kept * (1 / (1 - self.rate)).to(x.dtype)


class PDarts(Method):
    by_source, takes = True, ("stage_candidates", "skip_dropout")

    def __init__(self, options: ResolvedSearch, space: SearchSpace) -> None:
        super().__init__(options, space)
        self.dropout = SkipDropout()

    def stages(self) -> list[Stage]:
        options, keeps = self.options, (None, *self.options.stage_candidates)
        if len(options.skip_dropout) not in (0, len(keeps)):
            raise UsageError(f"--skip-dropout takes a rate for each stage. Give {len(keeps)}.")
        last, growth = len(keeps) - 1, round(DEPTH_GROWTH * options.layers)
        return [
            Stage(span, keeps[i], afresh=True, layers=max(options.layers - (last - i) * growth, 3))
            for i, span in enumerate(split_epochs(options.epochs, len(keeps)))
        ]

    def adapt(self, edges: MixedEdges) -> None:
        """Add dropout after the identity skip connections."""
        if edges.stride == 1 and any(self.options.skip_dropout):
            edges.follow(SKIP, self.dropout)

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Set the dropout rate of the skip connections for this epoch.

        While only the weights train, the rate falls linearly. When α starts to train, the rate
        returns to its initial value and then decays exponentially.
        """
        rates = self.options.skip_dropout
        alpha_epochs = progress.epoch - self.options.arch_start_epoch
        linear_share = (progress.epochs - 1 - progress.epoch) / progress.epochs
        share = linear_share if alpha_epochs < 0 else math.exp(-DROPOUT_DECAY * alpha_epochs)
        self.dropout.rate.fill_(rates[progress.stage] * share if rates else 0)

    def derive(self, scores: Tensor) -> Tensor:
        return darts_rule(self.space, scores, last=True)
