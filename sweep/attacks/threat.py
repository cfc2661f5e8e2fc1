"""The threat model's geometry. Nothing else knows how a norm projects, steps, rounds or measures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sweep.kernels.distances import norms
from sweep.kernels.noise import random_normal, random_uniform
from sweep.kernels.sign_step import sign_step
from sweep.kernels.tensors import Rows, per_image, to_device
from sweep.settings import meant_level, whole_levels


@dataclass
class Threat(Rows):
    """A norm and a bound on [0, 1] pixels, as in `Threat("linf", 8 / 255)`, for all images or for each of a batch.

    An attack that minimises its distance has an infinite bound. Images and lengths here are in levels, 0 to 255, where
    whole steps stay exact.
    """

    norm: Any  # "linf" or "l2"; an array of them once made
    eps: Any
    radius: Any = None  # eps in levels, which for L∞ are whole

    def __post_init__(self) -> None:
        if self.radius is None:
            is_whole = self.norm == "linf" and np.isfinite(self.eps)
            self.radius = np.array([whole_levels(self.eps) if is_whole else self.eps * 255], dtype=np.float64)
            self.norm, self.eps = np.array([self.norm]), np.array([self.eps])

    @property
    def is_l2(self) -> np.ndarray:
        return self.norm == "l2"

    def columns(self) -> dict[str, Any]:
        """Gives what the store records of one threat."""
        eps = float(self.eps[0])
        return {"norm": str(self.norm[0]), "eps": None if np.isinf(eps) else eps if self.is_l2[0] else meant_level(eps)}

    def distance(self, noise: torch.Tensor) -> np.ndarray:
        """Gives the length of each perturbation, in the unit that it came in."""
        l2, linf = norms(noise).cpu().numpy().astype(np.float64).T
        return np.where(self.is_l2, l2, linf)

    def shrunk(self, noise: torch.Tensor, share: float, distance: float) -> torch.Tensor:
        """Gives one perturbation of a known distance, projected onto the ball of a share of that distance."""
        return noise * share if self.is_l2[0] else noise.clamp(-share * distance, share * distance)

    def steepest(self, gradient: torch.Tensor) -> torch.Tensor:
        """Gives the direction of length 1 along which each gradient rises fastest."""
        if not self.is_l2.any():
            return gradient.sign()
        unit = gradient / norms(gradient)[:, 0].clamp(min=1e-20).view(-1, 1, 1, 1)
        return unit if self.is_l2.all() else torch.where(per_image(unit, self.is_l2) > 0, unit, gradient.sign())

    def project(self, levels: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
        """Brings images inside the ball, and then inside the range of a pixel."""
        if self.is_l2.any():
            noise = levels - clean
            radius = per_image(noise, np.where(self.is_l2, self.radius, np.inf))
            scale = radius / norms(noise)[:, 0].view(-1, 1, 1, 1)
            levels = torch.where(scale < 1, noise.mul_(scale.clamp_(max=1)).add_(clean), levels)
        box = per_image(levels, self.radius)
        return levels.clamp(clean - box, clean + box).clamp_(0, 255)

    def step(self, levels: torch.Tensor, gradient: torch.Tensor, clean: torch.Tensor, size: np.ndarray) -> torch.Tensor:
        """Makes one step of projected gradient ascent, of a given size for each image."""
        if self.is_l2.any():
            return self.project(self.steepest(gradient).mul_(per_image(levels, size)).add_(levels), clean)
        each = (
            to_device(levels, np.broadcast_to(values, len(levels)).astype(np.float32)) for values in (size, self.radius)
        )
        return sign_step(levels, gradient, clean, *each)

    def random_start(self, clean: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
        """Gives a random image for each key: uniform in the L∞ ball and rounded, or uniform on the L2 sphere."""
        radius = per_image(clean, self.radius)
        noise = random_uniform(keys, clean.shape[1:], clean).mul_(2).sub_(1).mul_(radius).round_()
        if self.is_l2.any():
            on_sphere = self.steepest(random_normal(keys, clean.shape[1:], clean)).mul_(radius)
            noise = torch.where(per_image(noise, self.is_l2) > 0, on_sphere, noise)
        return noise.add_(clean).clamp_(0, 255)

    def round(self, levels: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
        """Gives 8-bit images, as floats, that are inside the ball."""
        levels = self.project(levels, clean)
        is_ball = np.broadcast_to(self.is_l2 & np.isfinite(self.radius), len(levels))
        rounded = levels.round()
        if is_ball.any():
            rows, radius = (
                to_device(levels, np.flatnonzero(is_ball)),
                np.broadcast_to(self.radius, len(levels))[is_ball],
            )
            rounded[rows] = _rounded_in_ball(levels[rows] - clean[rows], to_device(levels, radius)) + clean[rows]
        return rounded


def _rounded_in_ball(noise: torch.Tensor, radius: torch.Tensor) -> torch.Tensor:
    """Rounds every value toward zero, and then rounds away those that gain most for the length that they cost.

    Plain rounding would leave the ball, or waste much of it when the values are below a level.
    """
    size = noise.flatten(1).double().abs()
    low = (size + 1e-4).floor_()
    gain, order = torch.where(size > low + 1e-4, size / (low + 0.5), 0).sort(dim=1, descending=True, stable=True)
    room = (radius.square() * (1 + 1e-12) - low.square().sum(dim=1))[:, None]
    is_on_sphere = size.norm(dim=1, keepdim=True) > 0.99 * radius[:, None]
    is_raised = ((2 * low.gather(1, order) + 1).cumsum_(dim=1) <= room) & ((gain >= 1) | (is_on_sphere & (gain > 0)))
    return low.scatter_add_(1, order, is_raised.double()).view_as(noise).float().copysign_(noise)
