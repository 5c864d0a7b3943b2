"""FairDARTS (Chu et al. 2020), which weights each candidate by a sigmoid instead of a softmax."""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress
from hvdarts.nas.spaces.rules import candidate_mask, mask_unkeepable, top_k_mask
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
                "--edge-normalisation scales down the weights that are compared with --threshold. "
                "Leave it out, or use --derive darts."
            )

    def start(self, shape: tuple[int, int, int]) -> Tensor:
        return torch.zeros(shape)

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return alpha.sigmoid()

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor:
        """Return FairDARTS's zero-one loss, which pushes each entry of sigmoid(α) to 0 or 1."""
        return -10 * (alpha.sigmoid() - 0.5)[~candidate_mask(self.space, "")].square().mean()

    def derive(self, scores: Tensor) -> Tensor:
        """Return a mask of the operations to keep, by the rule that --derive names.

        - "darts" keeps the best operation on each of a node's two best edges.
        - "sparse" does the same, but drops operations that score below --threshold.
        - "edge" keeps the two best operations on every edge, if they score at least --threshold.
        """
        rule = self.options.derive
        kept = (
            top_k_mask(mask_unkeepable(self.space, scores), 2)
            if rule == "edge"
            else super().derive(scores)
        )
        return kept if rule == "darts" else kept & (scores >= self.options.threshold)
