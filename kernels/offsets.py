from sweep.kernels.evolve import offsets_to_input

__all__ = ["offsets_to_input"]
