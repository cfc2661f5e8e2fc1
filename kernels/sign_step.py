"""BIM's step for many cells: follow the gradient's sign, project onto the bound, clip to the pixel range."""

import torch


def sign_step(
    levels: torch.Tensor, gradient: torch.Tensor, clean: torch.Tensor, step: torch.Tensor, bound: torch.Tensor
) -> torch.Tensor:
    """Images are floats in 0..255, where whole steps stay exact. `step` and `bound` have one value per cell."""
    if levels.is_cuda:
        from sweep.kernels.sign_step_triton import sign_step_triton

        return sign_step_triton(levels, gradient, clean, step, bound)
    step, bound, base = step.view(-1, 1, 1, 1), bound.view(-1, 1, 1, 1), clean.to(torch.float32, copy=True)
    return gradient.sign().mul_(step).add_(levels).clamp_(base - bound, base.add_(bound)).clamp_(0, 255)
