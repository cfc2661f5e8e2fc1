"""Paper 1's future work: the decision regions in the plane through a clean image and two attacks' images."""

from dataclasses import dataclass

import numpy as np
import torch

from sweep.images.pixels import Shape
from sweep.kernels.tensors import per_image
from sweep.probes.base import Columns, Pair, Probe, product
from sweep.settings import setting


@dataclass(frozen=True)
class Plane(Probe):
    """Classifies mixtures of the noise of its first two attacks, each from −0.5 to 1.5 times."""

    name = "plane"
    revision = 1
    default_count = 4
    needs_two_attacks = True

    steps: int = setting(12, "points from the clean image to an adversarial one", low=2, high=200)

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        shares = 0.0 if is_baseline else np.arange(-(self.steps // 2), self.steps * 3 // 2 + 1) / self.steps
        return product(tile=0, first=shares, second=shares)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        images = torch.addcmul(pair.clean, per_image(pair.clean, plan["first"]), pair.adversarial - pair.clean)
        if pair.second is not None:
            images.addcmul_(per_image(pair.clean, plan["second"]), pair.second - pair.clean)
        return images.clamp_(0, 1)
