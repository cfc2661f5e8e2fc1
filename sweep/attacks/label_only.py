"""What the label-only attacks share: finding a first adversarial image, and searching from one for the boundary."""

import math
from abc import ABC
from dataclasses import dataclass
from typing import Any

import torch

from sweep.attacks.base import Feedback, Stop
from sweep.attacks.generators import Cell, GeneratorAttack, GiveUp, Query, Steps
from sweep.kernels.noise import random_uniform
from sweep.settings import setting

START_TRIES = 100
_BLOCK_SIDES = 1, 2, 4, 8, 16, 32


@dataclass(frozen=True)
class LabelOnlyAttack(GeneratorAttack, ABC):
    """An attack that is told only whether the goal is met. It spends its whole budget on getting nearer.

    Its result is the nearest image that it gave to `cell.keep`, stretched until it is a success with 8 bits.
    """

    feedback = Feedback.LABELS
    stops_at_goal = False


def variant_setting() -> Any:
    return setting(None, 'by default "paper" with `iterations`, and "fast" with `max_queries` alone', added="paper")


def find_start(cell: Cell) -> Steps:
    """Gives the noise of a first adversarial image: the cell's own start, or else a random one.

    Random images come in blocks of 1 to 32 pixels, which between them reach many classes.
    """
    for attempt in range(START_TRIES):
        image = cell.start
        if attempt or image is None:
            side = _BLOCK_SIDES[attempt % len(_BLOCK_SIDES)]
            rows, columns = (
                torch.arange(each, device=cell.clean.device) // side * side for each in cell.clean.shape[1:]
            )
            image = random_uniform(cell.keys("start", 1), cell.clean.shape, cell.clean)[0][:, rows[:, None], columns]
        if (yield Query(image)).met:
            return cell.keep(image)
    raise GiveUp(Stop.NO_START)


def bisect(cell: Cell, noise: torch.Tensor, tolerance: float) -> Steps:
    """Shrinks adversarial noise until it is only just adversarial, to within a share of its length, and gives it."""
    low, high, distance = 0.0, 1.0, cell.distance(noise)
    while high - low > tolerance or high - low == 1:
        middle = (low + high) / 2
        if (yield Query(cell.image(cell.threat.shrunk(noise, middle, distance)))).met:
            high = middle
        else:
            low = middle
    return cell.keep(cell.image(cell.threat.shrunk(noise, high, distance)))


def along_semicircle(cell: Cell, x: torch.Tensor, normal: torch.Tensor, tolerance: float) -> Steps:
    """CGBA's step (Reza et al., 2023): gives the nearest adversarial point on the semicircle from x toward the normal.

    The semicircle has x as its diameter, so it meets a flat boundary at the point nearest to the clean image.
    """
    radius = cell.distance(x)
    across = normal - x * ((normal * x).sum() / radius**2)
    across *= radius / across.norm().clamp(min=1e-20)
    low, high, found = 0.0, math.pi / 2, None
    while (high - low) * math.sin(high) > tolerance:
        angle = (low + high) / 2
        if (
            yield Query(image := cell.image((x * math.cos(angle) ** 2).add_(across, alpha=math.sin(2 * angle) / 2)))
        ).met:
            low, found = angle, image
        else:
            high = angle
    return (yield from bisect(cell, x, tolerance)) if found is None else cell.keep(found)
