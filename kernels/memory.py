"""Telling a lack of memory from other errors."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch and ONNX Runtime say so only in words."""
    words = "can't allocate memory", "Failed to allocate memory", "bad_alloc", "out of memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(each in str(error) for each in words)
