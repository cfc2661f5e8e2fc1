"""How large a difference between logits is more than rounding."""

import torch

_MASKED = 100  # times the top logit's size


def logit_margin(logits: torch.Tensor) -> torch.Tensor:
    """Gives, for each image, a lead that rounding differences between back ends and machines do not overturn.

    A class that is masked with a huge negative logit is left out, or no lead would ever be enough.
    """
    sizes, top = logits.abs(), logits.amax(dim=1, keepdim=True).abs_().clamp_(min=10)
    return 1e-4 * (sizes * (sizes <= _MASKED * top)).amax(dim=1).clamp(min=10)


def same_logits(logits: torch.Tensor, expected: torch.Tensor, margins: float = 0.0) -> bool:
    """Says whether two batches differ only by rounding, or by so many `logit_margin`s more.

    Rows that are not finite in either are the same.
    """
    if logits.shape != expected.shape:
        return False
    logits, expected = logits.float(), expected.float()
    tolerance = torch.maximum(logit_margin(expected)[:, None], 2e-5 * expected.abs()) * (0.5 + margins)
    is_broken = ~logits.isfinite().all(dim=1) & ~expected.isfinite().all(dim=1)
    return bool((((logits - expected).abs() <= tolerance).all(dim=1) | is_broken).all())


def same_gradients(gradient: torch.Tensor, expected: torch.Tensor, share: float = 0.1) -> bool:
    """Says whether each image's two gradients lie within a share of their length.

    Rounding can switch a ReLU or a maximum, which moves a gradient far more than it moves the logits.
    """
    gap, length = (each.flatten(1).nan_to_num().norm(dim=1) for each in (gradient - expected, expected))
    return bool((gap <= share * length).all())


def sign_agreement(gradient: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Gives what a step along each gradient's signs gains, as a share of what one along the expected signs does."""
    return (gradient.sign() * expected).flatten(1).sum(dim=1) / expected.abs().flatten(1).sum(dim=1)
