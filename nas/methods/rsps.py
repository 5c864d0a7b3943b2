"""Random search with weight sharing (Li and Talwalkar 2019).

Each step trains a random cell of the supernet. At the end, the best of many random cells is kept.
"""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import candidate_mask, darts_rule, top_k_mask

SCREENING_BATCHES = 10  # Every sampled cell is first scored on this many augmented batches.
# Then the best one in this many, but at least ten, are scored on all held-out images.
CELLS_PER_FINALIST = 100
NB201_IMAGES = 512  # In NAS-Bench-201, a cell is instead scored once, on unaugmented images.


class Rsps(Method):
    learns, sparse, by_source, takes = False, True, True, ("samples",)

    def _sample_cell(self) -> Tensor:
        """Return a random cell as an α-shaped 0/1 mask of its operations.

        Each node gets two incoming edges, with one operation on each.
        """
        kinds, edges, _ = shape = self.space.shape
        chances = torch.rand(shape).masked_fill(candidate_mask(self.space, ""), -torch.inf)
        return self.derive(top_k_mask(chances, 1) * (1 + torch.rand(kinds, edges, 1))).float()

    def state(self) -> dict[str, Tensor]:
        """Return the initial values of the two tensors that this search method updates.

        After the last epoch, many random cells are evaluated. `best` then becomes a 0/1 mask of the
        most accurate cell's operations. `merit` becomes, for each operation, the mean top-1
        accuracy of the evaluated cells that contain it.
        """
        return {"best": self._sample_cell(), "merit": torch.zeros(self.space.shape)}

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return self.best if progress.purpose == "score" else self._sample_cell()

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """After the last epoch, evaluate random cells in the supernet, and keep the most accurate.

        --samples sets how many cells are evaluated.
        """
        if progress.epoch < progress.epochs - 1:
            return
        cells = torch.stack([self._sample_cell() for _ in range(self.options.samples)])
        if self.space.skeleton == "nb201" and self.options.recipe_version:
            top1 = judge.unaugmented_top1(cells.unbind(), NB201_IMAGES)
            self.best = cells[top1.argmax()]
        else:
            top1 = judge.top1(cells.unbind(), SCREENING_BATCHES)
            count = max(len(cells) // CELLS_PER_FINALIST, min(len(cells), 10))
            finalists = cells[top_k_mask(top1, count)]
            self.best = finalists[judge.top1(finalists.unbind()).argmax()]
        self.merit = (cells * top1.view(-1, 1, 1, 1)).sum(0) / cells.sum(0).clamp(min=1)

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """Return a score for each operation, from which the discrete cell is derived.

        The operations of the most accurate random cell get the highest scores.
        """
        # `merit` ranks the runners-up, in case --max-skips or a budget rules out a candidate.
        return self.best + 1e-4 * self.merit

    def derive(self, scores: Tensor) -> Tensor:
        return darts_rule(self.space, scores, with_none=True)
