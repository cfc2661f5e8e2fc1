"""Image-sized randomness, made on the device from one 64-bit key a row.

The same key gives the same values on any device and in any batch, so an attack can store keys instead of noise.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from sweep.kernels.draws import GOLDEN_RATIO, MIXING_ROUNDS
from sweep.kernels.tensors import to_device

_EVERY_BYTE = 0x0101010101010101


def random_words(keys: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
    """[keys, count] of SplitMix64, as int64 because torch lacks arithmetic on uint64."""
    words = to_device(like, keys.view(np.int64))[:, None] + torch.arange(count, device=like.device) * _signed(
        GOLDEN_RATIO
    )
    for shift, factor in MIXING_ROUNDS:
        words ^= (words >> shift).bitwise_and_((1 << 64 - shift) - 1)
        if factor != 1:
            words *= _signed(factor)
    return words


def random_shorts(keys: np.ndarray, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Uniform int16."""
    size = math.prod(shape)
    return random_words(keys, math.ceil(size / 4), like).view(torch.int16)[:, :size].unflatten(1, shape)


def random_uniform(keys: np.ndarray, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Floats in [0, 1]."""
    return random_shorts(keys, shape, like).float().add_(2**15).div_(2**16 - 1)


def random_normal(keys: np.ndarray, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Gives standard Gaussians, at 16 bits of resolution."""
    return random_shorts(keys, shape, like).float().add_(0.5).div_(2**15).erfinv_().mul_(math.sqrt(2))


def random_signs(keys: np.ndarray, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """±1 as floats. As directions they serve as well as Gaussians do, for one random bit a value."""
    size = math.prod(shape)
    words = random_words(keys, math.ceil(size / 64), like)
    bits = (words[:, None] >> torch.arange(8, device=like.device)[:, None]).bitwise_and_(_EVERY_BYTE)
    # Each byte becomes 0x01 or 0xFF.
    signs = bits.mul_(0xFE).bitwise_or_(_EVERY_BYTE).view(torch.int8)
    return signs.flatten(1)[:, :size].float().unflatten(1, shape)


def upsampled(images: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Resizes coarse noise bilinearly. One axis at a time is several times faster on the CPU than both at once."""
    if images.shape[1:] == shape:
        return images
    wide = functional.interpolate(images.flatten(1, 2), shape[2], mode="linear").unflatten(1, images.shape[1:3])
    return _stretching(images.shape[2], shape[1], images.device) @ wide


@functools.cache
def _stretching(short: int, long: int, device: torch.device) -> torch.Tensor:
    return functional.interpolate(torch.eye(short, device=device)[None], long, mode="linear")[0].T.contiguous()


def are_below(values: torch.Tensor, edges: np.ndarray) -> torch.Tensor:
    """With an edge for each image. On the CPU, NumPy compares ten times as fast as torch."""
    edges = edges.reshape(-1, 1, 1, 1)
    return values < to_device(values, edges) if values.is_cuda else torch.from_numpy(values.numpy() < edges)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)
