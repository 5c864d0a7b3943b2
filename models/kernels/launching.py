"""Launches Triton kernels, and runs independent ones concurrently on several CUDA streams."""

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
    """An NHWC tensor for the Triton kernels, with a CUDA event that marks when it is ready."""

    pixels: Tensor  # Images × height × width × channels. May be a channel slice of a wider map.
    ready: Any = None  # The event after which the map and its BatchNorm's sums may be read.

    @classmethod
    def from_tensor(cls, x: Tensor) -> "FeatureMap":
        """Convert a tensor of shape NCHW to a `FeatureMap`, which is NHWC and outside autograd.

        The data is shared if `x` is in channels_last memory, and copied otherwise.
        """
        return cls(x.detach().permute(0, 2, 3, 1).contiguous())

    def tensor(self) -> Tensor:
        """Return the feature map as an NCHW-shaped view."""
        return self.pixels.permute(0, 3, 1, 2)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def area(self) -> int:
        return self.pixels.shape[1] * self.pixels.shape[2]

    @property
    def rows(self) -> int:
        """The number of pixels in the whole batch: images × height × width."""
        return len(self.pixels) * self.area

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    def new(
        self, channels: int = 0, stride: int = 1, dtype: torch.dtype | None = None
    ) -> "FeatureMap":
        """Allocate and return an uninitialised feature map, by default shaped like this one.

        The height and width are divided by `stride`, rounding up. `channels` and `dtype` replace
        this map's values if they are given.
        """
        sides = (-(-side // stride) for side in self.size)
        shape = (len(self.pixels), *sides, channels or self.channels)
        return FeatureMap(self.pixels.new_empty(shape, dtype=dtype))

    def split(self, count: int) -> list["FeatureMap"]:
        """Split the feature map along its channels into `count` views."""
        return [FeatureMap(part, self.ready) for part in self.pixels.chunk(count, dim=3)]

    @property
    def pitch(self) -> int:
        """Return the number of elements from one pixel to the next in memory.

        This is the number of channels, unless the feature map is a slice of a wider one.
        """
        # The stride of an axis of length 1 may be anything.
        axis = next((i for i in (2, 1, 0) if self.pixels.shape[i] > 1), None)
        return self.channels if axis is None else self.pixels.stride(axis)

    @property
    def layout(self) -> tuple[int, int, int]:
        """The tuple (height, width, number of elements from one pixel to the next in memory)."""
        return *self.size, self.pitch


def _triton_argument(value: Any, maps: list[FeatureMap]) -> Any:
    """Replace each `FeatureMap` in a nested kernel argument with a (tensor, pixel stride) pair.

    Return the converted argument. The replaced feature maps are also appended to `maps`.
    """
    if isinstance(value, FeatureMap):
        maps.append(value)
        return value.pixels, value.pitch
    if isinstance(value, tuple):
        return tuple(_triton_argument(item, maps) for item in value)
    return value


def describe_argument(value: Any) -> Any:
    """Reduce a kernel argument to the properties that affect Triton's compiler, as JSON data.

    For example, a tensor is reduced to its dtype and its 16-byte alignment.
    """
    if isinstance(value, Tensor):
        misaligned = bool(value.storage_offset() * value.itemsize % 16)
        return {"dtype": str(value.dtype), "address": 16 + misaligned}
    # Triton specialises an integer on whether it is 1, and on whether it is a multiple of 16.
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
    """A Triton kernel together with the arguments for one call of it.

    The call can be run, timed with different tile sizes, or compiled ahead of time.
    """

    kernel: Any
    rows: int  # The rows and channels that are divided into tiles.
    channels: int
    operands: tuple[Any, ...]  # The kernel's first arguments: tensors, and tuples of them.
    sizes: tuple[int, ...]  # The integer arguments that follow the operands.
    constants: dict[str, int]  # Compile-time arguments, by name.

    @property
    def tuning_key(self) -> str:
        """The dict key under which the fastest tile sizes for this kernel call are stored.

        Calls that differ only in batch size or image size share a key.
        """
        return f"{self.kernel.__name__} {self.constants} {describe_argument(self.operands)}"

    @property
    def is_reduction(self) -> bool:
        """Return whether the kernel sums over pixels.

        Such a kernel has an argument T, the number of tiles that each Triton program loops over.
        """
        return "T" in self.kernel.arg_names

    def with_zero_operands(self, device: torch.device) -> "KernelLaunch":
        """Return a copy of this kernel call whose tensors are newly allocated zeros on `device`.

        On the meta device, the copy keeps only the shapes and takes no memory.
        """
        operands = _map_tensors(self.operands, lambda tensor: _zeros_like(tensor, device))
        return self._replace(operands=operands)

    def candidates(self) -> list[TileConfig]:
        """Return the tile (Triton block) sizes that autotuning should time for this kernel call.

        The first entry is the default, which is used without autotuning.
        """
        first = next(_tensors_in(self.operands))
        return candidates(self.kernel.__name__, self.channels, self.constants, first.itemsize)

    def launch_arguments(
        self, tiles: TileConfig
    ) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, int]]:
        """Return (grid, integer arguments, keyword arguments) for launching this Triton kernel.

        `tiles` sets how many pixels and channels each Triton program handles at a time.
        """
        keywords = self.constants | {"BM": tiles.rows, "BC": tiles.channels}
        channel_blocks, output_blocks = -(-self.channels // tiles.channels), 1
        outputs = self.constants.get("CO")
        if outputs:
            keywords["BO"] = tile_outputs(outputs)
            output_blocks = -(-outputs // keywords["BO"])
            if not self.is_reduction:  # A forward 1×1 convolution loops over its input channels.
                channel_blocks = 1
        row_tiles, tiles_per_program = -(-self.rows // tiles.rows), 1
        sizes = (*self.sizes, self.rows)
        if self.is_reduction:
            all_tiles = row_tiles * channel_blocks * output_blocks
            tiles_per_program = min(-(-all_tiles // tiles.programs), row_tiles)
            if self.kernel.__name__ == "finish_norm":  # A program needs all rows of its channels.
                tiles_per_program = row_tiles
            sizes = (*sizes, tiles_per_program)
        keywords |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return (-(-row_tiles // tiles_per_program), channel_blocks, output_blocks), sizes, keywords

    def to_job(self, tiles: TileConfig, deadline: float | None = None) -> CompileJob:
        """Return a JSON-serialisable description of this kernel call, for a subprocess to compile.

        `tiles` holds the block sizes to compile for. The subprocess skips the kernel if
        `time.time()` has passed `deadline`.
        """
        _, sizes, keywords = self.launch_arguments(tiles)
        arguments = [*describe_argument(self.operands), *sizes]
        return CompileJob(
            self.kernel.fn.__module__, self.kernel.__name__, arguments, keywords, deadline
        )

    def chosen_tiles(self) -> TileConfig:
        """Return the block sizes that autotuning found fastest for this kernel call.

        If the call has not been tuned, return the kernel's default sizes.
        """
        return TUNED_TILES.get(self.tuning_key) or self.candidates()[0]

    def rows_per_program(self) -> int:
        """Return how many pixels of the feature map each Triton program of this call handles."""
        tiles = self.chosen_tiles()
        return tiles.rows * (self.launch_arguments(tiles)[1][-1] if self.is_reduction else 1)

    def run(self, tiles: TileConfig | None = None) -> None:
        grid, sizes, keywords = self.launch_arguments(tiles or self.chosen_tiles())
        self.kernel[grid](*self.operands, *sizes, **keywords)


class KernelLauncher:
    """Launches the Triton kernels of one forward and backward pass.

    Inside `concurrent_streams`, independent kernels run on separate CUDA streams. Elsewhere, all
    kernels run on the current stream.
    """

    def __init__(
        self,
        streams: Sequence[Any],
        record: list[KernelLaunch] | None,
        progress: Callable[[], None],
    ) -> None:
        """Create a launcher that may spread Triton kernels over the CUDA `streams`.

        If `record` is a list, each kernel call is appended to it, with meta tensors, instead of
        being run. `progress` is called after each kernel call.
        """
        self.streams, self.record, self.progress = streams, record, progress
        # For each stream in use, the event after its latest launch. The longest idle comes first.
        self._last_events: dict[Any, Any] = {}
        self._held: list[Any] = []  # Feature maps that must not be freed yet.
        self._start: Any = None  # The main stream's event at the start of `concurrent_streams`.

    @contextmanager
    def concurrent_streams(self, enabled: bool = True) -> Iterator[None]:
        """Spread the kernels launched inside the `with` block over several CUDA streams.

        When the block ends, the current stream waits for all of those kernels.
        """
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
        """Choose and return a CUDA stream for the next kernel, and make it wait for `events`.

        `events` mark when the kernel's inputs are ready. Prefer a stream that has just produced an
        input, then an unused stream, then the stream that has been idle longest.
        """
        producers = [stream for stream, last in self._last_events.items() if last in events]
        unused = [stream for stream in self.streams if stream not in self._last_events]
        stream = [*producers, *unused, *self._last_events][0]
        last_event = self._last_events.pop(stream, None)
        awaited = [*events, self._start] if last_event is None else events
        for event in awaited:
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
        """Launch a Triton kernel over the pixels of the feature map `over`.

        `operands` are the kernel's tensor arguments, and `sizes` are its integer arguments.
        `writes` lists its outputs, so that later kernels can wait for them. Return a description of
        the call.
        """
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
        # All memory is allocated on the main stream, so the feature maps must stay alive until the
        # main stream has waited for the side streams.
        self._held += maps + writes
