"""Launching kernels, each on a stream that has waited for the maps which it reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdarts.models.kernels.compiling import Job
from hvdarts.models.kernels.tiles import TUNED, Tiles, candidates, outputs_of_tile


@dataclass(eq=False)
class Map:
    pixels: Tensor  # Images × height × width × channels, perhaps a slice of a wider one's channels.
    ready: Any = None  # The event after which it, and its BatchNorm's sums, may be read.

    @classmethod
    def of(cls, x: Tensor) -> "Map":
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

    def new(self, channels: int = 0, stride: int = 1, dtype: torch.dtype | None = None) -> "Map":
        sides = (-(-side // stride) for side in self.size)
        shape = (len(self.pixels), *sides, channels or self.channels)
        return Map(self.pixels.new_empty(shape, dtype=dtype))

    def split(self, count: int) -> list["Map"]:
        return [Map(part, self.ready) for part in self.pixels.chunk(count, dim=3)]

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


def _plain(value: Any, maps: list[Map]) -> Any:
    """As Triton takes it. `maps` collects those in it."""
    if isinstance(value, Map):
        maps.append(value)
        return value.pixels, value.pitch
    return tuple(_plain(item, maps) for item in value) if isinstance(value, tuple) else value


def described(value: Any) -> Any:
    """All that Triton may compile into a kernel of such an argument, as plain values."""
    if isinstance(value, Tensor):
        misaligned = bool(value.storage_offset() * value.itemsize % 16)
        return {"dtype": str(value.dtype), "address": 16 + misaligned}
    if isinstance(value, int) and value != 1:
        return 16 + bool(value % 16)
    return [described(item) for item in value] if isinstance(value, tuple) else value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor):
        yield value


def _with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_tensors(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def _zeros_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return zeros with the shape, strides and alignment of `tensor`, which may be a slice."""
    offset = tensor.storage_offset() % 16
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.zeros(offset + last + 1, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


class Launch(NamedTuple):
    kernel: Any
    rows: int
    channels: int
    operands: tuple[Any, ...]
    sizes: tuple[int, ...]
    fixed: dict[str, int]

    @property
    def kind(self) -> str:
        """A key for the launches that share their tuned tiles. Their maps may differ in size."""
        return f"{self.kernel.__name__} {self.fixed} {described(self.operands)}"

    @property
    def adds_up(self) -> bool:
        return "T" in self.kernel.arg_names

    def on(self, device: torch.device) -> "Launch":
        """Return this launch with operands of its own: zeros, or only shapes on the meta device."""
        operands = _with_tensors(self.operands, lambda tensor: _zeros_like(tensor, device))
        return self._replace(operands=operands)

    def candidates(self) -> list[Tiles]:
        first = next(_tensors_in(self.operands))
        return candidates(self.kernel.__name__, self.channels, self.fixed, first.itemsize)

    def call(self, tiles: Tiles) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, int]]:
        """The grid, the arguments after the operands, and the named ones."""
        named = self.fixed | {"BM": tiles.rows, "BC": tiles.channels}
        across, deep = -(-self.channels // tiles.channels), 1
        if outputs := self.fixed.get("CO"):
            named["BO"] = outputs_of_tile(outputs)
            across, deep = across if self.adds_up else 1, -(-outputs // named["BO"])
        count = -(-self.rows // tiles.rows)
        each = min(-(-count * across * deep // tiles.programs), count) if self.adds_up else 1
        if self.kernel.__name__ == "finish_norm":  # It needs all rows of its channels.
            each = count
        sizes = (*self.sizes, self.rows, each) if self.adds_up else (*self.sizes, self.rows)
        named |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return (-(-count // each), across, deep), sizes, named

    def job(self, tiles: Tiles, deadline: float | None = None) -> Job:
        _, sizes, named = self.call(tiles)
        arguments = [*described(self.operands), *sizes]
        return Job(self.kernel.fn.__module__, self.kernel.__name__, arguments, named, deadline)

    def chosen_tiles(self) -> Tiles:
        return TUNED.get(self.kind) or self.candidates()[0]

    def rows_per_program(self) -> int:
        tiles = self.chosen_tiles()
        return tiles.rows * (self.call(tiles)[1][-1] if self.adds_up else 1)

    def run(self, tiles: Tiles | None = None) -> None:
        grid, sizes, named = self.call(tiles or self.chosen_tiles())
        self.kernel[grid](*self.operands, *sizes, **named)


class Launcher:
    """Within `side_by_side`, launches that do not depend on each other go to different streams.

    A CUDA graph keeps them as parallel branches.
    """

    def __init__(
        self, streams: Sequence[Any], record: list[Launch] | None, progress: Callable[[], None]
    ) -> None:
        """With a `record`, no launch runs. Each is added to it, with its operands' shapes only."""
        self.streams, self.record, self.progress = streams, record, progress
        self._last: dict[Any, Any] = {}  # For each stream in use, the event that ends its work.
        self._held: list[Any] = []
        self._start: Any = None

    @contextmanager
    def side_by_side(self, wanted: bool = True) -> Iterator[None]:
        """All memory comes from the main stream, so none may be freed before the others join it."""
        if not (wanted and self.streams):
            yield
            return
        main = torch.cuda.current_stream()
        self._start = main.record_event()
        try:
            yield
        finally:
            for event in self._last.values():
                main.wait_event(event)
            for held in self._held:
                held.ready = None
            self._start, self._last, self._held = None, {}, []

    def _stream_after(self, events: list[Any]) -> Any:
        """One that has just made an input, or else the one that has rested longest."""
        follows = [stream for stream, last in self._last.items() if last in events]
        unused = [stream for stream in self.streams if stream not in self._last]
        stream = [*follows, *unused, *self._last][0]
        own = self._last.pop(stream, None)
        for event in events + [self._start] * (own is None):
            if event is not own:
                stream.wait_event(event)
        return stream

    def __call__(
        self,
        kernel: Any,
        over: Map,
        operands: tuple[Any, ...],
        sizes: tuple[int, ...],
        writes: Sequence[Map | None],
        **fixed: int,
    ) -> Launch:
        """Launch a kernel, or record it. Its programs share out the rows of `over`."""
        maps: list[Map] = []
        channels = fixed.get("C") or fixed["CI"]
        launch = Launch(kernel, over.rows, channels, _plain(operands, maps), sizes, fixed)
        if self.record is not None:
            self.record.append(launch.on(torch.device("meta")))
        elif self._start is None:
            launch.run()
        else:
            self._run_on_a_side_stream(launch, maps, [m for m in writes if m is not None])
        self.progress()
        return launch

    def _run_on_a_side_stream(self, launch: Launch, maps: list[Map], writes: list[Map]) -> None:
        stream = self._stream_after(list(dict.fromkeys(m.ready for m in maps if m.ready)))
        with torch.cuda.stream(stream):
            launch.run()
        self._last[stream] = stream.record_event()
        for written in writes:
            written.ready = self._last[stream]
        self._held += maps + writes
