"""Runs a file operation over many files, with threads only while the storage is slow to answer."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
THREADS, FILES_PER_CHUNK, CHUNKS_PER_ROUND = 16, 64, 256
SLOW_FILE_SECONDS = 100e-6  # Several times what a small file in the page cache takes.


def map_chunks(work: Callable[[slice], T], files: int) -> Iterator[T]:
    """Divide `range(files)` into slices, and yield `work` of each slice in order.

    Threads hide the latency of a disk or a network. For files that answer at once, they only
    compete for the interpreter. So one chunk is timed before each round of chunks.
    """
    chunks = [slice(start, start + FILES_PER_CHUNK) for start in range(0, files, FILES_PER_CHUNK)]
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(chunks), CHUNKS_PER_ROUND):
            started = time.perf_counter()
            result = work(chunks[first])
            is_slow = time.perf_counter() - started > SLOW_FILE_SECONDS * FILES_PER_CHUNK
            yield result
            rest = chunks[first + 1 : first + CHUNKS_PER_ROUND]
            yield from pool.map(work, rest) if is_slow else map(work, rest)
