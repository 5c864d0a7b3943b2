"""DARTS-PT (Wang et al. 2021): keep what a finished supernet misses most when it is taken away."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import keepable


class DartsPt(Method):
    sparse = by_source = continues = True
    decisions: Tensor

    def state(self) -> dict[str, Tensor]:
        return {
            "decided": torch.zeros(self.space.shape, dtype=torch.bool),  # An edge's one candidate.
            "struck": torch.zeros(self.space.shape[:2], dtype=torch.bool),  # Edges.
            "decisions": torch.tensor(0),
        }

    def _mixed(self, alpha: Tensor) -> Tensor:
        settled = self.decided.any(2, keepdim=True)
        return torch.where(settled, self.decided, alpha.softmax(2)) * ~self.struck.unsqueeze(2)

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return self._mixed(alpha)

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """The small terms say what comes next, where a limit rules a choice out."""
        return self._mixed(alpha) + 1e-2 * ~self.struck.unsqueeze(2) + 1e-3 * alpha.softmax(2)

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """The decisions are spread evenly, from the first epoch to the last."""
        edges = len(self.space.edges)
        total = edges + len(self._crowded(torch.zeros(edges, dtype=torch.bool)))
        due = (
            i for i in range(total) if i * (progress.epochs - 1) // (total - 1) <= progress.epoch
        )
        for number in range(int(self.decisions), max(due) + 1):
            for kind in range(len(self.space.kinds)):
                (self._choose_candidate if number < edges else self._choose_edges)(
                    judge, draws, kind
                )
            self.decisions += 1

    def _crowded(self, struck: Tensor) -> list[list[int]]:
        """The edges left, for each node that has more than it may keep."""
        nodes = range(self.space.nodes * (self.space.skeleton == "darts"))
        left = ([edge for edge in self.space.into(node) if not struck[edge]] for node in nodes)
        return [edges for edges in left if len(edges) > 2]

    def _without_each(self, judge: SupernetEvaluator, parts: Sequence[tuple[int, ...]]) -> Tensor:
        mixings = [self._mixed(judge.alpha) for _ in parts]
        for mixing, part in zip(mixings, parts, strict=True):
            mixing[part] = 0
        return judge.top1(mixings, training=True)

    def _choose_candidate(self, judge: SupernetEvaluator, draws: Draws, kind: int) -> None:
        open_edges = (~self.decided[kind].any(1)).nonzero().flatten().tolist()
        edge = open_edges[draws.below(len(open_edges))]
        offered = keepable(self.space, judge.alpha)[kind, edge].isfinite().nonzero().flatten()
        parts = [(kind, edge, place) for place in offered.tolist()]
        self.decided[parts[self._without_each(judge, parts).argmin()]] = True

    def _choose_edges(self, judge: SupernetEvaluator, draws: Draws, kind: int) -> None:
        crowded = self._crowded(self.struck[kind])
        left = crowded[draws.below(len(crowded))][::-1]  # Of equals, the later one goes.
        while len(left) > 2:
            scores = self._without_each(judge, [(kind, edge) for edge in left])
            self.struck[kind, left.pop(int(scores.argmax()))] = True
