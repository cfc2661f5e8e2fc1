"""Attacks that are made of other attacks, one after another."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweep.attacks.base import AttackKind, Feedback
from sweep.attacks.goals import Goal
from sweep.attacks.settings import AttackSettings, BoundedSettings
from sweep.settings import LARGEST_COUNT, setting


@dataclass(frozen=True)
class Stage:
    """One run of an attack in any form. It shares its batches with all cells that are in a stage of that attack."""

    attack: type[AttackKind]
    settings: AttackSettings
    start: np.ndarray | None = None  # an 8-bit image to begin at, for an attack that takes one
    name: str | None = None  # for the `stage` column; by default the attack's


@dataclass(frozen=True)
class StageResult:
    """What a stage found, having failed."""

    image: np.ndarray  # uint8 [C, H, W]: its best
    score: float  # the highest log-odds that it saw
    findings: dict[str, np.ndarray]  # see `Attack.findings`


Stages = Generator[Stage, StageResult, Any]


@dataclass(frozen=True)
class Ensemble(AttackKind, BoundedSettings, ABC):
    """An attack whose fields are its settings. A cell leaves at its first success, and each stage has its own draws."""

    feedback = Feedback.GRADIENTS
    asks_8_bit_images = False

    max_queries: int | None = setting(None, "query budget per image, over all stages", low=1, high=LARGEST_COUNT)

    def __init_subclass__(cls) -> None:
        cls.settings = cls

    @abstractmethod
    def stages(self, goal: Goal) -> Stages:
        """Yields each stage, and is sent its result. It may depend on nothing else, since a restart replays it."""

    @property
    def query_limit(self) -> int | None:
        return self.max_queries

    @property
    def step_limit(self) -> None:
        return None

    @property
    def query_bound(self) -> int:
        """Only estimates use it, so a subclass need not work it out."""
        return self.max_queries or 10_000
