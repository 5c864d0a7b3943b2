"""Spreading work over forked processes."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from hvdarts.utils.machine import die_with_parent, settle_before_fork

T = TypeVar("T")
R = TypeVar("R")
_work: list[Callable[[Any], Any]] = []


def _start(work: Callable[[Any], Any]) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends it with no traceback.
    _work.append(work)


def _call(item: Any) -> Any:
    return _work[-1](item)


def forked_map(work: Callable[[T], R], items: Iterable[T], processes: int) -> Iterator[R]:
    """Results in order. `work` is inherited, so it may hold large or unpicklable things."""
    if processes <= 1:
        yield from map(work, items)
        return
    settle_before_fork()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,))
    try:
        yield from pool.map(_call, items)
    finally:
        pool.shutdown(cancel_futures=True)
