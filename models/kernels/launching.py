"""Launching kernels, each on a stream that has waited for the maps which it reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.models.kernels.compiling import CompileJob
from hvdarts.models.kernels.tiles import TUNED_TILES, TileConfig, candidates, tile_outputs


@dataclass(eq=False)
class FeatureMap:
    pixels: Tensor  # Images × height × width × channels, perhaps a slice of a wider one's channels.
    ready: Any = None  # The event after which it, and its BatchNorm's sums, may be read.

    @classmethod
    def from_tensor(cls, x: Tensor) -> "FeatureMap":
        return cls(x.detach().permute(0, 2, 3, 1).contiguous())

    def tensor(self) -> Tensor:
        return self.pixels.permute(0, 3, 1, 2)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def area(self) -> int:
        return self.pixels.shape[1] * self.pixels.shape[2]

    @property
    def rows(self) -> int:
        return len(self.pixels) * self.area

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    def new(
        self, channels: int = 0, stride: int = 1, dtype: torch.dtype | None = None
    ) -> "FeatureMap":
        sides = (-(-side // stride) for side in self.size)
        shape = (len(self.pixels), *sides, channels or self.channels)
        return FeatureMap(self.pixels.new_empty(shape, dtype=dtype))

    def split(self, count: int) -> list["FeatureMap"]:
        return [FeatureMap(part, self.ready) for part in self.pixels.chunk(count, dim=3)]

    @property
    def pitch(self) -> int:
        """The distance from one pixel to the next, which in a slice is more than its channels."""
        # The stride of an axis of length 1 may be anything.
        axis = next((i for i in (2, 1, 0) if self.pixels.shape[i] > 1), None)
        return self.channels if axis is None else self.pixels.stride(axis)

    @property
    def layout(self) -> tuple[int, int, int]:
        """The height, width and pitch, which a kernel that reads neighbours is compiled for."""
        return *self.size, self.pitch


def _triton_argument(value: Any, maps: list[FeatureMap]) -> Any:
    """As Triton takes it. `maps` collects those in it."""
    if isinstance(value, FeatureMap):
        maps.append(value)
        return value.pixels, value.pitch
    return (
        tuple(_triton_argument(item, maps) for item in value) if isinstance(value, tuple) else value
    )


def describe_argument(value: Any) -> Any:
    """All that Triton may compile into a kernel of such an argument, as plain values."""
    if isinstance(value, Tensor):
        misaligned = bool(value.storage_offset() * value.itemsize % 16)
        return {"dtype": str(value.dtype), "address": 16 + misaligned}
    if isinstance(value, int) and value != 1:
        return 16 + bool(value % 16)
    return [describe_argument(item) for item in value] if isinstance(value, tuple) else value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor):
        yield value


def _map_tensors(value: Any, transform: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_tensors(item, transform) for item in value)
    return transform(value) if isinstance(value, Tensor) else value


def _zeros_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return zeros with the shape, strides and alignment of `tensor`, which may be a slice."""
    offset = tensor.storage_offset() % 16
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.zeros(offset + last + 1, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


class KernelLaunch(NamedTuple):
    kernel: Any
    rows: int
    channels: int
    operands: tuple[Any, ...]
    sizes: tuple[int, ...]
    constants: dict[str, int]

    @property
    def tuning_key(self) -> str:
        """A key for the launches that share their tuned tiles. Their maps may differ in size."""
        return f"{self.kernel.__name__} {self.constants} {describe_argument(self.operands)}"

    @property
    def is_reduction(self) -> bool:
        return "T" in self.kernel.arg_names

    def with_zero_operands(self, device: torch.device) -> "KernelLaunch":
        """Return this launch with operands of its own: zeros, or only shapes on the meta device."""
        operands = _map_tensors(self.operands, lambda tensor: _zeros_like(tensor, device))
        return self._replace(operands=operands)

    def candidates(self) -> list[TileConfig]:
        first = next(_tensors_in(self.operands))
        return candidates(self.kernel.__name__, self.channels, self.constants, first.itemsize)

    def launch_arguments(
        self, tiles: TileConfig
    ) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, int]]:
        """The grid, the arguments after the operands, and the named ones."""
        keywords = self.constants | {"BM": tiles.rows, "BC": tiles.channels}
        channel_blocks, output_blocks = -(-self.channels // tiles.channels), 1
        if outputs := self.constants.get("CO"):
            keywords["BO"] = tile_outputs(outputs)
            channel_blocks, output_blocks = (
                channel_blocks if self.is_reduction else 1,
                -(-outputs // keywords["BO"]),
            )
        row_tiles = -(-self.rows // tiles.rows)
        tiles_per_program = (
            min(-(-row_tiles * channel_blocks * output_blocks // tiles.programs), row_tiles)
            if self.is_reduction
            else 1
        )
        if self.kernel.__name__ == "finish_norm":  # It needs all rows of its channels.
            tiles_per_program = row_tiles
        sizes = (
            (*self.sizes, self.rows, tiles_per_program)
            if self.is_reduction
            else (*self.sizes, self.rows)
        )
        keywords |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return (-(-row_tiles // tiles_per_program), channel_blocks, output_blocks), sizes, keywords

    def to_job(self, tiles: TileConfig, deadline: float | None = None) -> CompileJob:
        _, sizes, keywords = self.launch_arguments(tiles)
        arguments = [*describe_argument(self.operands), *sizes]
        return CompileJob(
            self.kernel.fn.__module__, self.kernel.__name__, arguments, keywords, deadline
        )

    def chosen_tiles(self) -> TileConfig:
        return TUNED_TILES.get(self.tuning_key) or self.candidates()[0]

    def rows_per_program(self) -> int:
        tiles = self.chosen_tiles()
        return tiles.rows * (self.launch_arguments(tiles)[1][-1] if self.is_reduction else 1)

    def run(self, tiles: TileConfig | None = None) -> None:
        grid, sizes, keywords = self.launch_arguments(tiles or self.chosen_tiles())
        self.kernel[grid](*self.operands, *sizes, **keywords)


class KernelLauncher:
    """Within `side_by_side`, launches that do not depend on each other go to different streams.

    A CUDA graph keeps them as parallel branches.
    """

    def __init__(
        self,
        streams: Sequence[Any],
        record: list[KernelLaunch] | None,
        progress: Callable[[], None],
    ) -> None:
        """With a `record`, no launch runs. Each is added to it, with its operands' shapes only."""
        self.streams, self.record, self.progress = streams, record, progress
        self._last_events: dict[
            Any, Any
        ] = {}  # For each stream in use, the event that ends its work.
        self._held: list[Any] = []
        self._start: Any = None

    @contextmanager
    def concurrent_streams(self, enabled: bool = True) -> Iterator[None]:
        """All memory comes from the main stream, so none may be freed before the others join it."""
        if not (enabled and self.streams):
            yield
            return
        main = torch.cuda.current_stream()
        self._start = main.record_event()
        try:
            yield
        finally:
            for event in self._last_events.values():
                main.wait_event(event)
            for held in self._held:
                held.ready = None
            self._start, self._last_events, self._held = None, {}, []

    def _stream_after(self, events: list[Any]) -> Any:
        """One that has just made an input, or else the one that has rested longest."""
        producers = [stream for stream, last in self._last_events.items() if last in events]
        unused = [stream for stream in self.streams if stream not in self._last_events]
        stream = [*producers, *unused, *self._last_events][0]
        last_event = self._last_events.pop(stream, None)
        for event in events + [self._start] * (last_event is None):
            if event is not last_event:
                stream.wait_event(event)
        return stream

    def __call__(
        self,
        kernel: Any,
        over: FeatureMap,
        operands: tuple[Any, ...],
        sizes: tuple[int, ...],
        writes: Sequence[FeatureMap | None],
        **constants: int,
    ) -> KernelLaunch:
        """Launch a kernel, or record it. Its programs share out the rows of `over`."""
        maps: list[FeatureMap] = []
        channels = constants.get("C") or constants["CI"]
        launch = KernelLaunch(
            kernel, over.rows, channels, _triton_argument(operands, maps), sizes, constants
        )
        if self.record is not None:
            self.record.append(launch.with_zero_operands(torch.device("meta")))
        elif self._start is None:
            launch.run()
        else:
            self._run_on_a_side_stream(launch, maps, [m for m in writes if m is not None])
        self.progress()
        return launch

    def _run_on_a_side_stream(
        self, launch: KernelLaunch, maps: list[FeatureMap], writes: list[FeatureMap]
    ) -> None:
        stream = self._stream_after(list(dict.fromkeys(m.ready for m in maps if m.ready)))
        with torch.cuda.stream(stream):
            launch.run()
        self._last_events[stream] = stream.record_event()
        for written in writes:
            written.ready = self._last_events[stream]
        self._held += maps + writes
