"""Seeds every random generator from which a user's code can draw: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_NUMPY_SEEDING: Any = np.random.bit_generator  # Its `randbits` seeds every new, unseeded generator.
_PYTHON_GENERATOR: Any = random.Random
_seed_python_generator = random.Random.seed


def _seed_from_global(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seed_python_generator(self, random.getrandbits(128) if a is None else a, version)


@contextmanager
def python_and_numpy_seeded(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators for a `with` block, and restore them afterwards.

    A generator that the block creates without a seed, such as `np.random.default_rng()`, takes its
    seed from Python's global generator instead of from the operating system.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed_sources = _NUMPY_SEEDING.randbits, _PYTHON_GENERATOR.seed
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    _NUMPY_SEEDING.randbits, _PYTHON_GENERATOR.seed = random.getrandbits, _seed_from_global
    try:
        yield
    finally:
        _NUMPY_SEEDING.randbits, _PYTHON_GENERATOR.seed = seed_sources
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _gpus_in_use() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators for a `with` block, then restore them."""
    with python_and_numpy_seeded(seed), torch.random.fork_rng(_gpus_in_use()):
        torch.manual_seed(seed)
        yield


def python_and_numpy_state() -> tuple[Any, ...]:
    """Return the states of Python's and NumPy's global generators, for comparison with `==`."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def random_state() -> tuple[Any, ...]:
    """Return the states of all global generators. Two results differ if any drew in between."""
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus_in_use())]
    return *python_and_numpy_state(), *(state.numpy().tobytes() for state in states)
