"""Counter-based random draws: a value depends on its cell's seed, the round, a name and an index, and on nothing else.

No generator carries state from one round to the next, so batch-mates and restarts cannot change what a cell draws.
"""

import math
import zlib

import numpy as np

GOLDEN_RATIO = 0x9E3779B97F4A7C15
MIXING_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)  # shift, then factor


def mix64(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, a bijection of uint64."""
    for shift, factor in MIXING_ROUNDS:
        mixed = values >> shift  # The rest is in place, since image-sized noise comes from here too.
        mixed ^= values
        mixed *= factor
        values = mixed
    return values


def as_uniform(bits: np.ndarray) -> np.ndarray:
    return (bits >> np.uint64(11)) * 2.0**-53


class Draws:
    """One round's randomness. Every result has one row per cell; different names are independent."""

    def __init__(self, seeds: np.ndarray, rounds: np.ndarray) -> None:
        self._keys = mix64(mix64(seeds) + rounds.astype(np.uint64) * GOLDEN_RATIO)

    def bits(self, name: str, *shape: int) -> np.ndarray:
        return self.bits_at(name, np.arange(math.prod(shape))).reshape(len(self._keys), *shape)

    def bits_at(self, name: str, positions: np.ndarray) -> np.ndarray:
        """Gives those of a flat draw's values, without making the others."""
        counters = positions.astype(np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
        return mix64(self._keys[:, None] + counters * GOLDEN_RATIO)

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        """Floats in [0, 1)."""
        return as_uniform(self.bits(name, *shape))

    def below(self, name: str, high: np.ndarray | int, *shape: int) -> np.ndarray:
        """Integers in [0, high), where `high` broadcasts against the result."""
        return (self.uniform(name, *shape) * high).astype(np.int64)

    def order(self, name: str, allowed: np.ndarray) -> np.ndarray:
        """Each row's column numbers, the allowed ones first and in random order."""
        return np.argsort(self.uniform(name, allowed.shape[1]) + ~allowed, axis=1, kind="stable")
