"""Support for --compile, with a fallback to eager execution if torch.compile fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.training.cuda_graphs import GraphFunction
from hvdarts.utils.errors import first_line


class CompiledNetwork:
    """Runs a network through torch.compile for the given batch sizes, and eagerly for all others.

    Each input shape takes minutes to compile, so only the usual micro-batch sizes are listed.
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
        """Wrap a forward-and-backward function so that it runs again eagerly if compilation fails.

        Backward is compiled only when it first runs, so forward may already have updated the
        BatchNorm statistics. They are restored before the second attempt.
        """

        def attempt(*inputs: Tensor | None) -> Tensor:
            from torch._dynamo.exc import TorchDynamoException

            statistics = self.flat.copy_statistics()
            try:
                return forward_backward(*inputs)
            except (TorchDynamoException, OSError) as error:
                self.flat.restore_statistics(statistics)
                self.sizes = []
                self.warn(f"--compile failed ({first_line(error)}); going on without.")
                return forward_backward(*inputs)

        return attempt if self.sizes else forward_backward
