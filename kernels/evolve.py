"""The evolutionary attack's populations, for many cells: as images, and bred into the next generation.

A population is uint8 [cells, slots, C, H, W]. It holds offsets from the clean image modulo 256, which is enough for any
bound because the sum is always a valid pixel. The CPU and the GPU give the same bytes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from sweep.kernels.generation import MUTATIONS, Generation
from sweep.kernels.tensors import take, to_device, view_rows
from sweep.kernels.triton_fallback import triton_or_torch

_Upload = Callable[[np.ndarray], Any]  # brings an array of the host's to where the population is


def individuals(population: torch.Tensor, clean: torch.Tensor, cell: np.ndarray, slot: np.ndarray) -> torch.Tensor:
    """Gives the chosen individuals as uint8 images."""
    return take(population.flatten(0, 1), cell * population.shape[1] + slot).add_(view_rows(clean, cell))


def breed(population: torch.Tensor, clean: torch.Tensor, generation: Generation) -> torch.Tensor:
    """Gives the next population: gathers parents, mutates, clips and crosses over."""
    if population.is_cuda:
        return triton_or_torch("evolve_triton", "breed_triton", _breed_with_torch, population, clean, generation)
    return torch.from_numpy(_breed(population.numpy(), clean.numpy(), generation, np.asarray))


def _breed_with_torch(population: torch.Tensor, clean: torch.Tensor, generation: Generation) -> torch.Tensor:
    return _breed(population, clean, generation, partial(to_device, clean))


def _breed(population: Any, clean: Any, generation: Generation, to_device: _Upload) -> Any:
    """Breeds NumPy arrays or tensors. Positions are worked out on the host, and pixels stay where they are."""
    children = population[to_device(np.arange(len(population))[:, None]), to_device(generation.parent)]
    for mutation in range(MUTATIONS):
        _mutate(children, clean, generation, mutation, to_device)
    _cross_over(children, generation, to_device)
    return children


def _mutate(children: Any, clean: Any, generation: Generation, mutation: int, to_device: _Upload) -> None:
    """Touches only the drawn positions, a sixtieth of the image on average."""
    library: Any = torch if isinstance(children, torch.Tensor) else np
    size = math.prod(clean.shape[1:])
    draws = generation.draws[..., mutation]
    per_child, per_cell = draws.ravel(), draws.sum(axis=1)
    key = generation.key[..., mutation].ravel().repeat(per_child)

    position = _mix32(key + _count_within(per_child, np.uint32)).astype(np.int64)
    position *= size
    position >>= 32
    # The sign comes from the position, so a position drawn twice is written twice with the same value.
    upward = (_mix32(~key + position.astype(np.uint32)) & 1).astype(np.int16)

    base = clean.take(to_device(position + (np.arange(len(clean)) * size).repeat(per_cell)))
    position += (np.arange(per_child.size) * size).repeat(per_child)
    step, bound = (levels.astype(np.int16).repeat(per_cell) for levels in (generation.step, generation.bound))
    drawn, move, reach = to_device(position), to_device((2 * upward - 1) * step), to_device(bound)
    moved = (base + children.take(drawn)) + move
    moved = library.minimum(library.maximum(moved, base - reach), base + reach).clip(0, 255)
    children.reshape(-1)[drawn] = library.asarray(moved, dtype=library.uint8) - base


def _cross_over(children: Any, generation: Generation, to_device: _Upload) -> None:
    cell, child = np.nonzero(generation.box[..., 3] * generation.box[..., 4])
    channel, top, left, height, width = generation.box[cell, child].T
    corner = np.ravel_multi_index((cell, child, channel, top, left), children.shape)
    row_start = corner.repeat(height) + _count_within(height, np.int64) * children.shape[-1]
    row_length = width.repeat(height)
    position = row_start.repeat(row_length) + _count_within(row_length, np.int64)
    to_donor = (generation.donor[cell, child] - child) * math.prod(children.shape[2:])
    children.reshape(-1)[to_device(position)] = children.take(to_device(position + to_donor.repeat(height * width)))


def _count_within(lengths: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    """Counts from 0 within each length: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum(), dtype=dtype) - (lengths.cumsum() - lengths).astype(dtype).repeat(lengths)


def _mix32(values: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser, in place."""
    values ^= values >> 16
    values *= np.uint32(0x85EBCA6B)
    values ^= values >> 13
    values *= np.uint32(0xC2B2AE35)
    values ^= values >> 16
    return values
