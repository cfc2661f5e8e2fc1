"""Defenses that draw random numbers. The engine seeds every draw, so that a cell's result can be repeated."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from sweep.defenses.base import Defense
from sweep.kernels.draws import Draws
from sweep.kernels.noise import random_normal
from sweep.kernels.tensors import to_device
from sweep.settings import setting


@dataclass(frozen=True)
class RandomDefense(Defense, ABC):
    """A defense that takes all of its randomness from the keys that it is given."""

    @abstractmethod
    def draw(self, images: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
        """Defends [N, C, H, W] pixels in [0, 1], each image by its own uint64 key."""

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        """Gives one fixed draw, for pictures and checks."""
        return self.draw(images, np.zeros(len(images), dtype=np.uint64))

    @property
    def is_random(self) -> bool:
        return True

    def drawn(self, keys: np.ndarray) -> Defense:
        return _Drawn(self, keys)


@dataclass(frozen=True, eq=False)
class _Drawn(Defense):
    """One draw of a random defense for each image of a batch."""

    defense: RandomDefense
    keys: np.ndarray

    def __post_init__(self) -> None:
        self.fill("differentiable", self.defense.differentiable)

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        defended = self.defense.draw(images, self.keys)
        if defended.shape != images.shape:
            raise ValueError(f"{self.defense.name} must keep the images' shape")
        return defended


@dataclass(frozen=True)
class Noise(RandomDefense):
    """Adds fresh Gaussian noise to every image that it is shown (Qin et al., 2021)."""

    name = "noise"
    revision = 1
    differentiable = True

    sigma: float = setting(0.02, "the noise's standard deviation, on [0, 1] pixels", low=1e-6, high=10)

    def draw(self, images: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
        return images.add(random_normal(keys, images.shape[1:], images), alpha=self.sigma).clamp(0, 1)


@dataclass(frozen=True)
class ResizePad(RandomDefense):
    """Shrinks the image at random, and pads it with black at a random place (after Xie et al., 2018)."""

    name = "resize_pad"
    revision = 1
    differentiable = True

    smallest: float = setting(0.9, "the least share of each side that the image keeps", low=0.05, high=1)

    def draw(self, images: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
        draws = Draws(keys, np.zeros(len(keys)))
        scale = self.smallest + (1 - self.smallest) * draws.uniform("scale", 1)
        for axis, view in ((2, (len(keys), 1, -1, 1)), (3, (len(keys), 1, 1, -1))):
            side = images.shape[axis]
            size = np.rint(scale * side).clip(1).astype(np.int64)
            place = np.arange(side) - draws.below(f"offset {axis}", side - size + 1, 1)
            source, is_inside = (place * side // size).clip(0, side - 1), (place >= 0) & (place < size)
            images = images.gather(axis, to_device(images, source).view(view).expand_as(images))
            images = images * to_device(images, is_inside).view(view)
        return images
