"""A parallel `map` over forked processes."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from hvdarts.utils.machine import die_with_parent, wait_until_fork_is_safe

T = TypeVar("T")
R = TypeVar("R")
_functions: list[Callable[[Any], Any]] = []


def _init_worker(function: Callable[[Any], Any]) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends it with no traceback.
    _functions.append(function)


def _call(item: Any) -> Any:
    return _functions[-1](item)


def forked_map(function: Callable[[T], R], items: Iterable[T], processes: int) -> Iterator[R]:
    """Apply `function` to the items in forked processes, and yield the results in order.

    The processes inherit `function`, so it may refer to large or unpicklable objects.
    """
    if processes <= 1:
        yield from map(function, items)
        return
    wait_until_fork_is_safe()
    pool = ProcessPoolExecutor(
        processes, multiprocessing.get_context("fork"), _init_worker, (function,)
    )
    try:
        yield from pool.map(_call, items)
    finally:
        pool.shutdown(cancel_futures=True)
