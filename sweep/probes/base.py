"""A probe shows a model many views of an adversarial image and its clean original, and records the answers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Self

import numpy as np
import torch
from torch import nn

from sweep.images.pixels import Shape
from sweep.models.model import ModelCard
from sweep.settings import Settings

Columns = dict[str, np.ndarray]


class Observers(Enum):
    """Whom a probe shows its views to."""

    OWN = "the attacked model"
    OTHERS = "the other models"
    ALL = "every model"
    BAGNET = "the job's BagNet"


@dataclass(frozen=True)
class Pair:
    """An adversarial image and its clean original, [C, H, W] in [0, 1]. For a baseline, both are the clean one."""

    clean: torch.Tensor
    adversarial: torch.Tensor
    label: int
    target: int | None
    seed: int  # the job's
    is_baseline: bool
    second: torch.Tensor | None = None  # another attack's image


@dataclass(frozen=True)
class Probe(Settings, ABC):
    """Its fields are its settings."""

    name: ClassVar[str]
    revision: ClassVar[int | str]  # part of every measurement's id: raise it when results change
    observers: ClassVar[Observers] = Observers.OWN
    needs_two_attacks: ClassVar[bool] = False
    default_count: ClassVar[int | None] = None  # of images, for a costly probe
    part_size: ClassVar[int] = 128  # views in one task, which is the most work that a kill can lose

    @property
    def reads(self) -> str:
        """What it reads of the observer: "logits", or one of the outputs in `sweep.models.readouts`."""
        return "logits"

    def for_model(self, card: ModelCard) -> Self:
        """Gives a copy with the settings that depend on the observer filled in."""
        return self

    def fitted(self, shape: Shape, mean: tuple[float, ...]) -> Self:
        """Gives a copy with the defaults that follow from the image's shape and the observer's mean pixel."""
        return self

    def view_shape(self, shape: Shape) -> Shape:
        return shape

    @abstractmethod
    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        """Lists the views as columns that tell them apart. Views with the same `tile` stand together."""

    @abstractmethod
    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        """Makes the [0, 1] images for some entries of the plan, all of one tile size."""

    def measure(self, outputs: torch.Tensor, pair: Pair, plan: Columns, network: nn.Module) -> Columns:
        """Columns of the store's `measurements`."""
        probability = outputs.double().softmax(dim=1).numpy()
        found = {"predicted": probability.argmax(axis=1), "confidence": probability.max(axis=1)}
        classes = {"p_label": pair.label, "p_target": pair.target}
        return plan | found | {name: probability[:, index] for name, index in classes.items() if index is not None}

    def passes(self, shape: Shape, is_baseline: bool) -> int:
        return len(self.plan(shape, is_baseline)["tile"])

    def parts(self, shape: Shape, is_baseline: bool) -> int:
        return math.ceil(self.passes(shape, is_baseline) / self.part_size)


def product(**axes: object) -> Columns:
    """Lists every combination of the axes' values, the last axis changing fastest."""
    grids = np.meshgrid(*map(np.asarray, axes.values()), indexing="ij")
    return {name: grid.ravel() for name, grid in zip(axes, grids, strict=True)}
