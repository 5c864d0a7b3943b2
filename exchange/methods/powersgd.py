"""PowerSGD: each weight matrix travels as two thin factors, with error feedback."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.codecs import State, Turn, WithResidual
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.draws import Purpose

Mean = Callable[[Tensor], Tensor]  # Over the workers.


def _together(mean: Mean, parts: list[Tensor]) -> list[Tensor]:
    """One all-reduce for all the parts."""
    if not parts:
        return []
    joined = mean(torch.cat([part.flatten() for part in parts]))
    pieces = joined.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class PowerSGD(WithResidual):
    """Matrices of one shape are stacked, so hundreds of tensors take a few operations."""

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork, seed: int) -> None:
        super().__init__(options, flat)
        rank, device = options.power_rank, flat.weights.device
        positions = torch.arange(len(flat.weights), device=device)
        dense, shapes = [positions[:0]], defaultdict(list)
        for view in flat.views(positions):
            matrix = view.reshape(len(view), -1)
            if view.ndim > 1 and rank * sum(matrix.shape) < matrix.numel():
                shapes[matrix.shape].append(matrix)
            else:
                dense.append(matrix.flatten())
        self.dense, self.stacks = torch.cat(dense), [torch.stack(own) for own in shapes.values()]
        draws = Turn(seed).generator(Purpose.POWER, torch.device("cpu"))
        self.right = [
            torch.randn(len(stack), stack.shape[2], rank, generator=draws).to(device)
            for stack in self.stacks
        ]
        factors = sum(len(stack) * rank * sum(stack.shape[1:]) for stack in self.stacks)
        self.sent_fraction = (len(self.dense) + factors) / len(positions)

    def average(self, message: Tensor, mean: Mean) -> tuple[Tensor, Tensor]:
        """The combined vector, and this worker's own part in it."""
        whole = message + self.residual
        matrices = [whole[stack] for stack in self.stacks]
        products = [matrix @ right for matrix, right in zip(matrices, self.right, strict=True)]
        dense, *products = _together(mean, [whole[self.dense], *products])
        left = [torch.linalg.qr(product).Q for product in products]
        own_right = [matrix.mT @ basis for matrix, basis in zip(matrices, left, strict=True)]
        self.right = _together(mean, own_right)

        combined, own = whole.index_copy(0, self.dense, dense), whole.clone()
        for i, stack in enumerate(self.stacks):
            combined[stack], own[stack] = left[i] @ self.right[i].mT, left[i] @ own_right[i].mT
        self.residual = whole - own
        return combined, own

    def shared_state(self) -> State:
        return {"right": [right.to("cpu", copy=True) for right in self.right]}

    def load_shared(self, state: State) -> None:
        self.right = [right.to(self.residual.device) for right in state["right"]]
