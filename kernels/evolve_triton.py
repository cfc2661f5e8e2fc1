"""`sweep.kernels.evolve.breed` as Triton kernels."""

import numpy as np
import torch
import triton
import triton.language as tl

from sweep.kernels.generation import MUTATIONS, Generation
from sweep.kernels.tensors import to_device

BLOCK = 1024

# Columns of the recipe, which has one row per child.
PARENT, DONOR, STEP, BOUND, CHANNEL, TOP, LEFT, HEIGHT, WIDTH = (tl.constexpr(column) for column in range(9))
KEYS, DRAWS, COLUMNS = tl.constexpr(9), tl.constexpr(9 + MUTATIONS), tl.constexpr(9 + 2 * MUTATIONS)
ROUNDS = tl.constexpr(MUTATIONS)


@triton.jit
def _mix32(values: tl.tensor) -> tl.tensor:
    values ^= values >> 16
    values *= tl.full((), 0x85EBCA6B, tl.uint32)
    values ^= values >> 13
    values *= tl.full((), 0xC2B2AE35, tl.uint32)
    return values ^ (values >> 16)


@triton.jit
def mark_kernel(recipe: tl.tensor, moves: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    child = tl.program_id(0).to(tl.int64)
    mutation = tl.program_id(2)
    draw = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(recipe + child * COLUMNS + KEYS + mutation).to(tl.uint32)
    drawn = draw < tl.load(recipe + child * COLUMNS + DRAWS + mutation)
    position = (_mix32(key + draw.to(tl.uint32)).to(tl.int64) * size) >> 32
    # Threads that draw the same position store the same sign, so their race is harmless.
    upward = _mix32((key ^ tl.full((), 0xFFFFFFFF, tl.uint32)) + position.to(tl.uint32)) & 1
    tl.store(moves + (child * ROUNDS + mutation) * size + position, (upward.to(tl.int32) * 2 - 1).to(tl.int8), drawn)


@triton.jit
def breed_kernel(
    recipe: tl.tensor,
    moves: tl.tensor,
    population: tl.tensor,
    clean: tl.tensor,
    children: tl.tensor,
    slots: tl.tensor,
    size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    child = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = position < size
    own = recipe + child * COLUMNS

    row = position // width % height - tl.load(own + TOP)
    column = position % width - tl.load(own + LEFT)
    boxed = (position // (width * height) == tl.load(own + CHANNEL)) & (row >= 0) & (column >= 0)
    boxed = boxed & (row < tl.load(own + HEIGHT)) & (column < tl.load(own + WIDTH))
    # Inside the box the donor's value is worked out again, so no program waits for another.
    donor = tl.load(own + DONOR)
    source = tl.where(boxed, donor, child)
    parent = tl.where(boxed, tl.load(recipe + donor * COLUMNS + PARENT), tl.load(own + PARENT))

    step, bound = tl.load(own + STEP).to(tl.int32), tl.load(own + BOUND).to(tl.int32)
    base = tl.load(clean + child // slots * size + position, inside).to(tl.int32)
    pixel = (base + tl.load(population + parent * size + position, inside).to(tl.int32)) & 255
    low, high = tl.maximum(base - bound, 0), tl.minimum(base + bound, 255)
    for mutation in tl.static_range(ROUNDS):
        move = tl.load(moves + (source * ROUNDS + mutation) * size + position, inside).to(tl.int32)
        pixel = tl.minimum(tl.maximum(pixel + move * step, low), high)
    tl.store(children + child * size + position, ((pixel - base) & 255).to(tl.uint8), inside)


def breed_triton(population: torch.Tensor, clean: torch.Tensor, generation: Generation) -> torch.Tensor:
    """Breeds in two launches: one marks the drawn positions, and one writes every child."""
    cells, slots, _, height, width = population.shape
    size, count = clean[0].numel(), cells * slots
    first_slot = np.arange(cells)[:, None] * slots
    scalars = np.broadcast_arrays(
        generation.parent + first_slot,
        generation.donor + first_slot,
        generation.step[:, None],
        generation.bound[:, None],
    )
    columns = [np.stack(scalars, axis=-1), generation.box, generation.key, generation.draws]
    recipe = to_device(population, np.concatenate(columns, axis=-1, dtype=np.int64))

    moves = torch.zeros((count, MUTATIONS, size), dtype=torch.int8, device=population.device)
    blocks_of_draws = max(1, triton.cdiv(int(generation.draws.max()), BLOCK))
    mark_kernel[(count, blocks_of_draws, MUTATIONS)](recipe, moves, size, BLOCK)
    children = torch.empty_like(population)
    breed_kernel[(count, triton.cdiv(size, BLOCK))](
        recipe, moves, population, clean, children, slots, size, height, width, BLOCK
    )
    return children
