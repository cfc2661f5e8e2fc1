"""From an attack's float iterate to an 8-bit image that is known to meet the goal.

Rounding an image near the decision boundary undoes about half of all successes. So the iterate's noise is stretched,
rounded and queried, one counted query a round beside the attack's own: the stretch doubles until it succeeds, and is
then bisected. That happens coarsely whenever the queries have grown by a fifth, and finely when the attack ends.
"""

from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Ask, Cells
from sweep.attacks.settings import ROUNDING_QUERIES, ROUNDING_SPACING
from sweep.kernels.tensors import Rows, per_image, take, to_device

_FIRST_STRETCH, _LARGEST_STRETCH = 0.01, 3.0
_COARSE, _FINE = 0.05, 0.002
_WORTHWHILE = 0.98


@dataclass
class Rounding(Rows):
    """Each cell's search for the least stretch that survives rounding."""

    noise: torch.Tensor  # in levels, as of the start of the search
    distance: np.ndarray  # the attack's, at that moment
    due: np.ndarray  # the queries after which the next search may start
    tries_left: np.ndarray
    tolerance: np.ndarray
    stretch: np.ndarray  # the next to try; 0 is the noise as it is
    failing: np.ndarray
    succeeding: np.ndarray

    @classmethod
    def open(cls, cells: Cells) -> "Rounding":
        noise = torch.zeros(cells.clean.shape, device=cells.clean.device)
        return cls(noise, np.full(len(cells), np.inf), *np.zeros((6, len(cells))))

    @property
    def searching(self) -> np.ndarray:
        return self.tries_left > 0

    def wanted(self, cells: Cells, distance: np.ndarray, verified: np.ndarray, ending: np.ndarray) -> np.ndarray:
        """Gives the cells that should begin a search."""
        worthwhile = ~verified | (distance < _WORTHWHILE * self.distance)
        due = ~self.searching & (cells.queries >= self.due) & worthwhile
        return np.flatnonzero(np.isfinite(distance) & (due | ending))

    def begin(
        self, cells: Cells, rows: np.ndarray, iterate: torch.Tensor, distance: np.ndarray, ending: np.ndarray
    ) -> None:
        self.noise[to_device(self.noise, rows)] = iterate - take(cells.clean, rows)
        self.distance[rows], self.due[rows] = distance[rows], cells.queries[rows] * ROUNDING_SPACING
        self.tries_left[rows], self.tolerance[rows] = ROUNDING_QUERIES, np.where(ending[rows], _FINE, _COARSE)
        # The stretch that last succeeded is the best guess.
        self.stretch[rows] = np.where(np.isfinite(self.succeeding), self.succeeding, 0)[rows]
        self.failing[rows], self.succeeding[rows] = 0, np.inf

    def ask(self, cells: Cells) -> Ask:
        cell = np.flatnonzero(self.searching)

        def images(rows: np.ndarray) -> torch.Tensor:
            noise = take(self.noise, cell[rows]).mul_(per_image(self.noise, 1 + self.stretch[cell[rows]]))
            return noise.round_().add_(take(cells.clean, cell[rows])).clamp_(0, 255).div_(255)

        return Ask(cell, images)

    def tell(self, ask: Ask, met: np.ndarray) -> None:
        cell, tried = ask.owner, self.stretch[ask.owner]
        self.failing[cell] = low = np.where(met, self.failing[cell], tried)
        self.succeeding[cell] = high = np.where(met, tried, self.succeeding[cell])
        self.stretch[cell] = np.where(np.isfinite(high), (low + high) / 2, 2 * tried + _FIRST_STRETCH)
        over = (high - low <= self.tolerance[cell]) | (self.stretch[cell] > _LARGEST_STRETCH)
        self.tries_left[cell] = np.where(over, 0, self.tries_left[cell] - 1)
