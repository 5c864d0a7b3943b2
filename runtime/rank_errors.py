"""Rank-synchronised errors: when a start-up step fails on one rank, all ranks raise its error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from hvdarts.exchange.world import World
from hvdarts.runtime.exits import SharedError, explain_error

T = TypeVar("T")


@contextmanager
def synchronised_errors(world: World) -> Iterator[None]:
    """Run a `with` block on every rank, and if it fails on any rank, raise the error on all.

    Only errors that the user can fix, such as a missing file, are passed on to the other ranks. Any
    other exception is raised only where it occurred. The block must not call collectives.
    """
    message, cause = None, None
    try:
        yield
    except Exception as error:
        message, cause = explain_error(error), error
        if message is None:
            raise
    messages = world.gather(message)
    for rank, text in enumerate(messages):
        if text is not None:
            where = "" if rank == 0 or all(messages) else f"On rank {rank}: "
            raise SharedError(where + text) from cause


def run_on_rank_0(world: World, action: Callable[[], T]) -> T:
    """Run `action` on rank 0 only, and return its result on every rank.

    If `action` raises an error that the user can fix, every rank raises that error.
    """
    with synchronised_errors(world):
        result = action() if world.is_main else None
    return cast(T, world.broadcast(result))
