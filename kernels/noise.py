"""Image-sized randomness, made on the device from one 64-bit key a row.

The same key gives the same values on any device and in any batch, so an attack can store keys instead of noise.
"""

import functools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from sweep.kernels.draws import GOLDEN_RATIO, MIXING_ROUNDS, mix64
from sweep.kernels.tensors import to_device
from sweep.kernels.triton_fallback import triton_or_torch

_EVERY_BYTE = 0x0101010101010101


def random_words(keys: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
    """[keys, count] of SplitMix64, as int64 because torch lacks arithmetic on uint64."""
    if like.device.type == "cpu":  # NumPy has it, and is twice as fast.
        counters = keys.view(np.uint64)[:, None] + np.arange(count, dtype=np.uint64) * GOLDEN_RATIO
        return torch.from_numpy(mix64(counters).view(np.int64))
    return _words_with_torch(keys, count, like)


def _words_with_torch(keys: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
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
    form = partial(triton_or_torch, "noise_triton", "signs_triton", _signs) if like.is_cuda else _signs
    return form(keys, math.prod(shape), like).unflatten(1, shape)


def _signs(keys: np.ndarray, size: int, like: torch.Tensor) -> torch.Tensor:
    """With n bytes of random words, value i is bit i // n of byte i % n."""
    words = random_words(keys, math.ceil(size / 64), like)
    bits = (words[:, None] >> torch.arange(8, device=like.device)[:, None]).bitwise_and_(_EVERY_BYTE)
    # Each byte becomes 0x01 or 0xFF.
    signs = bits.mul_(0xFE).bitwise_or_(_EVERY_BYTE).view(torch.int8)
    return signs.flatten(1)[:, :size].float()


def upsampled(images: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Resizes coarse noise bilinearly, several times as fast as `interpolate`: by a dense product, and a sparse one."""
    if images.shape[1:] == shape:
        return images
    lines = (images @ _stretching(images.shape[3], shape[2], images.device).T).flatten(0, 2)
    sources, weights = _neighbours(len(images) * shape[0], images.shape[2], shape[1], images.device)
    return functional.embedding_bag(sources, lines, mode="sum", per_sample_weights=weights).view(-1, *shape)


@functools.lru_cache(64)
def _neighbours(planes: int, short: int, long: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives, for each line of so many stretched planes, the two coarse lines that it lies between and their weights."""
    matrix = _stretching(short, long, device)
    lines = matrix.topk(min(2, short), dim=1).indices.sort(dim=1).values
    sources = lines + short * torch.arange(planes, device=device).view(-1, 1, 1)
    return sources.flatten(0, 1), matrix.gather(1, lines).repeat(planes, 1)


@functools.cache
def upsampling_gain(coarse: tuple[int, ...], shape: tuple[int, ...]) -> float:
    """Gives the root mean square of `upsampled` noise whose values were independent, with a mean square of 1."""
    matrices = (_stretching(*sides, torch.device("cpu")) for sides in zip(coarse[1:], shape[1:], strict=True))
    return math.prod(each.square().sum(dim=1).mean().sqrt().item() for each in matrices)


@functools.cache
def _stretching(short: int, long: int, device: torch.device) -> torch.Tensor:
    return functional.interpolate(torch.eye(short, device=device)[None], long, mode="linear")[0].T.contiguous()


def are_below(values: torch.Tensor, edges: np.ndarray) -> torch.Tensor:
    """With an edge for each image. On the CPU, NumPy compares ten times as fast as torch."""
    edges = edges.reshape(-1, 1, 1, 1)
    return values < to_device(values, edges) if values.is_cuda else torch.from_numpy(values.numpy() < edges)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)
