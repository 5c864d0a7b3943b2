"""SDARTS-RS (Chen and Hsieh 2020), which trains the supernet under noisy mixing weights."""

import torch
from torch import Tensor

from hvdarts.nas.method import Draws, Method, Progress
from hvdarts.nas.spaces.rules import candidate_mask, top_k_mask


class SDarts(Method):
    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        weights = alpha.softmax(-1)
        if progress.purpose != "weights":
            return weights
        radius = 0.03 + 0.27 * progress.epoch / progress.epochs
        perturbed = weights + radius * (2 * draws.uniform(weights) - 1)
        perturbed = perturbed.masked_fill(candidate_mask(self.space, ""), -1)
        clamped = perturbed.clamp(0, 1)
        clamped = torch.where(clamped.any(-1, keepdim=True), clamped, top_k_mask(perturbed, 1))
        return clamped / clamped.sum(-1, keepdim=True)
