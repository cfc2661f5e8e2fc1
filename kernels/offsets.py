"""Turns individuals of a population, which are 8-bit offsets from the clean image, into model input."""

import numpy as np
import torch

from sweep.kernels.tensors import to_device
from sweep.kernels.triton_fallback import triton_or_torch


def offsets_to_input(population: torch.Tensor, clean: torch.Tensor, cell: np.ndarray, slot: np.ndarray) -> torch.Tensor:
    """Gives the chosen individuals as [0, 1] images. `sweep.kernels.evolve` describes a population."""
    if population.is_cuda:
        return triton_or_torch("offsets_triton", "offsets_to_input_triton", _with_torch, population, clean, cell, slot)
    # NumPy, because torch's worker threads would spin against ONNX Runtime's.
    pixels = population.numpy()[cell, slot]
    pixels += clean.numpy()[cell]
    images = pixels.astype(np.float32)
    images /= 255
    return torch.from_numpy(images)


def _with_torch(population: torch.Tensor, clean: torch.Tensor, cell: np.ndarray, slot: np.ndarray) -> torch.Tensor:
    cells, slots = to_device(clean, cell), to_device(clean, slot)
    images = population[cells, slots].add_(clean[cells]).float()
    # Given a plain number, a GPU multiplies by its reciprocal, which is not exact.
    return images.div_(images.new_full((), 255))
