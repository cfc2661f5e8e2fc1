"""The L2 square attack (Andriushchenko, Croce, Flammarion and Hein, 2020), as AutoAttack runs it.

It starts from a grid of tiles, each a positive bump beside a negative one. An iteration moves the noise of one random
square into another, as a new tile, and keeps that if the margin rises.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from sweep.attacks.base import Ask, Cells
from sweep.attacks.square import Square, SquareSettings, SquareState, square_sides
from sweep.kernels.distances import norms
from sweep.kernels.tensors import per_image, to_device, view_rows


class SquareL2(Square):
    """The square attack within an L2 bound. Its state's `pixels` are the noise, in levels."""

    asks_8_bit_images = False

    def start(self, cells: Cells, settings: Sequence[SquareSettings]) -> SquareState:
        (channels, height, width), draws = cells.shape, cells.draws()
        side = max(min(height, width) // 5, 1)
        down, across = height // side, width // side
        tiles = _tiles(side)[draws.below("turned", 2, 1, down, across)]
        tiles = tiles * (2 * draws.below("signs", 2, channels, down, across, 1, 1) - 1)
        grid = tiles.transpose(0, 1, 2, 4, 3, 5).reshape(len(cells), channels, down * side, across * side)
        margins = [(0, 0), (0, 0), *((rest // 2, rest - rest // 2) for rest in (height % side, width % side))]
        noise = _on_sphere(to_device(cells.clean, np.pad(grid, margins).astype(np.float32)), cells)
        return SquareState.open(noise, settings)

    def ask(self, cells: Cells, state: SquareState) -> Ask:
        draws, noise, (channels, *extent) = cells.draws(), state.pixels, cells.shape
        side = np.minimum(np.maximum(square_sides(cells, state), 3) | 1, min(extent))
        corners = draws.below("corners", (extent - side[:, None] + 1)[:, None], 2, 2)
        tile = np.zeros((len(cells), 1, *extent), dtype=np.float32)
        first, both = np.zeros((2, *tile.shape), dtype=np.float32)
        for row, (length, ((y, x), (y2, x2)), turned) in enumerate(
            zip(side.tolist(), corners.tolist(), draws.below("turned", 2).tolist(), strict=True)
        ):
            tile[row, 0, y : y + length, x : x + length] = _tiles(length)[turned]
            first[row, 0, y : y + length, x : x + length] = both[row, 0, y2 : y2 + length, x2 : x2 + length] = 1
        inside, emptied = to_device(noise, first), noise * to_device(noise, np.maximum(first, both))
        spare = (per_image(noise, cells.threat.radius**2) - _squared(noise).sum(dim=1, keepdim=True)).clamp_(min=0)
        new = _unit(noise * inside).addcmul_(
            to_device(noise, tile), to_device(noise, 2 * draws.below("signs", 2, channels, 1, 1).astype(np.float32) - 1)
        )
        new = _unit(new).mul_((_squared(emptied) + spare / channels).sqrt_())
        # The first round scores the grid.
        proposed = torch.where(
            per_image(noise, cells.rounds > 0) > 0, _on_sphere(new.add_(noise).sub_(emptied), cells), noise
        )
        return Ask(
            np.arange(len(cells)),
            lambda rows: (view_rows(proposed, rows) + view_rows(cells.clean, rows)).div_(255).clamp_(0, 1),
            proposed,
            least_margin=state.margin,
        )


def _squared(noise: torch.Tensor) -> torch.Tensor:
    """Gives each channel's squared length."""
    return torch.linalg.vector_norm(noise, dim=(2, 3), keepdim=True).square_()


def _unit(noise: torch.Tensor) -> torch.Tensor:
    return noise.div_(_squared(noise).sqrt_().add_(1e-12))


def _on_sphere(noise: torch.Tensor, cells: Cells) -> torch.Tensor:
    """Scales the noise to the bound, and then cuts off what leaves the range of a pixel."""
    scale = per_image(noise, cells.threat.radius) / norms(noise)[:, 0].add_(1e-12).view(-1, 1, 1, 1)
    clean = cells.clean.float()
    return noise.mul_(scale).add_(clean).clamp_(0, 255).sub_(clean)


@functools.cache
def _tiles(side: int) -> np.ndarray:
    """Gives the tile of a side, of length 1, and its transpose."""
    tile = np.vstack([_bump(side // 2, side), -_bump(side - side // 2, side)])
    return np.stack([tile, tile.T]) / np.linalg.norm(tile)


def _bump(height: int, width: int) -> np.ndarray:
    """Gives the sum of 1/(k+1)² over the squares of side 2k+1 around a rectangle's centre, scaled to length 1."""
    ring = np.maximum.outer(np.abs(np.arange(height) - height // 2), np.abs(np.arange(width) - width // 2))
    bump = np.cumsum(1 / np.arange(max(height, width) // 2 + 1, 0, -1) ** 2)[::-1][ring]
    return bump / max(float(np.linalg.norm(bump)), 1e-12)
