"""`sweep.kernels.offsets.offsets_to_input` on a GPU."""

import numpy as np
import torch
import triton
import triton.language as tl

from sweep.kernels.tensors import to_device

BLOCK = 1024


@triton.jit
def offsets_kernel(
    chosen: tl.tensor,
    population: tl.tensor,
    clean: tl.tensor,
    images: tl.tensor,
    slots: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = position < size
    individual = tl.load(chosen + image)
    base = tl.load(clean + individual // slots * size + position, inside).to(tl.int32)
    pixel = (base + tl.load(population + individual * size + position, inside).to(tl.int32)) & 255
    # Triton's `/` is approximate.
    tl.store(images + image * size + position, tl.div_rn(pixel.to(tl.float32), 255.0), inside)


def offsets_to_input_triton(
    population: torch.Tensor, clean: torch.Tensor, cell: np.ndarray, slot: np.ndarray
) -> torch.Tensor:
    slots, size = population.shape[1], clean[0].numel()
    images = torch.empty((len(cell), *clean.shape[1:]), device=clean.device)
    chosen = to_device(clean, cell * slots + slot)
    offsets_kernel[(len(cell), triton.cdiv(size, BLOCK))](chosen, population, clean, images, slots, size, BLOCK)
    return images
