"""FairDARTS (Chu et al. 2020): each candidate has a sigmoid of its own, pushed towards 0 or 1."""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress
from hvdarts.nas.spaces.rules import highest, keepable, places
from hvdarts.utils.errors import UsageError


class FairDarts(Method):
    takes = ("derive", "threshold")

    def check(self) -> None:
        if self.options.derive == "edge" and self.space.skeleton != "darts":
            raise UsageError(
                "--derive edge may keep two candidates on an edge, and NAS-Bench-201 has one. "
                "Use --derive sparse or darts."
            )
        if self.options.edge_normalisation and self.options.derive != "darts":
            raise UsageError(
                "--edge-normalisation scales the weights that --threshold judges. Leave it out, "
                "or use --derive darts."
            )

    def start(self, shape: tuple[int, int, int]) -> Tensor:
        return torch.zeros(shape)

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return alpha.sigmoid()

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor:
        return -10 * (alpha.sigmoid() - 0.5)[~places(self.space, "")].square().mean()

    def derive(self, scores: Tensor) -> Tensor:
        rule = self.options.derive
        kept = (
            highest(keepable(self.space, scores), 2) if rule == "edge" else super().derive(scores)
        )
        return kept if rule == "darts" else kept & (scores >= self.options.threshold)
