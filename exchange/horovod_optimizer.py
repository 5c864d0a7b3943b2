"""Horovod's DistributedOptimizer over flat buffers."""

from collections.abc import Callable
from dataclasses import dataclass

import horovod.torch as hvd
import torch
from torch import Tensor

from hvdarts.exchange.horovod_world import HorovodWorld, collective, rest_until_done


@dataclass(frozen=True)
class _InPlace:
    """Compression that comes back into the tensor it came from.

    Horovod's own gives the gradient new memory, which would cut a flat buffer from its views.
    """

    fp16: bool
    staged: Callable[[Tensor], Tensor]

    def compress(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return self.staged(tensor.half() if self.fp16 else tensor), tensor

    @staticmethod
    def decompress(tensor: Tensor, original: Tensor) -> Tensor:
        return original if tensor is original else original.copy_(tensor)


class HorovodOptimizer:
    def __init__(
        self, world: HorovodWorld, optimizer: torch.optim.Optimizer, fp16: bool, predivide: float
    ) -> None:
        self.buffers = [buffer for group in optimizer.param_groups for buffer in group["params"]]
        self.inner = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[(f"gradients.{i}.{len(b)}", b) for i, b in enumerate(self.buffers)],
            compression=_InPlace(fp16, world.staged),
            gradient_predivide_factor=predivide,
        )

    def average_gradients(self) -> None:
        memory = [buffer.grad.data_ptr() for buffer in self.buffers]
        with collective():
            # No hook fires for a flat buffer. `synchronize` would start it, but then spin, and
            # there is no public way to start it as the hook does and wait at rest.
            for buffer in self.buffers:
                self.inner._handles[buffer] = self.inner._allreduce_grad_async(buffer)
            for buffer in self.buffers:
                rest_until_done(self.inner._handles[buffer][0])
            self.inner.synchronize()
        if memory != [buffer.grad.data_ptr() for buffer in self.buffers]:
            raise RuntimeError("The flat gradient has left its views.")

    def step(self) -> None:
        with self.inner.skip_synchronize():
            self.inner.step()
