"""DARTS− (Chu et al. 2021), which gives every edge an auxiliary skip connection that fades out."""

from torch import Tensor
from torch.nn import functional as F

from hvdarts.nas.method import Draws, Method, Progress, Stage
from hvdarts.nas.spaces.space import SKIP


class DartsMinus(Method):
    def stages(self) -> list[Stage]:
        return [Stage(self.options.epochs, extras=(SKIP,))]

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        """Return softmax(α) with one column appended: the weight of the auxiliary skip connection.

        That weight falls linearly from 1 over the search.
        """
        return F.pad(alpha.softmax(-1), (0, 1), value=1 - progress.epoch / progress.epochs)
