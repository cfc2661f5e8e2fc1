"""Paper 1, section 6.1: does louder noise transfer? Unlike the paper's, boosted images are clipped to [0, 1]."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.special
import torch

from sweep.images.pixels import Shape
from sweep.kernels.draws import Draws
from sweep.kernels.tensors import per_image, take, to_device
from sweep.probes.base import Columns, Observers, Pair, product
from sweep.probes.tiles import UNSHUFFLED, TiledProbe, shuffled
from sweep.settings import setting


@dataclass(frozen=True)
class Boost(TiledProbe):
    """Scales the noise for every model, plain and shuffled, beside Gaussian noise of the same power."""

    name = "boost"
    revision = 1
    observers = Observers.ALL
    default_count = 4

    largest: float = setting(3.0, "the largest factor", low=0.01, high=100)
    factors: int = setting(60, "evenly spaced factors above 0", low=1, high=10_000)

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        tiles = [UNSHUFFLED, *self.tiles]
        if is_baseline:
            return product(tile=tiles, control=False, factor=0.0)
        factors = (np.arange(1, self.factors + 1) * self.largest / self.factors).round(9)
        return product(tile=tiles, control=[False, True], factor=factors)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        noise = pair.adversarial - pair.clean
        kinds = [noise, to_device(noise, gaussian(pair.seed, noise.shape)) * noise.square().mean().sqrt()]
        used, which = np.unique(plan["control"], return_inverse=True)
        noises = torch.stack([shuffled(kinds[control], tile, pair.seed) for control in used.tolist()])
        images = take(noises, which).mul_(per_image(noise, plan["factor"]))
        return images.add_(shuffled(pair.clean, tile, pair.seed)).clamp_(0, 1)


@functools.lru_cache(4)
def gaussian(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Draws the Gaussian noise that serves as a control. It depends on the seed alone, not on the image."""
    uniform = Draws(np.array([seed], dtype=np.uint64), np.zeros(1)).uniform("control", *shape)[0]
    return scipy.special.ndtri(uniform.clip(1e-12)).astype(np.float32)
