"""Forward and backward replayed as one CUDA graph, so the host launches one thing, not thousands.

The exchange and the optimizer stay outside the graph.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Pass = Callable[..., Tensor]  # Takes images first, then other tensors or None.


@dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: list[Tensor | None]
    output: Tensor


def _abandon_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """After a failure, torch leaves its stream, generator and allocator still recording."""
    torch.cuda.set_stream(stream)
    generator = torch.cuda.default_generators[stream.device_index]
    generator.graphsafe_set_state(generator.clone_state())
    with suppress(RuntimeError):  # It may have come far enough to do this itself.
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)


class Graphed:
    """A shape runs as usual the first time, which warms it up, and is recorded the second."""

    def __init__(self, run: Pass, warn: Callable[[str], None]) -> None:
        self.run, self.warn = run, warn
        self.recordings: dict[tuple[Any, ...], _Recording | None] = {}
        self.working = True
        self._kind: tuple[Any, ...] = ()

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        shapes = tuple(None if tensor is None else tensor.shape for tensor in inputs)
        assert shapes[0] is not None
        kind = (shapes[0][1:], tuple(shape is None for shape in shapes))
        if kind != self._kind:  # A new image size: the old graphs would only hold memory.
            self.recordings, self._kind = {}, kind
        if shapes not in self.recordings:  # Its first run needs the memory that graphs hold.
            self.recordings = dict.fromkeys(self.recordings)
        if self.working and shapes in self.recordings and self.recordings[shapes] is None:
            self.recordings[shapes] = self._record(inputs)
        recording = self.recordings.setdefault(shapes, None)
        if recording is None:
            return self.run(*inputs)
        for fixed, tensor in zip(recording.inputs, inputs, strict=True):
            if fixed is not None and tensor is not None:
                fixed.copy_(tensor)
        recording.graph.replay()
        return recording.output.clone()

    def _record(self, inputs: tuple[Tensor | None, ...]) -> _Recording | None:
        """Recording runs no kernel, so a failure leaves the gradient and statistics untouched."""
        gc.collect()  # Destroying an old graph in the midst of a recording would spoil it.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pools = (known.graph.pool() for known in self.recordings.values() if known)
        pool = next(pools, None) or torch.cuda.graph_pool_handle()
        try:
            fixed = [None if tensor is None else tensor.clone() for tensor in inputs]
            # The loader's pinning thread and Horovod's go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                output = self.run(*fixed)
        except RuntimeError as error:
            _abandon_capture(stream, pool)
            self.working = False
            self.warn(f"--cuda-graphs failed ({str(error).splitlines()[0]}); going on without.")
            return None
        return _Recording(graph, fixed, output)
