"""What weights the candidates: DARTS's learnt α and β, or MSR-DARTS's stable ranks."""

import torch
from torch import Tensor, nn

from nas.spaces.space import SupernetSpec
from nas.supernet.network import Supernet


class Architecture(nn.Module):
    """`architecture()` gives the supernet's `mixing`. Its state dict is all that it knows.

    Where a tensor has two rows, the normal cell's comes before the reduction cell's.
    """

    def __init__(self, spec: SupernetSpec) -> None:
        super().__init__()
        self.spec = spec

    def weights(self) -> Tensor:
        """2 × edges × candidates. Each edge's weights sum to 1."""
        raise NotImplementedError

    def scores(self) -> Tensor:
        """2 × edges × candidates. The cell is derived from the highest."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """For each of the two cells, the mean over its edges, in nats."""
        return torch.special.entr(self.weights().detach()).sum(2).mean(1)


class Learnt(Architecture):
    """α, and β where the edges are normalised. Both are drawn from torch's global generator."""

    def __init__(self, spec: SupernetSpec) -> None:
        super().__init__(spec)
        edges = len(spec.edges)
        self.alpha = nn.Parameter(1e-3 * torch.randn(2, edges, len(spec.candidates)))
        self.beta = nn.Parameter(1e-3 * torch.randn(2, edges)) if spec.edge_normalisation else None

    def weights(self) -> Tensor:
        return self.alpha.softmax(2)

    def scores(self) -> Tensor:
        if self.beta is None:
            return self.weights()
        nodes = self.beta.split([node + 2 for node in range(self.spec.nodes)], dim=1)
        shares = torch.cat([node.softmax(1) for node in nodes], dim=1)
        return self.weights() * shares.unsqueeze(2)

    def forward(self) -> Tensor:
        normal, reduce = self.scores()
        return torch.stack([reduce if reduction else normal for reduction in self.spec.reductions])

    def beta_decay(self) -> Tensor:
        """β-DARTS's regulariser, summed over the two cells. It is a function of α alone."""
        return self.alpha.logsumexp(2).mean(1).sum()


class StableRanks(Architecture):
    """Each cell's own constants, which change only when they are refreshed."""

    ranks: Tensor

    def __init__(self, spec: SupernetSpec) -> None:
        super().__init__(spec)
        shape = (spec.layers, len(spec.edges), len(spec.candidates))
        self.register_buffer("ranks", torch.zeros(shape))

    @torch.no_grad()
    def refresh(self, supernet: Supernet) -> None:
        """Take Σσᵢ² / σ_max² of each candidate's last convolution, on the map that it reads."""
        ranks = torch.empty(self.ranks.shape, dtype=torch.float64)
        for of_cell, cell in zip(ranks, supernet.cells, strict=True):
            for edges, numbers in zip(cell.leaving, cell.numbers, strict=True):
                for column, op in edges.joined.items():
                    squares = torch.linalg.svdvals(op.last_matrices().cpu().double()).square()
                    # The map has each of the matrix's singular values once for each pixel.
                    of_cell[numbers, int(column)] = cell.side**2 * squares.sum(1) / squares[:, 0]
        self.ranks.copy_(ranks)

    def _by_kind(self, of_cells: Tensor) -> Tensor:
        reductions = torch.tensor(self.spec.reductions, device=of_cells.device)
        return torch.stack([of_cells[~reductions].mean(0), of_cells[reductions].mean(0)])

    def weights(self) -> Tensor:
        return self._by_kind(self())

    def scores(self) -> Tensor:
        return -self._by_kind(self.ranks)

    def forward(self) -> Tensor:
        return (-self.ranks).softmax(2)


def build_architecture(spec: SupernetSpec) -> Architecture:
    return StableRanks(spec) if spec.spectral_norm else Learnt(spec)
