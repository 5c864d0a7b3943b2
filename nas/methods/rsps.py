"""Random search with weight sharing (Li and Talwalkar 2019): train on random cells, then pick."""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import highest, places, strongest

FIRST_BATCHES = 10  # That score every cell.
ONE_IN = 100  # Of the cells, the best are scored on the whole part.


class Rsps(Method):
    learns, sparse, by_source, takes = False, True, True, ("samples",)

    def _drawn(self) -> Tensor:
        """A candidate for each edge, and apart from that, two edges for each node."""
        kinds, edges, _ = shape = self.space.shape
        chances = torch.rand(shape).masked_fill(places(self.space, ""), -torch.inf)
        return self.derive(highest(chances, 1) * (1 + torch.rand(kinds, edges, 1))).float()

    def state(self) -> dict[str, Tensor]:
        """`merit` is the mean top-1 of the cells that hold a candidate."""
        return {"best": self._drawn(), "merit": torch.zeros(self.space.shape)}

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return self.best if progress.purpose == "score" else self._drawn()

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        if progress.epoch < progress.epochs - 1:
            return
        cells = torch.stack([self._drawn() for _ in range(self.options.samples)])
        first = judge.top1(cells.unbind(), FIRST_BATCHES)
        self.merit = (cells * first.view(-1, 1, 1, 1)).sum(0) / cells.sum(0).clamp(min=1)
        finalists = cells[highest(first, max(len(cells) // ONE_IN, min(len(cells), 10)))]
        self.best = finalists[judge.top1(finalists.unbind()).argmax()]

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """The small term says what comes next, where a limit rules a choice out."""
        return self.best + 1e-4 * self.merit

    def derive(self, scores: Tensor) -> Tensor:
        return strongest(self.space, scores, with_none=True)
