"""`sweep.kernels.noise.random_signs` on a GPU, in one launch."""

import numpy as np
import torch
import triton
import triton.language as tl

from sweep.kernels.draws import GOLDEN_RATIO, MIXING_ROUNDS
from sweep.kernels.tensors import to_device

BLOCK = 1024
STEP, FIRST_FACTOR, SECOND_FACTOR = map(tl.constexpr, (GOLDEN_RATIO, MIXING_ROUNDS[0][1], MIXING_ROUNDS[1][1]))
FIRST_SHIFT, SECOND_SHIFT, LAST_SHIFT = (tl.constexpr(shift) for shift, _ in MIXING_ROUNDS)


@triton.jit
def signs_kernel(keys: tl.tensor, signs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length = (size + 63) // 64 * 8
    byte, bit = position % length, position // length
    word = tl.load(keys + row).to(tl.uint64, bitcast=True) + (byte // 8).to(tl.uint64) * tl.full((), STEP, tl.uint64)
    word = (word ^ (word >> FIRST_SHIFT)) * tl.full((), FIRST_FACTOR, tl.uint64)
    word = (word ^ (word >> SECOND_SHIFT)) * tl.full((), SECOND_FACTOR, tl.uint64)
    word ^= word >> LAST_SHIFT
    is_set = (word >> ((byte % 8 * 8 + bit) % 64).to(tl.uint64)) & 1
    tl.store(signs + row * size + position, 1.0 - 2.0 * is_set.to(tl.float32), position < size)


def signs_triton(keys: np.ndarray, size: int, like: torch.Tensor) -> torch.Tensor:
    signs = torch.empty((len(keys), size), device=like.device)
    signs_kernel[(len(keys), triton.cdiv(size, BLOCK))](to_device(like, keys.view(np.int64)), signs, size, BLOCK)
    return signs
