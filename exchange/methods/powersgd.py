"""PowerSGD compression, which sends each weight matrix's update as two low-rank factors."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.codecs import CodecState, ErrorFeedbackCodec, MessageContext
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.rng import Purpose

MeanOverWorkers = Callable[[Tensor], Tensor]  # Averages a tensor over the workers.


def _fused_mean(mean: MeanOverWorkers, parts: list[Tensor]) -> list[Tensor]:
    """Average several tensors over the workers with a single all-reduce."""
    if not parts:
        return []
    joined = mean(torch.cat([part.flatten() for part in parts]))
    pieces = joined.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class PowerSGD(ErrorFeedbackCodec):
    """A compressor that sends each weight matrix's gradient as two low-rank factors.

    The approximation error is added to the next gradient. Matrices of the same shape are stacked,
    so hundreds of tensors take only a few operations.
    """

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
        self.dense = torch.cat(dense)
        self.stacks = [torch.stack(matrices) for matrices in shapes.values()]
        generator = MessageContext(seed).generator(Purpose.POWER, torch.device("cpu"))
        self.right = [
            torch.randn(len(stack), stack.shape[2], rank, generator=generator).to(device)
            for stack in self.stacks
        ]
        factors = sum(len(stack) * rank * sum(stack.shape[1:]) for stack in self.stacks)
        self.sent_fraction = (len(self.dense) + factors) / len(positions)

    def average(self, message: Tensor, mean: MeanOverWorkers) -> tuple[Tensor, Tensor]:
        """Average the gradient `message` over the workers, sending only low-rank factors of it.

        `mean` is a function that averages a tensor over the workers. Returns low-rank
        approximations of (the workers' mean gradient, this worker's gradient).
        """
        corrected = message + self.residual
        matrices = [corrected[stack] for stack in self.stacks]
        products = [matrix @ right for matrix, right in zip(matrices, self.right, strict=True)]
        dense, *products = _fused_mean(mean, [corrected[self.dense], *products])
        left = [torch.linalg.qr(product).Q for product in products]
        local_right = [matrix.mT @ basis for matrix, basis in zip(matrices, left, strict=True)]
        self.right = _fused_mean(mean, local_right)

        combined, local = corrected.index_copy(0, self.dense, dense), corrected.clone()
        for i, stack in enumerate(self.stacks):
            combined[stack], local[stack] = left[i] @ self.right[i].mT, left[i] @ local_right[i].mT
        self.residual = corrected - local
        return combined, local

    def shared_state(self) -> CodecState:
        return {"right": [right.to("cpu", copy=True) for right in self.right]}

    def load_shared(self, state: CodecState) -> None:
        self.right = [right.to(self.residual.device) for right in state["right"]]
