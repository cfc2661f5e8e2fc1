from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from sweep.settings import Settings


@dataclass(frozen=True)
class Defense(Settings, ABC):
    """Its fields are its settings."""

    name: ClassVar[str]
    revision: ClassVar[int | str]  # part of every cell's id: raise it when results change
    differentiable: ClassVar[bool] = False  # whether the gradient of `apply` is of use to an attack

    @abstractmethod
    def apply(self, images: torch.Tensor) -> torch.Tensor:
        """[N, C, H, W] pixels in [0, 1], in and out."""

    def apply_fast(self, images: torch.Tensor) -> torch.Tensor:
        """For an adaptive attack's queries. Verdicts use `apply`."""
        return self.apply(images)

    def apply_with_gradient(self, images: torch.Tensor, *, fast: bool = True) -> torch.Tensor:
        """Without a useful gradient of its own, it passes back the model's (BPDA; Athalye et al., 2018)."""
        # A copy goes in, since a user's defense may edit its input.
        defended = (self.apply_fast if fast else self.apply)(
            (images if self.differentiable else images.detach()).clone()
        )
        if self.differentiable and defended.requires_grad:
            return defended
        return defended.detach() + (images - images.detach())

    @property
    def is_random(self) -> bool:
        return False

    def drawn(self, keys: np.ndarray) -> "Defense":
        """Gives the defense with its randomness fixed, by one 64-bit key for each image of a batch."""
        return self

    def identity(self) -> tuple[Any, ...]:
        return self.name, self.revision, self.canonical()


@dataclass(frozen=True)
class NoDefense(Defense):
    name = "none"
    revision = 1
    differentiable = True

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        return images
