"""--compile, and going on without it where it fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.training.cuda_graphs import Pass
from hvdarts.utils.errors import first_line


class Compiled:
    def __init__(
        self, network: Any, flat: FlatNetwork, sizes: list[int], warn: Callable[[str], None]
    ) -> None:
        """Only passes of these `sizes` are compiled, since each shape takes minutes."""
        self.network, self.flat, self.sizes, self.warn = network, flat, sizes, warn
        self._compiled: Any = torch.compile(network, dynamic=False) if sizes else None

    def forward(self, images: Tensor, *others: Any) -> Any:
        return (self._compiled if len(images) in self.sizes else self.network)(images, *others)

    def guarded(self, learn: Pass) -> Pass:
        """Backward is compiled only when it runs, so the whole pass may have to run again."""

        def attempt(*inputs: Tensor | None) -> Tensor:
            from torch._dynamo.exc import TorchDynamoException

            before = self.flat.copy_statistics()
            try:
                return learn(*inputs)
            except (TorchDynamoException, OSError) as error:
                self.flat.restore_statistics(before)
                self.sizes = []
                self.warn(f"--compile failed ({first_line(error)}); going on without.")
                return learn(*inputs)

        return attempt if self.sizes else learn
