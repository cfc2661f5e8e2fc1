"""Small helpers that move host arrays onto the device, and take rows out of a tensor."""

import numpy as np
import torch

# Images are made this many values at a time: enough to hide the cost of a call, and few enough to stay in the cache.
BLOCK_VALUES = 2**20


def images_per_block(images: torch.Tensor) -> int:
    """Says how many rows like these to work on at once. A GPU takes far more, since each call costs a launch."""
    return max(1, BLOCK_VALUES * (64 if images.is_cuda else 1) // images.shape[1:].numel())


def to_device(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    """Puts `array` on `tensor`'s device, without waiting for the work that is queued there."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(tensor.device, non_blocking=True)


def take(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return tensor.index_select(0, to_device(tensor, rows))


def view_rows(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Takes rows that are only to be read. It copies nothing where they are consecutive, or all the same."""
    first, steps = int(rows[0]), np.diff(rows)
    if not steps.any():
        return tensor[first].expand(len(rows), *tensor.shape[1:])
    return tensor[first : first + len(rows)] if (steps == 1).all() else take(tensor, rows)


def per_image(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Gives one float for each image, on the device and shaped to broadcast over a batch."""
    return to_device(tensor, values.astype(np.float32).reshape(-1, 1, 1, 1))
