"""`sweep.kernels.sign_step.sign_step` on a GPU."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def sign_step_kernel(
    levels: tl.tensor,
    gradient: tl.tensor,
    clean: tl.tensor,
    steps: tl.tensor,
    bounds: tl.tensor,
    stepped: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = position < size
    at = cell * size + position
    step, bound = tl.load(steps + cell), tl.load(bounds + cell)
    slope = tl.load(gradient + at, inside)
    base = tl.load(clean + at, inside).to(tl.float32)
    moved = tl.load(levels + at, inside) + tl.where(slope > 0, step, tl.where(slope < 0, -step, 0.0))
    low, high = tl.maximum(base - bound, 0.0), tl.minimum(base + bound, 255.0)
    tl.store(stepped + at, tl.minimum(tl.maximum(moved, low), high), inside)


def sign_step_triton(
    levels: torch.Tensor, gradient: torch.Tensor, clean: torch.Tensor, step: torch.Tensor, bound: torch.Tensor
) -> torch.Tensor:
    size = clean[0].numel()
    stepped = torch.empty(levels.shape, device=levels.device)
    sign_step_kernel[(len(levels), triton.cdiv(size, BLOCK))](
        levels.contiguous(), gradient.contiguous(), clean, step, bound, stepped, size, BLOCK
    )
    return stepped
