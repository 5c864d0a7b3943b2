"""Support for --compile, with a fallback to eager execution if torch.compile fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.training.cuda_graphs import GraphFunction
from hvdarts.utils.errors import first_line


class CompiledNetwork:
    """Runs a network through torch.compile for the batch sizes in `sizes`, and eagerly otherwise.

    Each input shape takes minutes to compile, so callers should list only the frequent sizes.
    """

    def __init__(
        self, network: Any, flat: FlatNetwork, sizes: list[int], warn: Callable[[str], None]
    ) -> None:
        self.network, self.flat, self.sizes, self.warn = network, flat, sizes, warn
        self._compiled: Any = torch.compile(network, dynamic=False) if sizes else None

    def forward(self, images: Tensor, *other_inputs: Any) -> Any:
        return (self._compiled if len(images) in self.sizes else self.network)(
            images, *other_inputs
        )

    def with_eager_fallback(self, forward_backward: GraphFunction) -> GraphFunction:
        """Return a wrapper of `forward_backward` that retries it eagerly if torch.compile fails.

        The failed attempt may have updated the BatchNorm statistics and used random numbers, so
        both are restored before the retry. It has added no gradient, because `Exchange.backward`
        adds only a complete one.
        """

        def attempt(*inputs: Tensor | None) -> Tensor:
            from torch._dynamo.exc import TorchDynamoException

            statistics = self.flat.copy_statistics()
            try:
                return forward_backward(*inputs)
            except (TorchDynamoException, OSError) as error:
                # Backward is compiled when it first runs, after forward has updated BatchNorm.
                self.flat.restore_statistics(statistics)
                torch.manual_seed(torch.initial_seed())  # Dropout is seeded for each micro-batch.
                self.sizes = []
                self.warn(f"--compile failed ({first_line(error)}); going on without.")
                return forward_backward(*inputs)

        return attempt if self.sizes else forward_backward
