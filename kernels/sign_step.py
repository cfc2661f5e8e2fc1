"""The L∞ step of PGD and BIM: follow the gradient's sign, project onto the bound, and clip to the pixel range."""

import torch

from sweep.kernels.triton_fallback import triton_or_torch


def sign_step(
    levels: torch.Tensor, gradient: torch.Tensor, clean: torch.Tensor, step: torch.Tensor, bound: torch.Tensor
) -> torch.Tensor:
    """Images are floats in 0..255, where whole steps stay exact. `step` and `bound` have one value per cell."""
    if levels.is_cuda:
        return triton_or_torch("sign_step_triton", "sign_step_triton", _step, levels, gradient, clean, step, bound)
    return _step(levels, gradient, clean, step, bound)


def _step(
    levels: torch.Tensor, gradient: torch.Tensor, clean: torch.Tensor, step: torch.Tensor, bound: torch.Tensor
) -> torch.Tensor:
    step, bound, base = step.view(-1, 1, 1, 1), bound.view(-1, 1, 1, 1), clean.to(torch.float32, copy=True)
    return gradient.sign().mul_(step).add_(levels).clamp_(base - bound, base.add_(bound)).clamp_(0, 255)
