"""Runs Horovod's DistributedOptimizer on gradients that are concatenated into one tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import horovod.torch as hvd
import torch
from torch import Tensor

from hvdarts.exchange.horovod_world import HorovodWorld, sleep_until_done, translate_horovod_errors


@dataclass(frozen=True)
class _InPlaceCompression:
    """A Horovod gradient compressor that writes the averaged gradient back into the input tensor.

    Every parameter's `.grad` is a view of that input tensor. Horovod's built-in compressor returns
    a new tensor instead, which would leave each `.grad` unaveraged.
    """

    fp16: bool
    stage: Callable[[Tensor], Tensor]

    def compress(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return self.stage(tensor.half() if self.fp16 else tensor), tensor

    @staticmethod
    def decompress(tensor: Tensor, original: Tensor) -> Tensor:
        return original if tensor is original else original.copy_(tensor)


class HorovodOptimizer:
    """A wrapper of Horovod's DistributedOptimizer that separates averaging from the update.

    The caller can therefore unscale and clip the averaged gradient before it calls `step`.
    """

    def __init__(
        self, world: HorovodWorld, optimizer: torch.optim.Optimizer, fp16: bool, predivide: float
    ) -> None:
        self.buffers = [buffer for group in optimizer.param_groups for buffer in group["params"]]
        self.inner = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[(f"gradients.{i}.{len(b)}", b) for i, b in enumerate(self.buffers)],
            compression=_InPlaceCompression(fp16, world.stage),
            gradient_predivide_factor=predivide,
        )

    def average_gradients(self) -> None:
        """Replace the gradients, in place, by their mean over the ranks."""
        addresses = [buffer.grad.data_ptr() for buffer in self.buffers]
        with translate_horovod_errors():
            # No autograd hook fires for a flat buffer. `synchronize` would start the all-reduce,
            # but then busy-wait, and there is no public way to start it and sleep until it ends.
            for buffer in self.buffers:
                self.inner._handles[buffer] = self.inner._allreduce_grad_async(buffer)
            for buffer in self.buffers:
                sleep_until_done(self.inner._handles[buffer][0])
            self.inner.synchronize()
        if addresses != [buffer.grad.data_ptr() for buffer in self.buffers]:
            raise RuntimeError("Horovod reallocated the flat gradient, which must stay in place.")

    def step(self) -> None:
        with self.inner.skip_synchronize():
            self.inner.step()
