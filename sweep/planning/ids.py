"""128-bit ids. Each axis is hashed once, and a grid's ids are mixed from those hashes as arrays of shape [..., 2]."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
import polars as pl

from sweep.kernels.draws import mix64


def of(*facts: object) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(json.dumps(facts).encode()).digest()[:16], "<u8")


_START = of("advsweep")


def of_numbers(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.uint64)[..., None]


def combine(*parts: np.ndarray) -> np.ndarray:
    """Mixes ids into one. Their order matters, and their arrays broadcast."""
    state = _START
    for part in parts:
        state = mix64(state ^ part)
        state = mix64(np.stack([state[..., 0] + state[..., 1], state[..., 1]], axis=-1))[..., ::-1]
    return state


def parse(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(texts)), "<u8").reshape(-1, 2)


def text(ids: np.ndarray) -> pl.Series:
    digits = np.frombuffer(ids.astype("<u8").tobytes().hex().encode(), "S32")
    return pl.Series(digits, dtype=pl.Binary).cast(pl.String)
