"""Square tiles: their sizes, pasting them, and shuffling them."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch

from sweep.errors import InputError
from sweep.images.pixels import Shape
from sweep.kernels.draws import Draws
from sweep.kernels.tensors import to_device
from sweep.probes.base import Pair, Probe
from sweep.settings import setting

PAPER_SIDE = 224
UNSHUFFLED = 0


def scaled(length: float, shape: Shape) -> float:
    """Scales a length that paper 1 gives for its 224 px images to this image's size."""
    return length * min(shape[1:]) / PAPER_SIDE


@dataclass(frozen=True)
class TiledProbe(Probe):
    paper_tiles: ClassVar[tuple[int, ...]] = (32, 56, 112)

    tiles: tuple[int, ...] = setting((), "tile sides in pixels; by default paper 1's, scaled to the image")

    def fitted(self, shape: Shape, mean: tuple[float, ...]) -> Self:
        tiles = self.tiles or [max(1, int(scaled(tile, shape))) for tile in self.paper_tiles]
        if min(tiles) < 1 or max(tiles) > min(shape[1:]):
            raise InputError(f"tiles: each must be from 1 to {min(shape[1:])}, the image's shorter side")
        return replace(self, tiles=tuple(sorted(set(tiles))))


def pasted(pair: Pair, top: np.ndarray, left: np.ndarray, side: int) -> torch.Tensor:
    """The clean image with one square of the adversarial one, cut at the borders, for each corner."""
    images = pair.clean.expand(len(top), -1, -1, -1).clone()
    if images.is_cuda:
        rows, columns = (
            to_device(images, (np.arange(length) >= start[:, None]) & (np.arange(length) < start[:, None] + side))
            for start, length in zip((top, left), images.shape[2:], strict=True)
        )
        return torch.where(rows[:, None, :, None] & columns[:, None, None, :], pair.adversarial, images)
    # On the CPU, copying only the square is many times faster than a mask.
    for image, y, x in zip(images, top.tolist(), left.tolist(), strict=True):
        square = slice(None), slice(max(y, 0), y + side), slice(max(x, 0), x + side)
        image[square] = pair.adversarial[square]
    return images


@functools.lru_cache(1024)
def tile_order(seed: int, count: int, draw: int) -> np.ndarray:
    """Where each place's tile comes from. It is the same for every image, model and probe, and never the identity."""
    keys = Draws(np.full(64, seed, dtype=np.uint64), np.arange(64)).uniform(f"{count} tiles, draw {draw}", count)
    orders = np.argsort(keys, axis=1)
    return orders[(orders != np.arange(count)).any(axis=1).argmax()]


def shuffled(image: torch.Tensor, tile: int, seed: int, draw: int = 0) -> torch.Tensor:
    """A margin at the bottom or right that no whole tile covers stays where it is."""
    if tile == UNSHUFFLED:
        return image
    down, across = (length // tile for length in image.shape[1:])

    def grid(picture: torch.Tensor) -> torch.Tensor:
        covered = picture[:, : down * tile, : across * tile]
        return covered.unflatten(2, (across, tile)).unflatten(1, (down, tile)).permute(1, 3, 0, 2, 4)

    result, order = image.clone(), to_device(image, tile_order(seed, down * across, draw))
    grid(result).copy_(grid(image).flatten(0, 1).index_select(0, order).unflatten(0, (down, across)))
    return result
