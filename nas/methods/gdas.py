"""GDAS (Dong and Yang 2019), which runs one candidate on each edge, sampled by Gumbel-softmax."""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress, Stage
from hvdarts.nas.spaces.rules import mask_unkeepable, split_by_node, top_k_mask
from hvdarts.nas.supernet.edges import MixedEdges

MAX_TEMPERATURE, MIN_TEMPERATURE = 10, 0.1


class Gdas(Method):
    sparse = weights_first = True

    def stages(self) -> list[Stage]:
        return [Stage(self.options.epochs, pool_bn=False, last_norm=True)]

    def adapt(self, edges: MixedEdges) -> None:
        """In NAS-Bench-201, give the unsampled candidates a gradient, as the authors' code does."""
        if self.space.skeleton == "nb201" and self.options.recipe_version:
            edges.adds_idle_weights = True

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        if progress.purpose == "score":  # Evaluate the most likely sample.
            return top_k_mask(alpha, 1).to(alpha.dtype)
        temperature = MAX_TEMPERATURE - (MAX_TEMPERATURE - MIN_TEMPERATURE) * progress.epoch / max(
            progress.epochs - 1, 1
        )
        noisy = alpha.log_softmax(-1) + draws.gumbel(alpha)
        soft = (noisy / temperature).softmax(-1)
        # The straight-through estimator: a one-hot value with the gradient of the softmax.
        return top_k_mask(noisy, 1) + (soft - soft.detach())

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        return alpha.softmax(-1)

    def derive(self, scores: Tensor) -> Tensor:
        """Return a mask that keeps the two highest-scoring operations entering each node.

        Unlike in DARTS, both operations may be on the same edge.
        """
        if self.space.skeleton != "darts":
            return super().derive(scores)
        nodes = split_by_node(self.space, mask_unkeepable(self.space, scores))
        return torch.cat([top_k_mask(node.flatten(1), 2).view(node.shape) for node in nodes], dim=1)
