"""Prefetches the next batch on a separate CUDA stream, while the device runs the current step."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=tuple[Any, ...])


def make_side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a new CUDA stream for prefetching, or None if `device` is not a CUDA device.

    Callers should reuse the stream for the whole run, because torch reserves a separate memory pool
    for every new stream.
    """
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class StreamPrefetcher(Generic[T]):
    """An iterator over tuples of tensors that can prepare its next item early, on a CUDA stream."""

    def __init__(self, items: Iterator[T], stream: torch.cuda.Stream | None) -> None:
        self._items, self._stream = items, stream
        self._next: T | None = None

    def prefetch(self) -> None:
        """Fetch the wrapped iterator's next item ahead of time, unless it is already fetched.

        Call this after queueing a training step on the GPU and before waiting for its result, so
        that the fetch overlaps with the step.
        """
        if self._next is None and self._stream is None:
            self._next = next(self._items, None)
        elif self._next is None:
            with torch.cuda.stream(self._stream):
                self._next = next(self._items, None)

    def __next__(self) -> T:
        self.prefetch()
        item, self._next = self._next, None
        if item is None:
            raise StopIteration
        if self._stream is not None:
            compute = torch.cuda.current_stream(self._stream.device)
            compute.wait_stream(self._stream)
            for tensor in item:
                if isinstance(tensor, Tensor):
                    tensor.record_stream(compute)
        return item
