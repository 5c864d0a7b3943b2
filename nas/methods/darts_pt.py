"""DARTS-PT (Wang et al. 2021), which discretizes a trained supernet by perturbation.

It keeps the operations and edges whose removal lowers the supernet's accuracy the most.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import mask_unkeepable


class DartsPt(Method):
    sparse = by_source = continues = True
    decisions: Tensor

    def state(self) -> dict[str, Tensor]:
        return {
            "decided": torch.zeros(self.space.shape, dtype=torch.bool),  # The chosen candidates.
            "struck": torch.zeros(self.space.shape[:2], dtype=torch.bool),  # The removed edges.
            "decisions": torch.tensor(0),
        }

    def _projected_weights(self, alpha: Tensor) -> Tensor:
        """Return the mixing weights of the partly discretized supernet.

        They are one-hot on an edge whose operation is chosen, 0 on a removed edge, and otherwise
        softmax(α).
        """
        settled = self.decided.any(2, keepdim=True)
        return torch.where(settled, self.decided, alpha.softmax(2)) * ~self.struck.unsqueeze(2)

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return self._projected_weights(alpha)

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """Return a score for each operation, from which the discrete cell is derived.

        The operations that DARTS-PT has already selected by perturbation get the highest scores.
        """
        # The two small terms rank the runners-up, in case --max-skips or a budget rules out a
        # chosen operation.
        return (
            self._projected_weights(alpha)
            + 1e-2 * ~self.struck.unsqueeze(2)
            + 1e-3 * alpha.softmax(2)
        )

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Discretize part of the supernet, so that the whole cell is decided by the last epoch.

        DARTS-PT first picks one operation for each edge, then two incoming edges for each node.
        These choices are spread evenly over the epochs.
        """
        edges = len(self.space.edges)
        total = edges + len(self._crowded_nodes(torch.zeros(edges, dtype=torch.bool)))
        # Rounding up gives the authors' epochs in NAS-Bench-201: 0, 5, 10, 15, 20 and 24.
        rounded = math.ceil if self.options.recipe_version else math.floor
        epochs = (rounded(i * (progress.epochs - 1) / (total - 1)) for i in range(total))
        due = sum(epoch <= progress.epoch for epoch in epochs)
        for number in range(int(self.decisions), due):
            decide = self._choose_candidate if number < edges else self._choose_edges
            for kind in range(len(self.space.kinds)):
                decide(judge, draws, kind)
            self.decisions += 1

    def _crowded_nodes(self, removed: Tensor) -> list[list[int]]:
        """Find the nodes with more than two incoming edges, and return each such node's edges.

        Edges that are True in the mask `removed` are ignored.
        """
        if self.space.skeleton != "darts":
            return []
        nodes = range(self.space.nodes)
        remaining = (
            [edge for edge in self.space.edges_into(node) if not removed[edge]] for node in nodes
        )
        return [edges for edges in remaining if len(edges) > 2]

    def _top1_without_each(
        self, judge: SupernetEvaluator, indices: Sequence[tuple[int, ...]]
    ) -> Tensor:
        """Remove each of several operations or edges in turn, and return the supernet's accuracies.

        Each of `indices` points into α: (cell type, edge, operation), or (cell type, edge).
        """
        mixings = [self._projected_weights(judge.alpha) for _ in indices]
        for mixing, index in zip(mixings, indices, strict=True):
            mixing[index] = 0
        return judge.top1(mixings, training=True)

    def _choose_candidate(self, judge: SupernetEvaluator, draws: Draws, kind: int) -> None:
        """Pick a random edge that still mixes its candidates, and select one operation for it.

        The selected operation is the one whose removal lowers the supernet's accuracy the most.
        `kind` is 0 for the normal cell and 1 for the reduction cell.
        """
        open_edges = (~self.decided[kind].any(1)).nonzero().flatten().tolist()
        edge = open_edges[draws.below(len(open_edges))]
        offered = (
            mask_unkeepable(self.space, judge.alpha)[kind, edge].isfinite().nonzero().flatten()
        )
        indices = [(kind, edge, slot) for slot in offered.tolist()]
        self.decided[indices[self._top1_without_each(judge, indices).argmin()]] = True

    def _choose_edges(self, judge: SupernetEvaluator, draws: Draws, kind: int) -> None:
        """Pick a random node with more than two incoming edges, and prune it to two.

        Edges are removed one by one, each time the edge whose removal harms accuracy the least.
        `kind` is 0 for the normal cell and 1 for the reduction cell.
        """
        crowded = self._crowded_nodes(self.struck[kind])
        remaining = crowded[draws.below(len(crowded))][::-1]  # In a tie, the later edge is removed.
        while len(remaining) > 2:
            scores = self._top1_without_each(judge, [(kind, edge) for edge in remaining])
            self.struck[kind, remaining.pop(int(scores.argmax()))] = True
