"""Paper 1, section 4.3: which frequencies make an image adversarial?

As in the paper's code, a band is an open ring of the centred DFT, and the filtered image is the inverse's magnitude,
stretched over 0..255 in each channel and truncated. Its centres end at 105, where the text says 115.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch

from sweep.errors import InputError
from sweep.images.pixels import Shape
from sweep.kernels.tensors import per_image
from sweep.probes.base import Columns, Pair, product
from sweep.probes.tiles import UNSHUFFLED, TiledProbe, scaled, shuffled
from sweep.settings import setting


@dataclass(frozen=True)
class Bandstop(TiledProbe):
    """Removes one band of frequencies at a time from the clean and the adversarial image, plain and shuffled."""

    name = "bandstop"
    revision = 1

    centres: tuple[float, ...] = setting((), "in cycles per image; by default 15, 25, ... 105 at 224 px")
    width: float = setting(None, "of a band; by default 30 at 224 px", low=1e-3)

    def fitted(self, shape: Shape, mean: tuple[float, ...]) -> Self:
        centres = self.centres or [round(scaled(centre, shape), 4) for centre in range(15, 106, 10)]
        if not all(0 <= centre <= max(shape[1:]) for centre in centres):
            raise InputError(f"centres: each must be from 0 to {max(shape[1:])} cycles per image")
        # Twice the first centre exactly, so that the first band spares the mean.
        width = self.width or 2 * round(scaled(15, shape), 4)
        return replace(super().fitted(shape, mean), centres=tuple(sorted(set(centres))), width=width)

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        return product(tile=[UNSHUFFLED, *self.tiles], centre=self.centres)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        image = shuffled(pair.adversarial, tile, pair.seed)
        height, width = image.shape[1:]
        down = torch.arange(height, device=image.device)
        down, across = torch.minimum(down, height - down), torch.arange(width // 2 + 1, device=image.device)
        radius = (down[:, None] ** 2 + across**2).sqrt()
        kept = (radius - per_image(image, plan["centre"])).abs() >= self.width / 2
        # A ring is symmetric, so the inverse is real and half of the spectrum is enough.
        filtered = torch.fft.irfft2(torch.fft.rfft2(image) * kept, (height, width)).abs_()
        filtered -= filtered.amin(dim=(2, 3), keepdim=True)
        # Below this, a channel is flat and only rounding errors would be stretched.
        return filtered.div_(filtered.amax(dim=(2, 3), keepdim=True).clamp(min=1e-4)).mul_(255).floor_().div_(255)
