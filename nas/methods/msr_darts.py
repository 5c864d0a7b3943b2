"""MSR-DARTS (Machida et al. 2020): no α, but the convolution of the lowest stable rank."""

import torch
from torch import Tensor

from hvdarts.models.ops.operations import OPERATIONS, Separable
from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.methods.spectral import DepthwiseNorm, Geometry, PointwiseNorm, power_iteration
from hvdarts.nas.spaces.rules import places
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.errors import UsageError

SEPARABLE = [name for name, op in OPERATIONS.items() if isinstance(op.form, Separable)]


class MsrDarts(Method):
    learns = False

    def check(self) -> None:
        if others := [name for name in self.space.candidates if name not in SEPARABLE]:
            raise self._cannot_rank(others[0])

    def _cannot_rank(self, name: str) -> UsageError:
        flag = "--candidates" if self.options.space == "darts" else "--space"
        return UsageError(
            f"{flag} names {name}, but MSR-DARTS can rank only the built-in separable "
            f"convolutions. Use another --recipe, or choose from: {', '.join(SEPARABLE)}."
        )

    def adapt(self, edges: MixedEdges) -> None:
        for key, candidate in edges.candidates.items():
            if key not in edges.joined:  # A user's has taken its name.
                raise self._cannot_rank(candidate.name)
            side = edges.side
            for spread, mix, _ in edges.joined[key].blocks:
                shape = (spread.kernel_size[0], spread.stride[0], spread.dilation[0])
                spread.norm = DepthwiseNorm(spread.weight, Geometry(edges.channels, side, *shape))
                mix.norm = PointwiseNorm(mix.weight, mix.groups)
                side = -(-side // spread.stride[0])

    def state(self) -> dict[str, Tensor]:
        """Each cell's own, which change only as an epoch ends."""
        return {"ranks": torch.zeros(self.options.layers, *self.space.shape[1:])}

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        if progress.epoch == 0:
            self.after_epoch(judge, draws, progress)

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        power_iteration(judge.supernet, draws.seed)

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Take Σσᵢ² / σ_max² of each candidate's last convolution, on the map that it reads."""
        for ranks, cell, kind in zip(self.ranks, judge.supernet.cells, self._kinds, strict=True):
            for edges, numbers in zip(cell.leaving, cell.numbers, strict=True):
                for key, op in edges.joined.items():
                    own, mix = edges.candidates[key], op.blocks[-1][1]
                    matrices = mix.weight.view(mix.groups, edges.channels, -1)
                    squares = torch.linalg.svdvals(matrices.cpu().double()).square()
                    # The map has each of the matrix's singular values once for each pixel.
                    found = cell.side**2 * squares.sum(1) / squares[:, 0]
                    for number, rank in zip((numbers[i] for i in own.edges), found, strict=True):
                        ranks[number, self.space.offered[kind][number].index(own.name)] = rank

    @property
    def _kinds(self) -> list[int]:
        return SupernetSpec(space=self.space, layers=self.options.layers).kinds

    def _by_kind(self, of_cells: Tensor) -> Tensor:
        kinds = torch.tensor(self._kinds)
        return torch.stack([of_cells[kinds == i].mean(0) for i in range(len(self.space.kinds))])

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return (-self.ranks).masked_fill(places(self.space, "")[self._kinds], -torch.inf).softmax(2)

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        return self._by_kind(self.mixing(alpha, Draws(0), progress))

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        return -self._by_kind(self.ranks)
