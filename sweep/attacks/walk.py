"""What the label-only attacks share: finding a first adversarial point, and bisecting from one to the boundary."""

from abc import ABC
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Cells, Feedback, FloatAttack, S, Stop
from sweep.engine.rows import Rows
from sweep.kernels.noise import norms, random_uniform
from sweep.kernels.transfer import beside, per_image, take

START_TRIES = 100
_GRAINS = 6


@dataclass
class Walk(Rows):
    """Points are [0, 1] floats, held as noise on top of `origin`."""

    origin: torch.Tensor
    noise: torch.Tensor  # the current point, which is adversarial once a start is found
    size: np.ndarray  # [cells, 2]: its L2 and L∞
    nearest: torch.Tensor
    nearest_distance: np.ndarray
    by_linf: np.ndarray
    tries: np.ndarray  # to find a start
    # A bisection's ends, as shares of the way from the origin to the current point.
    bisecting: np.ndarray
    low: np.ndarray
    high: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def start(cls, cells: Cells, by_linf: np.ndarray, tolerance: np.ndarray) -> "Walk":
        origin, count = cells.clean / 255, len(cells)
        return cls(
            origin=origin,
            noise=torch.zeros_like(origin),
            size=np.zeros((count, 2)),
            nearest=torch.zeros_like(origin),
            nearest_distance=np.full(count, np.inf),
            by_linf=by_linf,
            tries=np.zeros(count, dtype=np.int64),
            bisecting=np.zeros(count, dtype=bool),
            low=np.zeros(count),
            high=np.ones(count),
            tolerance=tolerance,
        )

    @property
    def distance(self) -> np.ndarray:
        """Of the current point, in the norm that is minimised."""
        return np.where(self.by_linf, self.size[:, 1], self.size[:, 0])

    @property
    def seeking(self) -> np.ndarray:
        return np.isinf(self.nearest_distance)

    @property
    def idle(self) -> np.ndarray:
        """The cells whose next move is the attack's."""
        return ~self.seeking & ~self.bisecting

    def ask(self, cells: Cells) -> Ask:
        seeking, bisecting = np.flatnonzero(self.seeking), np.flatnonzero(self.bisecting)
        middle = (self.low + self.high) / 2
        return Ask.join(
            Ask(seeking, lambda rows: self._starts(cells, seeking[rows])),
            Ask(bisecting, lambda rows: self.images(bisecting[rows], self._shrunk(bisecting[rows], middle))),
        )

    def tell(self, ask: Ask, answers: Answers) -> np.ndarray:
        """Gives the cells that have just reached the boundary."""
        (seek, found), (halve, inside) = ask.parts(answers)
        if found.met.any():
            self.move(seek.owner[found.met], seek.images(np.flatnonzero(found.met)))
            self.bisect(seek.owner[found.met])
        self.tries[seek.owner] += 1

        cell = halve.owner
        middle = (self.low[cell] + self.high[cell]) / 2
        self.low[cell], self.high[cell] = np.where(inside.met, [self.low[cell], middle], [middle, self.high[cell]])
        if len(arrived := cell[self.high[cell] - self.low[cell] <= self.tolerance[cell]]):
            self.move(arrived, self.images(arrived, self._shrunk(arrived, self.high)))
            self.bisecting[arrived] = False
        return arrived

    def images(self, cell: np.ndarray, noise: torch.Tensor) -> torch.Tensor:
        """Overwrites `noise`."""
        return noise.add_(take(self.origin, cell)).clamp_(0, 1)

    def move(self, cell: np.ndarray, images: torch.Tensor) -> None:
        """To images that are known to be adversarial."""
        self.noise[beside(images, cell)] = noise = images - take(self.origin, cell)
        self.size[cell] = norms(noise).cpu().numpy()
        nearer = cell[self.distance[cell] < self.nearest_distance[cell]]
        self.nearest[beside(images, nearer)] = take(self.noise, nearer)
        self.nearest_distance[nearer] = self.distance[nearer]

    def bisect(self, cell: np.ndarray) -> None:
        self.bisecting[cell], self.low[cell], self.high[cell] = True, 0, 1

    def _shrunk(self, cell: np.ndarray, share: np.ndarray) -> torch.Tensor:
        """The noise scaled or, for L∞, clipped to a smaller box."""
        by_linf, share = self.by_linf[cell], share[cell]
        noise = take(self.noise, cell).mul_(per_image(self.noise, np.where(by_linf, 1, share)))
        if by_linf.any():
            box = per_image(noise, np.where(by_linf, share * self.size[cell, 1], 1))
            noise.clamp_(-box, box)
        return noise

    def _starts(self, cells: Cells, cell: np.ndarray) -> torch.Tensor:
        """The given start, then uniform noise in blocks of 1 to 32 pixels, which between them reach many classes."""
        assert cells.start is not None and cells.has_start is not None
        images = random_uniform(cells.draws().bits("start")[cell], cells.shape, self.origin)
        grain = 2 ** (self.tries[cell, None] % _GRAINS)
        for axis, view in ((2, (len(cell), 1, -1, 1)), (3, (len(cell), 1, 1, -1))):
            first_of_block = np.arange(images.shape[axis]) // grain * grain
            images = images.gather(axis, beside(images, first_of_block).view(view).expand_as(images))
        given = per_image(images, cells.has_start[cell] & (self.tries[cell] == 0)) > 0
        return torch.where(given, take(cells.start, cell) / 255, images)


@dataclass
class Walkers(Rows):
    walk: Walk


W = TypeVar("W", bound=Walkers)


class LabelOnlyAttack(FloatAttack[S, W], ABC, Generic[S, W]):
    """Stays adversarial, and spends its whole budget on getting nearer."""

    feedback = Feedback.LABELS
    stops_at_goal = False

    def stop(self, state: W) -> np.ndarray:
        return np.where(state.walk.seeking & (state.walk.tries >= START_TRIES), Stop.NO_START, Stop.NOT_YET)

    def iterate(self, state: W, rows: np.ndarray) -> torch.Tensor:
        return state.walk.images(rows, take(state.walk.nearest, rows)).mul_(255)

    def distance(self, state: W) -> np.ndarray:
        return state.walk.nearest_distance
