"""Checks that a user's search method gives the same results whenever it runs with one --seed."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.method import PassPurpose, Progress
from hvdarts.nas.method_loading import forget_imported_methods


def call_hooks(architecture: Architecture, progress: Progress) -> list[tuple[str, Tensor]]:
    """Call the hooks that compute with α, and return (hook's name, result) for each call."""
    purposes: tuple[PassPurpose, ...] = ("alpha", "weights")
    results = [
        ("mixing", architecture.mixing(replace(progress, purpose=purpose)))
        for purpose in (purposes if architecture.method.learns else purposes[1:])
    ]
    results += [("penalty", architecture.penalty(progress))]
    scores = architecture.scores(progress)
    return [*results, ("scores", scores), ("derive", architecture.choose(scores))]


def check_repeatable(build: Callable[[], Architecture], progress: Progress) -> None:
    """Build the search method twice, and raise an error unless its hooks give the same results.

    The second build imports the method's file again, and runs another step first. That reveals
    numbers from the clock or the operating system, and random numbers that were cached.
    """
    first = build()
    state = first.clone_state_dict()
    expected = [("start", first.current_alpha()), *call_hooks(first, progress)]
    forget_imported_methods()
    second = build()
    initial_alpha = second.current_alpha()
    call_hooks(second, replace(progress, step=progress.step + 1))
    second.load_state_dict(state)  # A method may measure something once, and keep it in `state()`.
    actual = [("start", initial_alpha), *call_hooks(second, progress)]
    for (hook, one), (_, other) in zip(expected, actual, strict=True):
        if not torch.equal(one, other):
            raise first.hooks.error(
                hook,
                "gives other results when it is run again with the same --seed. Do not use the "
                "clock or the system's random numbers, and keep cached random numbers in state()",
            )
