"""DrNAS (Chen et al. 2021), which samples the mixing weights from a Dirichlet distribution.

The search runs in stages. Each new stage prunes candidate operations from every edge, and may give
the remaining ones more channels.
"""

from torch import Tensor
from torch.nn import functional as F

from hvdarts.nas.method import Draws, Method, Progress, Stage, split_epochs
from hvdarts.utils.errors import UsageError


class DrNas(Method):
    takes = ("stage_candidates", "stage_partial_channels")

    def stages(self) -> list[Stage]:
        options, first = self.options, self.options.partial_channels
        keeps = options.stage_candidates
        groups = options.stage_partial_channels or (first,) * len(keeps)
        if len(groups) != len(keeps):
            raise UsageError(
                "--stage-partial-channels and --stage-candidates each take one number for each "
                "later stage. Give as many of both."
            )
        spans = split_epochs(options.epochs, 1 + len(keeps))
        return [Stage(spans[0])] + [
            Stage(spans[i + 1], keep=keep, partial_channels=min(first, *groups[: i + 1]))
            for i, keep in enumerate(keeps)
        ]

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        concentration = F.elu(alpha) + 1
        if progress.purpose == "score":  # Evaluate the mean, which does not depend on a sample.
            return concentration / concentration.sum(-1, keepdim=True)
        return draws.dirichlet(concentration)

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        return alpha.softmax(-1)
