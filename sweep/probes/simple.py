"""Probes that change an image by one number."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from sweep.errors import InputError
from sweep.images.pixels import Shape
from sweep.probes.base import Columns, Pair, Probe, product
from sweep.settings import setting


@dataclass(frozen=True)
class SimpleProbe(Probe, ABC):
    """The adversarial image and its clean original are each shown to the attacked model once for every value."""

    values: tuple[float, ...] = setting((), "what `view` is called with")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.values:
            raise InputError("values: must not be empty")
        self.fill("values", tuple(sorted(set(map(float, self.values)))))

    @abstractmethod
    def view(self, image: torch.Tensor, value: float) -> torch.Tensor:
        """Makes the view of an image for one value. Both are [C, H, W] in [0, 1]."""

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        return product(tile=0, value=self.values)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        return torch.stack([self.view(pair.adversarial.clone(), value) for value in plan["value"].tolist()]).float()
