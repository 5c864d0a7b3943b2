"""DARTS (Liu et al. 2019), with the optional regulariser of β-DARTS (Ye et al. 2022).

The base class `Method` already implements DARTS, so this file adds only the regulariser.
Second-order DARTS and PC-DARTS need no class: they are options that work with any search method.
"""

from torch import Tensor

from hvdarts.nas.method import Method, Progress


class Darts(Method):
    takes = ("beta_decay",)

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor | float:
        """Return β-DARTS's regulariser: the log-sum-exp of α, times --beta-decay and the epoch."""
        strength = self.options.beta_decay * progress.epoch
        return strength and strength * alpha.logsumexp(2).mean(1).sum()
