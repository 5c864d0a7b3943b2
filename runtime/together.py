"""Start-up steps whose refusal, on any rank, becomes one error on all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from hvdarts.exchange.world import World
from hvdarts.runtime.exits import SharedError, explain

T = TypeVar("T")


@contextmanager
def on_every_rank(world: World) -> Iterator[None]:
    """The block must not use collectives."""
    message = None
    try:
        yield
    except Exception as error:
        if (message := explain(error)) is None:
            raise
    messages = world.gather(message)
    for rank, text in enumerate(messages):
        if text is not None:
            raise SharedError(text if rank == 0 or all(messages) else f"On rank {rank}: {text}")


def from_rank_0(world: World, action: Callable[[], T]) -> T:
    """Only rank 0 acts, and every rank gets its result."""
    with on_every_rank(world):
        result = action() if world.leads else None
    return cast(T, world.broadcast(result))
