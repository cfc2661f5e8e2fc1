"""The boundary attack (Brendel, Rauber and Bethge, 2018), in the form that ART runs and paper 2 used.

An iteration tries 20 moves on the sphere around the clean image, pulls the adversarial ones toward it, and goes to the
nearest that is still adversarial. Both step sizes follow their success rates. An iteration takes 21 to 40 queries, and
more when a phase has to be tried again.

Departures: the start is bisected toward the clean image first, as in the authors' library; and moves are random signs
rather than Gaussians, at first ten times as long as ART's. The fast variant draws them as `directions.py` says.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch

from sweep.attacks.directions import Directions
from sweep.attacks.generators import Cell, Checkpoint, Query, Saved, Steps
from sweep.attacks.label_only import START_TRIES, LabelOnlyAttack, bisect, find_start, variant_setting
from sweep.attacks.settings import with_rounding
from sweep.kernels.tensors import images_per_block
from sweep.settings import setting

SAMPLES, TRIALS, ADAPTATION = 20, 25, 0.667
_LARGEST_SPHERE_STEP, _LARGEST_STEP = 10.0, 0.9
_START_BISECTIONS = 3


@dataclass(frozen=True)
class Boundary(LabelOnlyAttack):
    """Boundary attack: on labels alone, minimises L2 by a random walk along the boundary."""

    name = "boundary"
    revision = 1
    width = 12
    default_max_queries, default_iterations = None, 1000

    variant: Literal["fast", "paper"] = variant_setting()
    step: float = setting(0.01, "first pull toward the image, as a share of the distance", low=1e-6, high=_LARGEST_STEP)
    sphere_step: float = setting(0.1, "first move on the sphere, likewise", low=1e-6, high=_LARGEST_SPHERE_STEP)

    def run(self, cell: Cell, saved: Saved) -> Steps:
        """As in the paper, δ is the move on the sphere and ε the pull. x is held as noise on the clean image."""
        if not saved:
            saved.x = yield from bisect(cell, (yield from find_start(cell)), 2.0**-_START_BISECTIONS)
            saved.delta, saved.epsilon = self.sphere_step, self.step
        while True:
            yield Checkpoint(saved)
            # A walk learns several times less from a query than HopSkipJump does, so it stays coarse for longer.
            u = Directions.fast(saved.x, 2 * cell.round) if self.variant == "fast" else Directions(saved.x)
            moves = partial(_moves, cell, u, saved.x, cell.distance(saved.x))
            for _ in range(TRIALS):
                keys, delta = cell.keys("sphere", SAMPLES), saved.delta
                met = (yield Query(partial(moves, keys, delta, 0), SAMPLES)).met
                saved.delta = min(delta * _adaptation(met), _LARGEST_SPHERE_STEP)
                if len(keys := keys[met]):
                    break
            else:
                return
            for _ in range(TRIALS):
                pulled = partial(moves, keys, delta, saved.epsilon)
                met = (yield Query(pulled, len(keys))).met
                saved.epsilon = min(saved.epsilon * _adaptation(met), _LARGEST_STEP)
                if met.any():
                    break
            else:
                return
            saved.x = cell.keep(_nearest(cell, pulled, np.flatnonzero(met)))
            cell.end_iteration()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fill("variant", self.variant or ("paper" if self.iterations else "fast"))

    def queries_in(self, iterations: int) -> int:
        return with_rounding(START_TRIES + _START_BISECTIONS + iterations * 2 * TRIALS * SAMPLES)


def _adaptation(met: np.ndarray) -> float:
    """A step shrinks if under a fifth of its tries stay adversarial, and grows if over half do."""
    return ADAPTATION if met.sum() < 0.2 * len(met) else 1 / ADAPTATION if met.sum() > 0.5 * len(met) else 1


def _moves(
    cell: Cell,
    u: Directions,
    x: torch.Tensor,
    length: float,
    keys: np.ndarray,
    delta: float,
    epsilon: float,
    rows: np.ndarray,
) -> torch.Tensor:
    """Adds to x the part of each key's direction that is orthogonal to it, scales back onto the sphere, and pulls."""
    signs = u.full(keys[rows])
    along = (signs * x).flatten(1).sum(dim=1).view(-1, 1, 1, 1) / x.new_tensor([max(length**2, 1e-30)])
    shrink = 1 / math.sqrt(1 + delta**2)
    amplitude = shrink * delta * length / math.sqrt(x.numel())
    moved = signs.mul_(amplitude).addcmul_(x, shrink - amplitude * along).add_(cell.clean).clamp_(0, 1)
    return moved.lerp_(cell.clean, x.new_tensor([epsilon])) if epsilon else moved


def _nearest(cell: Cell, images: partial[torch.Tensor], rows: np.ndarray) -> torch.Tensor:
    blocks = np.array_split(rows, math.ceil(len(rows) / images_per_block(cell.clean[None])))
    distances = torch.cat([images(some).sub_(cell.clean).flatten(1).square_().sum(dim=1) for some in blocks])
    return images(rows[[int(distances.argmin())]])[0]
