"""DARTS (Liu et al. 2019), with the optional regulariser of β-DARTS (Ye et al. 2022).

`Method`'s defaults already implement DARTS. Second order, and PC-DARTS's partial channels and edge
normalisation, work with any method, so they are options of every search.
"""

from torch import Tensor

from hvdarts.nas.method import Method, Progress


class Darts(Method):
    takes = ("beta_decay",)

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor | float:
        """Return β-DARTS's regulariser, the log-sum-exp of α, whose strength grows each epoch."""
        strength = self.options.beta_decay * progress.epoch
        return strength and strength * alpha.logsumexp(2).mean(1).sum()
