"""Random numbers as a function of position.

Nothing here has a state, so a resumed run, or one member of an ensemble run alone, draws what the whole run drew.
Stored runs depend on these values: neither the hash nor the numbers of the purposes may change.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FEISTEL_ROUNDS = 6


class Purpose(IntEnum):
    """Keeps draws that share a seed and a position independent."""

    MEMBER = 1
    SPLIT = 2
    ORDER = 3
    BOOTSTRAP = 4
    FOLDS = 5
    CROP = 6
    FLIP = 7
    MIXUP = 8
    PARTNER = 9
    STEP = 10
    TRANSFORM = 11
    SCORING = 12
    ROUNDING = 20


def bits(*keys: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each element of the broadcast keys: SplitMix64 (Steele et al., 2014), once per key."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def uniform(*keys: ArrayLike) -> NDArray[np.float64]:
    """Floats in [0, 1)."""
    return (bits(*keys) >> np.uint64(11)) * 2.0**-53


def integers(limit: int, *keys: ArrayLike) -> NDArray[np.int64]:
    """Integers in [0, limit)."""
    return (bits(*keys) % np.uint64(limit)).astype(np.int64)


def permutation(size: int, *keys: ArrayLike) -> NDArray[np.int64]:
    """An order of range(size) along the last axis."""
    return np.argsort(bits(*keys, np.arange(size)), axis=-1)


def permuted(positions: NDArray[np.int64], size: int, *keys: ArrayLike) -> NDArray[np.int64]:
    """Look up `positions` in a random permutation of range(size), without building it. The keys broadcast with them.

    A Feistel network permutes the next power of four, and is applied until the value is in range (cycle walking).
    """
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [bits(*keys, number) for number in range(_FEISTEL_ROUNDS)]
    values = positions.astype(np.uint64)
    walking = np.ones(1, bool)
    while walking.any():
        left, right = values >> half, values & mask
        for key in round_keys:
            left, right = right, left ^ (bits(key ^ right) & mask)
        values = np.where(walking, (left << half) | right, values)
        walking = values >= size
    return values.astype(np.int64)


def member_seed(seed: int, member: int) -> int:
    """Member 0 keeps the run's seed. The others' seeds fit 53 bits, so that any JSON reader holds them exactly."""
    return seed if member == 0 else int(integers(2**53, seed, Purpose.MEMBER, member)[0])
