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

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.world import World
from hvdarts.utils.errors import first_line

Inputs = Sequence[Tensor | None]
Pass = Callable[..., Tensor]  # Takes `Inputs`, images first.
Example = Callable[[int], Inputs]  # Made-up inputs of one shape, from a seed.
Key = tuple[Any, ...]  # Which pass, and the shapes of its inputs.
# A replay may differ by this share of a result's norm, plus this many times what two eager runs
# differ by: cuDNN adds up some gradients in no fixed order.
TOLERANCE, NOISE_FACTOR = 0.02, 4


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_ended(graph: Any) -> bool:
    """Whether its capture has. Such a graph frees its own memory."""
    with suppress(RuntimeError):
        return graph.pool() is not None
    return False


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
        if torch.__version__ < "2.14" and not _has_ended(graph):  # Then its memory stays taken.
            with suppress(RuntimeError):
                torch._C._cuda_releasePool(stream.device_index, pool)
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


class _CaptureFailed(Exception):
    pass


def _key(which: int, inputs: Inputs) -> Key:
    return which, *(None if tensor is None else tensor.shape for tensor in inputs)


class CudaGraphs:
    """Replays passes at the shapes that they were checked for, and runs them eagerly at others."""

    def __init__(
        self,
        world: World,
        flats: Sequence[FlatNetwork],
        wanted: bool,
        warn: Callable[[str], None],
        purpose: str = "",
    ) -> None:
        """A pass may add to the gradients of `flats` and update their statistics."""
        self.world, self.flats, self.warn, self.purpose = world, flats, warn, purpose
        self.working = wanted and available(flats[0].weights.device)
        self._recordings: dict[Key, _Recording] = {}

    def replaying(self, passes: Sequence[Pass], examples: Sequence[Example]) -> list[Pass]:
        """A collective. `examples` has every shape that this rank will meet, largest first."""
        causes = self.world.gather(self._record(passes, examples)) if self.working else []
        if failed := [(rank, cause) for rank, cause in enumerate(causes) if cause]:
            self._recordings, self.working = {}, False
            gc.collect()  # So that eager passes get the graphs' memory.
            where = "on rank {}, {}".format(*failed[0])
            self.warn(f"Going on without CUDA graphs{self.purpose}, which is slower: {where}.")

        def run(which: int, *inputs: Tensor | None) -> Tensor:
            return self._recordings.get(_key(which, inputs), passes[which])(*inputs)

        return [partial(run, which) for which in range(len(passes))]

    def _record(self, passes: Sequence[Pass], examples: Sequence[Example]) -> str | None:
        """Capture and check a graph for each pass and shape. Return why that failed, if it did."""
        cases = {
            _key(which, example(0)): (run, example)
            for example in examples
            for which, run in enumerate(passes)
        }
        if cases.keys() == self._recordings.keys():
            return None
        try:
            # Atomic additions have no fixed order, so in rare cases a right graph fails the check.
            return self._capture_and_compare(cases) and self._capture_and_compare(cases)
        except _CaptureFailed as error:
            return f"capture failed ({error})"

    def _capture_and_compare(self, cases: dict[Key, tuple[Pass, Example]]) -> str | None:
        """Return how a replay differs from its eager pass, or None if all agree."""
        self._recordings = {}  # Eager passes need the memory that graphs hold, so they come first.
        references = {key: (self._trial(*case), self._trial(*case)) for key, case in cases.items()}
        graph = None
        for key, (run, example) in cases.items():
            fixed, (eager, again) = example(0), references[key]
            try:
                with self._leaving_no_trace():
                    graph, output = capture(partial(run, *fixed), graph)
                self._recordings[key] = _Recording(graph, fixed, output)
                replayed = self._trial(self._recordings[key], example)
            except RuntimeError as error:
                raise _CaptureFailed(first_line(error)) from None
            for name, expected in eager.items():
                size, noise = expected.norm(), (again[name] - expected).norm()
                difference = (replayed[name] - expected).norm()
                if difference > TOLERANCE * size + NOISE_FACTOR * noise:
                    return f"a replay's {name} is {difference / size:.0%} off the eager pass's"
        return None

    def _trial(self, run: Pass, example: Example) -> dict[str, Tensor]:
        """What two passes in a row give, on other inputs than a graph was captured with."""
        with self._leaving_no_trace():
            before = self.flats[0].statistics.clone()
            for flat in self.flats:
                flat.gradient.zero_()
            torch.manual_seed(0)
            outputs = torch.stack([run(*example(seed)) for seed in (1, 2)])
            # Logits; or else a loss with counts of hits, which rounding may tip.
            found = {"output": outputs} if outputs.ndim > 2 else {"loss": outputs[:, 0]}
            found |= {
                "gradient": torch.cat([flat.gradient for flat in self.flats]),
                "BatchNorm update": self.flats[0].statistics - before,
            }
            return {name: x.double().nan_to_num(0, 0, 0).cpu() for name, x in found.items()}

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        state = [x for flat in self.flats for x in (flat.gradient, flat.statistics, flat.counters)]
        before = [tensor.clone() for tensor in state]
        with torch.random.fork_rng([state[0].device] if state[0].is_cuda else []):
            try:
                yield
            finally:
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(saved)
