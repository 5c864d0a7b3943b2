"""DARTS (Liu et al. 2019), which is all of `Method`'s defaults, with β-DARTS's decay (Ye et al.).

Second order and PC-DARTS's two changes go with any method, so they are options of every search.
"""

from torch import Tensor

from hvdarts.nas.method import Method, Progress


class Darts(Method):
    takes = ("beta_decay",)

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor | float:
        strength = self.options.beta_decay * progress.epoch
        return strength and strength * alpha.logsumexp(2).mean(1).sum()
