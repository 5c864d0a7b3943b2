"""Random numbers computed by hashing integer keys, such as the seed and the step.

There is no generator state to save in a checkpoint. The hash function is SplitMix64, implemented
here so that the numbers cannot change with a library's version.
"""

from enum import IntEnum

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Purpose(IntEnum):
    """Integers that are mixed into seeds, so that each use of randomness gets its own stream.

    Resuming or reproducing an existing run depends on these values, so they must never change.
    """

    ORDER = 1
    CROP = 2
    COLOUR = 3
    DROP_PATH = 4
    DROPOUT = 5
    SPLIT = 6
    MIX = 7
    FAULT = 8
    QUANTISE = 9
    POWER = 10
    PULL = 11
    SEARCH = 20
    STAGE = 21
    METHOD = 22
    CLASSES = 30
    BALANCE = 31
    AUTO_AUGMENT = 32


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def derive_seed(*keys: int) -> int:
    """Hash any integers into one non-negative 63-bit seed."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _mix(state + _GOLDEN + np.uint64(key % 2**64))
    return int(state[0] >> np.uint64(1))


def _hashes(keys: tuple[int, ...], items: np.ndarray) -> np.ndarray:
    return _mix(items.astype(np.uint64) * _GOLDEN + np.uint64(derive_seed(*keys)))


def uniform(keys: tuple[int, ...], items: np.ndarray, count: int) -> np.ndarray:
    """Return a (len(items), count) array of uniform random numbers in [0, 1).

    `items` holds integer ids. Row i is computed by hashing `items[i]` with `keys`, such as the seed
    and the epoch, so it does not depend on the other items.
    """
    columns = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    bits = _mix(_hashes(keys, items)[:, None] + columns)
    return (bits >> np.uint64(11)) * 2.0**-53


def permutation(keys: tuple[int, ...], length: int) -> np.ndarray:
    """Return a random permutation of `range(length)` that depends only on `keys`."""
    # The hash is one-to-one, so there are no ties that sort algorithms could break differently.
    return np.argsort(_hashes(keys, np.arange(length)))
