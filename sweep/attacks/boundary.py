"""The boundary attack (Brendel, Rauber and Bethge, 2018), in the form that ART runs and paper 2 used.

An iteration tries 20 moves on the sphere around the clean image, pulls the adversarial ones toward it, and goes to the
nearest that is still adversarial. Both step sizes follow their success rates. An iteration takes 21 to 40 queries, and
more when a phase has to be tried again.

Departures: the start is bisected toward the clean image first, as in the authors' library; and moves are random signs
rather than Gaussians, at first ten times as long as ART's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Cells, Stop
from sweep.attacks.limits import BlackBoxSettings
from sweep.attacks.walk import START_TRIES, LabelOnlyAttack, Walk, Walkers
from sweep.engine.rounding import most_queries
from sweep.kernels.noise import random_signs
from sweep.kernels.transfer import images_per_block, peek, per_image
from sweep.settings import setting

SAMPLES, TRIALS, ADAPTATION = 20, 25, 0.667
_LARGEST_SPHERE_STEP, _LARGEST_STEP = 10.0, 0.9
_START_BISECTIONS = 3


@dataclass(frozen=True)
class BoundarySettings(BlackBoxSettings):
    default_iterations = 1000

    step: float = setting(0.01, "first pull toward the image, as a share of the distance", low=1e-6, high=_LARGEST_STEP)
    sphere_step: float = setting(0.1, "first move on the sphere, likewise", low=1e-6, high=_LARGEST_SPHERE_STEP)

    def queries_in(self, iterations: int) -> int:
        return most_queries(START_TRIES + _START_BISECTIONS + iterations * 2 * TRIALS * SAMPLES)


@dataclass
class Spheres(Walkers):
    step: np.ndarray
    sphere_step: np.ndarray
    empty_trials: np.ndarray
    # The moves that stayed adversarial, and are now being pulled. They are made again from their keys.
    passed: np.ndarray  # [cells, SAMPLES]
    keys: np.ndarray  # [cells, SAMPLES]
    passed_step: np.ndarray


class Boundary(LabelOnlyAttack[BoundarySettings, Spheres]):
    """Boundary attack: on labels alone, minimises L2 by a random walk along the boundary."""

    name = "boundary"
    revision = 1
    settings = BoundarySettings
    width = 12

    def start(self, cells: Cells, settings: Sequence[BoundarySettings]) -> Spheres:
        count = len(cells)
        return Spheres(
            Walk.start(cells, np.zeros(count, dtype=bool), np.full(count, 2.0**-_START_BISECTIONS)),
            step=np.array([each.step for each in settings]),
            sphere_step=np.array([each.sphere_step for each in settings]),
            empty_trials=np.zeros(count, dtype=np.int64),
            passed=np.zeros((count, SAMPLES), dtype=bool),
            keys=np.zeros((count, SAMPLES), dtype=np.uint64),
            passed_step=np.zeros(count),
        )

    def ask(self, cells: Cells, state: Spheres) -> Ask:
        walk, pulling = state.walk, state.passed.sum(axis=1) > 0
        keys = np.where(pulling[:, None], state.keys, cells.draws().bits("sphere", SAMPLES))
        cell, sample = np.nonzero((state.passed | ~pulling[:, None]) & walk.idle[:, None])
        sphere_step, pull = np.where(pulling, state.passed_step, state.sphere_step), state.step * pulling

        def images(rows: np.ndarray) -> torch.Tensor:
            own = cell[rows]
            noise, origin = peek(walk.noise, own), peek(walk.origin, own)
            signs = random_signs(keys[own, sample[rows]], cells.shape, noise)
            moved = _on_sphere(noise, signs, walk.size[own, 0], sphere_step[own]).add_(origin).clamp_(0, 1)
            if pull[own].any():
                moved.lerp_(origin, per_image(noise, pull[own]))
            return moved

        return Ask.join(walk.ask(cells), Ask(cell, images, (keys, sample, pulling)))

    def tell(self, cells: Cells, state: Spheres, ask: Ask, answers: Answers) -> np.ndarray:
        walked, (tried, answers) = ask.parts(answers)
        state.walk.tell(*walked)
        state.keys, sample, pulling = tried.memo
        asked = np.bincount(tried.owner, minlength=len(cells))
        met = np.bincount(tried.owner[answers.met], minlength=len(cells))
        factor = np.where(met < 0.2 * asked, ADAPTATION, np.where(met > 0.5 * asked, 1 / ADAPTATION, 1))
        state.empty_trials = np.where(met > 0, 0, state.empty_trials + (asked > 0))

        if len(hopeful := np.flatnonzero(answers.met & pulling[tried.owner])):
            _move_to_nearest(state.walk, tried, hopeful)
        completed = pulling & (met > 0)
        state.passed[tried.owner, sample] |= answers.met
        state.passed[completed] = False
        state.passed_step = np.where(pulling, state.passed_step, state.sphere_step)
        state.sphere_step = np.minimum(state.sphere_step * np.where(pulling, 1, factor), _LARGEST_SPHERE_STEP)
        state.step = np.minimum(state.step * np.where(pulling, factor, 1), _LARGEST_STEP)
        return completed

    def stop(self, state: Spheres) -> np.ndarray:
        return np.where(state.empty_trials >= TRIALS, Stop.CONVERGED, super().stop(state))


def _on_sphere(noise: torch.Tensor, signs: torch.Tensor, length: np.ndarray, step: np.ndarray) -> torch.Tensor:
    """Adds the part of `signs` that is orthogonal to `noise`, and scales back to its length. Overwrites `signs`."""
    along = (signs * noise).flatten(1).sum(dim=1).view(-1, 1, 1, 1) / per_image(noise, np.maximum(length**2, 1e-30))
    shrink = 1 / np.sqrt(1 + step**2)
    amplitude = per_image(noise, shrink * step * length / math.sqrt(noise[0].numel()))
    return signs.mul_(amplitude).addcmul_(noise, per_image(noise, shrink) - amplitude * along)


def _move_to_nearest(walk: Walk, tried: Ask, hopeful: np.ndarray) -> None:
    blocks = np.array_split(hopeful, math.ceil(len(hopeful) / images_per_block(walk.origin)))
    gaps = (tried.images(rows).sub_(peek(walk.origin, tried.owner[rows])) for rows in blocks)
    distance = torch.cat([gap.flatten(1).square_().sum(dim=1) for gap in gaps]).cpu().numpy()
    nearest_first = hopeful[np.argsort(distance, kind="stable")]
    cell, first = np.unique(tried.owner[nearest_first], return_index=True)
    walk.move(cell, tried.images(nearest_first[first]))
