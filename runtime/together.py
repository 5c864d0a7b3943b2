"""Start-up steps whose refusal, on any rank, becomes one error on all of them."""

from collections.abc import Callable
from typing import TypeVar, cast

from exchange.world import World
from runtime.exits import SharedError, explain

T = TypeVar("T")


def on_every_rank(world: World, action: Callable[[], T]) -> T:
    """`action` must not use collectives."""
    result, message = None, None
    try:
        result = action()
    except Exception as error:
        if (message := explain(error)) is None:
            raise
    messages = world.gather(message)
    for rank, text in enumerate(messages):
        if text is not None:
            raise SharedError(text if rank == 0 or all(messages) else f"On rank {rank}: {text}")
    return cast(T, result)


def from_rank_0(world: World, action: Callable[[], T]) -> T:
    """Only rank 0 acts, and every rank gets its result."""
    return cast(T, world.broadcast(on_every_rank(world, lambda: action() if world.leads else None)))
