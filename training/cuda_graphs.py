"""Replays a micro-batch's forward and backward as a CUDA graph, to save on kernel launches.

Communication between ranks and the optimizer step stay outside the graph. A graph is used only if
its results on random inputs match those of eager execution.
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

GraphInputs = Sequence[Tensor | None]
# A function to capture. It takes `GraphInputs`, images first.
GraphFunction = Callable[..., Tensor]
ExampleMaker = Callable[[int], GraphInputs]  # Makes random inputs of one shape from a seed.
GraphKey = tuple[Any, ...]  # The index of a captured function, and the shapes of its inputs.
# A replay may differ from the eager result by TOLERANCE times the result's norm, plus NOISE_FACTOR
# times the difference between two eager runs, since cuDNN sums some gradients in no fixed order.
TOLERANCE, NOISE_FACTOR = 0.02, 4


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture_has_ended(graph: Any) -> bool:
    """Return whether torch has finished capturing this CUDA graph."""
    with suppress(RuntimeError):
        return graph.pool() is not None
    return False


def capture(work: Callable[[], Tensor], sibling: Any) -> tuple[Any, Tensor]:
    """Capture `work` as a CUDA graph, and return the graph and its output tensor.

    If `sibling` is another graph, the two share a memory pool.
    """
    gc.collect()  # Destroying an old graph during a capture would invalidate the capture.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
    try:
        # "thread_local" lets the loader's pinning thread and Horovod's thread keep calling CUDA.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return graph, work()
    except RuntimeError:
        # After a failure, torch leaves its stream, generator and allocator still capturing.
        torch.cuda.set_stream(stream)
        generator = torch.cuda.default_generators[stream.device_index]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # torch may already have done this before it failed.
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        # These versions leak the pool. Only a graph whose capture has ended frees it by itself.
        if torch.__version__ < "2.14" and not _capture_has_ended(graph):
            with suppress(RuntimeError):
                torch._C._cuda_releasePool(stream.device_index, pool)
        raise


@dataclass(frozen=True)
class _CapturedGraph:
    """A captured CUDA graph with its static inputs and output. Calling it replays the graph."""

    graph: Any
    inputs: GraphInputs
    output: Tensor

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            if static is not None and tensor is not None:
                static.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


class _CaptureFailed(Exception):
    pass


def _graph_key(index: int, inputs: GraphInputs) -> GraphKey:
    return index, *(None if tensor is None else tensor.shape for tensor in inputs)


class CudaGraphs:
    """Wraps functions so that they replay as CUDA graphs. Uncaptured input shapes run eagerly."""

    def __init__(
        self,
        world: World,
        flats: Sequence[FlatNetwork],
        wanted: bool,
        warn: Callable[[str], None],
        purpose: str = "",
    ) -> None:
        """Prepare to capture CUDA graphs later. They are used only if `wanted` and on a GPU.

        `flats` holds the weights, gradients and BatchNorm statistics of each network that the
        graphs will run. If a capture fails, `warn` gets a message that includes `purpose`, a phrase
        such as " in validation".
        """
        self.world, self.flats, self.warn, self.purpose = world, flats, warn, purpose
        self.enabled = wanted and supports_graphs(flats[0].weights.device)
        self._graphs: dict[GraphKey, _CapturedGraph] = {}

    def wrap(
        self, functions: Sequence[GraphFunction], examples: Sequence[ExampleMaker]
    ) -> list[GraphFunction]:
        """Capture `functions` as CUDA graphs, and return wrappers that replay the graphs.

        `examples` has one generator of random inputs for each input shape that this rank will see,
        largest first. All ranks must call this together. If a graph fails on any rank, all ranks
        run eagerly from then on.
        """
        causes = self.world.gather(self._capture_all(functions, examples)) if self.enabled else []
        failed = [(rank, cause) for rank, cause in enumerate(causes) if cause]
        if failed:
            self._graphs, self.enabled = {}, False
            gc.collect()  # Free the graphs' memory for eager execution.
            where = "on rank {}, {}".format(*failed[0])
            self.warn(f"Going on without CUDA graphs{self.purpose}, which is slower: {where}.")

        def run(index: int, *inputs: Tensor | None) -> Tensor:
            return self._graphs.get(_graph_key(index, inputs), functions[index])(*inputs)

        return [partial(run, index) for index in range(len(functions))]

    def discard(self) -> None:
        """Drop the captured graphs, so that the next call of `wrap` captures them again."""
        self._graphs = {}

    def _capture_all(
        self, functions: Sequence[GraphFunction], examples: Sequence[ExampleMaker]
    ) -> str | None:
        """Capture a CUDA graph for each function and input shape, and check it against eager mode.

        Returns a message if a capture fails or the results differ, and otherwise None.
        """
        cases = {
            _graph_key(index, example(0)): (function, example)
            for example in examples
            for index, function in enumerate(functions)
        }
        if cases.keys() == self._graphs.keys():
            return None
        try:
            # Try twice: atomic additions have no fixed order, so a correct graph can fail.
            return self._capture_and_compare(cases) and self._capture_and_compare(cases)
        except _CaptureFailed as error:
            return f"capture failed ({error})"

    def _capture_and_compare(
        self, cases: dict[GraphKey, tuple[GraphFunction, ExampleMaker]]
    ) -> str | None:
        """Capture a CUDA graph for each function and input shape in `cases`, and test each graph.

        A graph's output, gradients and BatchNorm updates must match those of eager execution.
        Returns a description of the first mismatch, or None.
        """
        self._graphs = {}  # The eager runs come first: they need the memory that graphs hold.
        references = {key: (self._probe(*case), self._probe(*case)) for key, case in cases.items()}
        graph = None
        for key, (function, example) in cases.items():
            static_inputs, (eager, eager_again) = example(0), references[key]
            try:
                with self._preserving_state():
                    graph, output = capture(partial(function, *static_inputs), graph)
                self._graphs[key] = _CapturedGraph(graph, static_inputs, output)
                replayed = self._probe(self._graphs[key], example)
            except RuntimeError as error:
                raise _CaptureFailed(first_line(error)) from None
            for name, expected in eager.items():
                size, noise = expected.norm(), (eager_again[name] - expected).norm()
                difference = (replayed[name] - expected).norm()
                if difference > TOLERANCE * size + NOISE_FACTOR * noise:
                    return f"a replay's {name} is {difference / size:.0%} off the eager pass's"
        return None

    def _probe(self, function: GraphFunction, example: ExampleMaker) -> dict[str, Tensor]:
        """Run `function` on two random batches, to compare a CUDA graph with eager execution.

        `example` makes the batches. Returns the output, the gradients and the change in BatchNorm
        statistics. The network's state is restored afterwards.
        """
        with self._preserving_state():
            before = self.flats[0].statistics.clone()
            for flat in self.flats:
                flat.gradient.zero_()
            torch.manual_seed(0)
            # The capture used seed 0, so a graph that ignores its inputs fails the comparison.
            outputs = torch.stack([function(*example(seed)) for seed in (1, 2)])
            # The output is either logits or a metrics vector. Of the metrics, compare only the
            # loss, since rounding can change the counts of correct predictions.
            results = {"output": outputs} if outputs.ndim > 2 else {"loss": outputs[:, 0]}
            results |= {
                "gradient": torch.cat([flat.gradient for flat in self.flats]),
                "BatchNorm update": self.flats[0].statistics - before,
            }
            return {
                name: value.double().nan_to_num(0, 0, 0).cpu() for name, value in results.items()
            }

    @contextmanager
    def _preserving_state(self) -> Iterator[None]:
        """Restore the gradients, BatchNorm statistics and random generators when the block ends."""
        state = [
            buffer
            for flat in self.flats
            for buffer in (flat.gradient, flat.statistics, flat.counters)
        ]
        before = [tensor.clone() for tensor in state]
        with torch.random.fork_rng([state[0].device] if state[0].is_cuda else []):
            try:
                yield
            finally:
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(saved)
