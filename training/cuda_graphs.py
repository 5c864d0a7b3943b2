"""Forward and backward replayed as one CUDA graph, so the host launches one thing, not thousands.

The exchange and the optimizer stay outside the graph. No graph is used before its replay has
been compared with the same pass run eagerly.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from utils.errors import first_line

Inputs = Sequence[Tensor | None]
Pass = Callable[..., Tensor]  # Takes `Inputs`, images first.
Example = Callable[[int], Inputs]  # Made-up inputs of one shape, from a seed.
# A replay may differ by this share of a result's norm, plus this many times what two eager runs
# differ by: cuDNN adds up some gradients in no fixed order.
TOLERANCE, NOISE_FACTOR = 0.02, 4


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(work: Callable[[], Tensor], sibling: Any) -> tuple[Any, Tensor]:
    """A graph of `work`, in the memory of the graph `sibling` if there is one, and its output."""
    gc.collect()  # Destroying an old graph in the midst of a capture would spoil it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
    try:
        # The loader's pinning thread and Horovod's go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return graph, work()
    except RuntimeError:
        # After a failure, torch leaves its stream, generator and allocator still capturing.
        torch.cuda.set_stream(stream)
        generator = torch.cuda.default_generators[stream.device_index]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # It may have come far enough to do this itself.
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        raise


@dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: Inputs
    output: Tensor

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        for fixed, tensor in zip(self.inputs, inputs, strict=True):
            if fixed is not None and tensor is not None:
                fixed.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


def _shapes(inputs: Inputs) -> tuple[Any, ...]:
    return tuple(None if tensor is None else tensor.shape for tensor in inputs)


class Graphed:
    """A pass that is replayed at the shapes it was prepared for, and runs eagerly at others."""

    def __init__(self, eager: Pass, gradient: Tensor, statistics: Sequence[Tensor]) -> None:
        """The pass adds to `gradient` and updates `statistics`."""
        self.eager, self.gradient, self.statistics = eager, gradient, statistics
        self._recordings: dict[tuple[Any, ...], _Recording] = {}

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        return self._recordings.get(_shapes(inputs), self.eager)(*inputs)

    def drop(self) -> None:
        self._recordings = {}

    def prepare(self, examples: Sequence[Example]) -> str | None:
        """Capture and check a graph for each example, largest first. Returns why that failed."""
        if {_shapes(example(0)) for example in examples} == self._recordings.keys():
            return None
        self.drop()  # Eager passes need the memory that graphs hold, so they all come first.
        references = [[self._trial(self.eager, example) for _ in range(2)] for example in examples]
        graph = None
        for example, (eager, again) in zip(examples, references, strict=True):
            fixed = example(0)
            try:
                with self._leaving_no_trace():
                    graph, output = capture(partial(self.eager, *fixed), graph)
                recording = _Recording(graph, fixed, output)
                replayed = self._trial(recording, example)
            except RuntimeError as error:
                return f"capture failed ({first_line(error)})"
            for name, expected in eager.items():
                size, noise = expected.norm(), (again[name] - expected).norm()
                difference = (replayed[name] - expected).norm()
                if difference > TOLERANCE * size + NOISE_FACTOR * noise:
                    return f"a replay's {name} is {difference / size:.0%} off the eager pass's"
            self._recordings[_shapes(fixed)] = recording
        return None

    def _trial(self, run: Pass, example: Example) -> dict[str, Tensor]:
        """What two passes in a row give, on other inputs than a graph was captured with."""
        with self._leaving_no_trace() as before:
            self.gradient.zero_()
            torch.manual_seed(0)
            figures = torch.stack([run(*example(seed)) for seed in (1, 2)])
            found = {
                "loss": figures[:, 0],
                "gradient": self.gradient,
                "BatchNorm update": self.statistics[0] - before[0],
            }
            return {name: x.double().nan_to_num(0, 0, 0).cpu() for name, x in found.items()}

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[list[Tensor]]:
        state = [*self.statistics, self.gradient]
        before = [tensor.clone() for tensor in state]
        with torch.random.fork_rng([self.gradient.device] if self.gradient.is_cuda else []):
            try:
                yield before
            finally:
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(saved)
