"""The random directions in which the label-only attacks probe.

In their papers every value is drawn alike. But a network's gradient has two to three times as much energy along
brightness as along colour, except at coarse scales, and a large image has far more values than a budget can probe. So
the fast forms lean toward grey, and start coarse.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from sweep.kernels.noise import random_signs, upsampled, upsampling_gain

_COLOUR = 0.35  # beside grey's first weight of 1, at full resolution. It grows with the subspace
_COARSEST_SIDE, _VALUES_A_QUERY, _GREY_QUERIES_A_VALUE = 56, 3, 2


@dataclass(frozen=True)
class Directions:
    """Makes a direction from each key, at 1/subspace of an image's resolution."""

    like: torch.Tensor  # an image
    subspace: int = 1
    grey: float = 0.0  # the weight of a draw that all three colours share

    @classmethod
    def fast(cls, like: torch.Tensor, queries: int, subspace: int | None = None) -> "Directions":
        """Gives the fast directions after so many queries. They tend to the papers', so none is out of reach."""
        affordable = math.isqrt(like.numel() // (_VALUES_A_QUERY * max(queries, 1)))
        grey = max(0.0, 1 - queries / (_GREY_QUERIES_A_VALUE * like.numel())) * (len(like) == 3)
        return cls(like, subspace or max(1, min(min(like.shape[1:]) // _COARSEST_SIDE, affordable)), grey)

    @property
    def coarse_shape(self) -> tuple[int, ...]:
        return len(self.like), *(math.ceil(side / self.subspace) for side in self.like.shape[1:])

    def coarse(self, keys: np.ndarray) -> torch.Tensor:
        """Gives directions before their resizing, with values of a mean square of 1."""
        channels, *extent = self.coarse_shape
        signs = random_signs(keys, (channels + bool(self.grey), *extent), self.like)
        if not self.grey:
            return signs
        length = math.hypot(self.grey, colour := _COLOUR * self.subspace)
        return torch.add(signs[:, :1].mul_(self.grey / length), signs[:, 1:], alpha=colour / length)

    def full(self, keys: np.ndarray) -> torch.Tensor:
        """Gives directions of the image's size, with values of a mean square of about 1."""
        if self.subspace == 1:
            return self.coarse(keys)
        return upsampled(self.coarse(keys).div_(upsampling_gain(self.coarse_shape, self.like.shape)), self.like.shape)
