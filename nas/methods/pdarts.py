"""P-DARTS (Chen et al. 2019): each stage starts afresh, deeper and with fewer candidates."""

import math

import torch
from torch import Tensor, nn

from hvdarts.nas.method import Draws, Method, Progress, Stage, SupernetEvaluator, even_spans
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.rules import strongest
from hvdarts.nas.spaces.space import SKIP, Space
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.utils.errors import UsageError

GROWTH = 6 / 17  # From stage to stage, as a share of the last one's cells: 5, 11, 17.
DECAY = 0.2  # Of the dropout, in each epoch in which α learns.


class Dropout(nn.Module):
    """Its rate is a tensor, so that a CUDA graph follows it."""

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

    def __init__(self, options: ResolvedSearch, space: Space) -> None:
        super().__init__(options, space)
        self.dropout = Dropout()

    def stages(self) -> list[Stage]:
        options, keeps = self.options, (None, *self.options.stage_candidates)
        if len(options.skip_dropout) not in (0, len(keeps)):
            raise UsageError(f"--skip-dropout takes a rate for each stage. Give {len(keeps)}.")
        last, growth = len(keeps) - 1, round(GROWTH * options.layers)
        return [
            Stage(span, keeps[i], afresh=True, layers=max(options.layers - (last - i) * growth, 3))
            for i, span in enumerate(even_spans(options.epochs, len(keeps)))
        ]

    def adapt(self, edges: MixedEdges) -> None:
        if edges.stride == 1 and any(self.options.skip_dropout):
            edges.follow(SKIP, self.dropout)

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        rates, learnt = self.options.skip_dropout, progress.epoch - self.options.arch_start_epoch
        falling = (progress.epochs - 1 - progress.epoch) / progress.epochs
        share = falling if learnt < 0 else math.exp(-DECAY * learnt)
        self.dropout.rate.fill_(rates[progress.stage] * share if rates else 0)

    def derive(self, scores: Tensor) -> Tensor:
        return strongest(self.space, scores, last=True)
