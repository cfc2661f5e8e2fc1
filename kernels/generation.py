"""The plan of one generation of the evolutionary attack, which evolve.py and evolve_triton.py both carry out."""

from dataclasses import dataclass

import numpy as np

MUTATIONS = 2


@dataclass(frozen=True)
class Generation:
    """Says how to make each child. Arrays are [cells, slots, ...] unless noted; each cell numbers its own slots."""

    parent: np.ndarray
    key: np.ndarray  # uint32 [..., MUTATIONS]: decides a mutation's positions and signs
    draws: np.ndarray  # [..., MUTATIONS]: positions drawn, with replacement; 0 skips the mutation
    donor: np.ndarray  # the mutated sibling that `box` is copied from
    box: np.ndarray  # [..., 5]: channel, top, left, height, width
    step: np.ndarray  # [cells], in 8-bit levels
    bound: np.ndarray  # [cells], in 8-bit levels
