"""8-bit offsets to model input."""

import numpy as np
import torch


def offsets_to_input(population: torch.Tensor, clean: torch.Tensor, cell: np.ndarray, slot: np.ndarray) -> torch.Tensor:
    """The [0, 1] images of the chosen individuals of a population (see `sweep.kernels.evolve`)."""
    if population.is_cuda:
        from sweep.kernels.offsets_triton import offsets_to_input_triton

        return offsets_to_input_triton(population, clean, cell, slot)
    # NumPy, because torch's worker threads would spin against ONNX Runtime's.
    pixels = population.numpy()[cell, slot]
    pixels += clean.numpy()[cell]
    images = pixels.astype(np.float32)
    images /= 255
    return torch.from_numpy(images)
