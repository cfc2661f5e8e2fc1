"""How large a difference between logits is more than rounding."""

import torch


def logit_margin(logits: torch.Tensor) -> torch.Tensor:
    """Gives, for each image, a lead that rounding differences between back ends and machines do not overturn."""
    return 1e-4 * logits.abs().amax(dim=1).clamp(min=10)


def same_logits(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    """Says whether two batches differ only by rounding. Rows that are not finite in either are the same."""
    logits, expected = logits.float(), expected.float()
    is_close = (logits - expected).abs().amax(dim=1) <= logit_margin(expected) / 2
    is_broken = ~logits.isfinite().all(dim=1) & ~expected.isfinite().all(dim=1)
    return bool((is_close | is_broken).all())
