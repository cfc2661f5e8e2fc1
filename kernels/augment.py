"""Training's augmentation for a whole batch, on the device."""

import numpy as np
import torch
from torch.nn import functional

from sweep.kernels.tensors import to_device


def shifted(images: torch.Tensor, padding: int, corners: np.ndarray, mirrored: np.ndarray) -> torch.Tensor:
    """Pads [N, C, H, W] with black, crops each image back to its size at its (top, left), and mirrors the chosen."""
    count, _, height, width = images.shape
    crops = functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = to_device(images, corners).T
    cropped = crops[torch.arange(count, device=images.device), :, top, left]
    return torch.where(to_device(images, mirrored).view(-1, 1, 1, 1), cropped.flip(3), cropped)
