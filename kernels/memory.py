"""Tells a lack of memory from other errors, and gives freed memory back."""

import ctypes
import gc
import platform
import re

import torch

# Only torch's own GPU allocator has an exception for it. The other libraries say so in words.
_WORDS = re.compile(
    "|".join(
        [
            r"out[ _]of[ _]memory",  # CUDA's runtime and driver, HIP and Triton
            r"_ALLOC(ATION)?_FAILED",  # cuBLAS, cuDNN, cuFFT, cuRAND, cuSOLVER and cuSPARSE
            r"(cuda|hip)Error(MemoryAllocation|OutOfMemory)",
            r"unable to find (an engine|a valid cuDNN algorithm)",  # no convolution's workspace fits
            r"(can't|cannot|failed to) allocate memory|not enough memory|bad[ _]alloc",  # the CPU, and OpenVINO
        ]
    ),
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether the error, or one that it was raised from, says that memory ran out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _WORDS.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def release_memory() -> None:
    """Frees what dropped models still hold.

    A traced module refers to itself, so only a collection frees it. And cuBLAS and cuDNN cannot use what torch caches.
    """
    gc.collect()
    torch.cuda.empty_cache()


def return_freed_memory() -> None:
    """Gives the system what `keep_freed_memory` has kept so far, once a stage that needed it is over."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stops glibc from giving image-sized blocks back, since faulting them in again can halve a small model's speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # their numbers in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
