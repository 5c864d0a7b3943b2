"""MSR-DARTS (Machida et al. 2020), which has no α and picks convolutions of low stable rank."""

import torch
from torch import Tensor

from hvdarts.models.ops.operations import OPERATIONS, SeparableForm
from hvdarts.nas.method import Draws, Method, Progress, SupernetEvaluator
from hvdarts.nas.methods.spectral import (
    DepthwiseGeometry,
    DepthwiseNorm,
    PointwiseNorm,
    power_iteration,
)
from hvdarts.nas.spaces.rules import candidate_mask
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.errors import UsageError

SEPARABLE = [name for name, op in OPERATIONS.items() if isinstance(op.form, SeparableForm)]


class MsrDarts(Method):
    learns = False

    def check(self) -> None:
        unsupported = [name for name in self.space.candidates if name not in SEPARABLE]
        if unsupported:
            raise self._cannot_rank(unsupported[0])

    def _cannot_rank(self, name: str) -> UsageError:
        flag = "--candidates" if self.options.space == "darts" else "--space"
        return UsageError(
            f"{flag} names {name}, but MSR-DARTS can rank only the built-in separable "
            f"convolutions. Use another --recipe, or choose from: {', '.join(SEPARABLE)}."
        )

    def adapt(self, edges: MixedEdges) -> None:
        """Add spectral normalisation to every convolution in the operations of `edges`."""
        for key, candidate in edges.candidates.items():
            if key not in edges.joined:  # A user-defined operation has replaced the built-in one.
                raise self._cannot_rank(candidate.name)
            side = edges.side
            for depthwise, pointwise, _ in edges.joined[key].blocks:
                shape = (depthwise.kernel_size[0], depthwise.stride[0], depthwise.dilation[0])
                depthwise.norm = DepthwiseNorm(
                    depthwise.weight, DepthwiseGeometry(edges.channels, side, *shape)
                )
                pointwise.norm = PointwiseNorm(pointwise.weight, pointwise.groups)
                side = -(-side // depthwise.stride[0])

    def state(self) -> dict[str, Tensor]:
        """Return {"ranks": zeros}, which will hold the stable rank of each cell's operations."""
        return {"ranks": torch.zeros(self.options.layers, *self.space.shape[1:])}

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        if progress.epoch == 0:
            self.after_epoch(judge, draws, progress)

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        power_iteration(judge.supernet, draws.seed)

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Recompute the stable rank, Σσᵢ² / σ_max², of each candidate operation's last convolution.

        The σᵢ are the singular values of the convolution as a linear map on the whole feature map.
        """
        for ranks, cell, kind in zip(self.ranks, judge.supernet.cells, self._kinds, strict=True):
            for edges, numbers in zip(cell.leaving, cell.edge_indices, strict=True):
                for key, op in edges.joined.items():
                    candidate, pointwise = edges.candidates[key], op.blocks[-1][1]
                    matrices = pointwise.weight.view(pointwise.groups, edges.channels, -1)
                    squares = torch.linalg.svdvals(matrices.cpu().double()).square()
                    # A 1×1 convolution has each singular value of its matrix once per pixel.
                    stable_ranks = cell.side**2 * squares.sum(1) / squares[:, 0]
                    for number, rank in zip(
                        (numbers[i] for i in candidate.edges), stable_ranks, strict=True
                    ):
                        ranks[number, self.space.offered[kind][number].index(candidate.name)] = rank

    @property
    def _kinds(self) -> list[int]:
        """Return 0 for each normal cell of the supernet, and 1 for each reduction cell."""
        return SupernetSpec(space=self.space, layers=self.options.layers).kinds

    def _mean_by_kind(self, per_cell: Tensor) -> Tensor:
        """Average per-cell values separately over the normal cells and the reduction cells."""
        kinds = torch.tensor(self._kinds)
        return torch.stack([per_cell[kinds == i].mean(0) for i in range(len(self.space.kinds))])

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        return (
            (-self.ranks)
            .masked_fill(candidate_mask(self.space, "")[self._kinds], -torch.inf)
            .softmax(2)
        )

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        return self._mean_by_kind(self.mixing(alpha, Draws(0), progress))

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        return -self._mean_by_kind(self.ranks)
