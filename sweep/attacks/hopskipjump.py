"""HopSkipJump (Chen, Jordan and Wainwright, 2020), and with `subspace` the spatial form of QEBA (Li et al., 2020).

It follows the paper's Algorithm 2. `x` is its boundary point x_t, held as noise on the clean image.

Departures: probes are random signs rather than Gaussians; their radius δ is a fixed share of the L2 distance, as in
ART; L2 steps start longer; the last iteration shrinks to fit the budget; and the result is the nearest point seen.
The fast variant also draws its probes as `directions.py` says and, untargeted, steps along CGBA's semicircle.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from sweep.attacks.directions import Directions
from sweep.attacks.generators import Cell, Checkpoint, Query, Saved, Steps
from sweep.attacks.label_only import START_TRIES, LabelOnlyAttack, along_semicircle, bisect, find_start, variant_setting
from sweep.attacks.settings import with_rounding
from sweep.attacks.threat import Threat
from sweep.kernels.distances import norms
from sweep.kernels.noise import upsampled
from sweep.kernels.tensors import images_per_block, to_device
from sweep.settings import setting

_PROBES_A_QUERY = 64
_L2_STEP = 1.4  # times the paper's first try
_MOST_HALVINGS, _USUAL_HALVINGS, _LONGEST_BISECTION = 20, 5, 40


@dataclass(frozen=True)
class HopSkipJump(LabelOnlyAttack):
    """HopSkipJump: on labels alone, minimises L2 or L∞ by estimating the boundary's normal."""

    name = "hopskipjump"
    revision = 1
    width = 16
    default_max_queries, default_iterations = None, 20

    norm: Literal["l2", "linf"] = setting("l2", "the distance to minimise")
    variant: Literal["fast", "paper"] = variant_setting()
    subspace: int = setting(
        None, "probe at 1/subspace of the resolution; by default 1, or if fast ever finer", low=1, high=64
    )
    probes: int = setting(None, "× √t in iteration t; 100 with `iterations` or L∞, else 30", low=1, high=10**6)
    max_probes: int = setting(10_000, "the most probes in one iteration", low=1, high=10**6)
    probe_radius: float = setting(0.1, "as a share of the current L2 distance", low=1e-4, high=1)

    def run(self, cell: Cell, saved: Saved) -> Steps:
        # Probes straddle the boundary only if x is nearer to it than a probe's part along the normal.
        theta = self.probe_radius / math.sqrt(cell.clean.numel())
        if not saved:
            saved.x = yield from bisect(cell, (yield from find_start(cell)), theta)
            saved.t = 1
        while True:
            yield Checkpoint(saved)
            # Probes are worth nothing without the queries for the step and the bisection that follow them.
            affordable = cell.queries_left + math.floor(math.log2(theta)) - _USUAL_HALVINGS
            count = max(1, min(int(self.probes * math.sqrt(saved.t)), self.max_probes, affordable))
            v = yield from self.estimate_direction(cell, saved.x, count, saved.t)
            if self.variant == "fast" and self.norm == "l2" and cell.start is None:
                saved.x = yield from along_semicircle(cell, saved.x, v, theta)
            else:
                beyond = yield from self.step_along(cell, saved.x, v, saved.t)
                saved.x = yield from bisect(cell, beyond, theta)
            saved.t += 1
            cell.end_iteration()

    def estimate_direction(self, cell: Cell, x: torch.Tensor, count: int, t: int) -> Steps:
        """Gives the direction v into the adversarial side, from the labels of `count` probes u around x."""
        shape, so_far = x.shape, int(self.probes * t**1.5 * 2 / 3)
        u = Directions.fast(x, so_far, self.subspace) if self.variant == "fast" else Directions(x, self.subspace)
        centre, delta = cell.image(x), self.probe_radius * norms(x[None])[0, 0].item() / math.sqrt(shape.numel())
        sums, counts = x.new_zeros((2, *u.coarse_shape)), np.zeros(2, dtype=np.int64)  # of misses, and of hits
        for first in range(0, count, _PROBES_A_QUERY):
            keys = cell.keys("probes", min(_PROBES_A_QUERY, count - first))

            def probes(rows: np.ndarray, keys: np.ndarray = keys) -> torch.Tensor:
                return upsampled(u.coarse(keys[rows]).mul_(delta), shape).add_(centre).clamp_(0, 1)

            met = (yield Query(probes, len(keys))).met.astype(np.int64)
            # The probes are made again rather than kept, a few at a time.
            for rows in np.array_split(np.arange(len(keys)), math.ceil(len(keys) / images_per_block(sums))):
                sums.index_add_(0, to_device(x, met[rows]), u.coarse(keys[rows]))
            counts += np.bincount(met, minlength=2)
        # Up to a positive factor, this difference of means is the paper's estimate with its baseline subtracted.
        missed, hit = sums / to_device(x, counts.clip(1)).view(2, 1, 1, 1)
        return cell.threat.steepest(upsampled((hit - missed)[None], shape))[0]

    def step_along(self, cell: Cell, x: torch.Tensor, v: torch.Tensor, t: int) -> Steps:
        """Halves the step ξ until x + ξv is adversarial, and gives that point; or x, if none is."""
        xi = (_L2_STEP if self.norm == "l2" else 1) * cell.distance(x) / math.sqrt(t)
        for _ in range(_MOST_HALVINGS):
            if (yield Query(image := cell.image(v * xi + x))).met:
                return cell.keep(image)
            xi /= 2
        return x

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fill("variant", self.variant or ("paper" if self.iterations or self.norm == "linf" else "fast"))
        self.fill("subspace", self.subspace or (1 if self.variant == "paper" else None))
        if self.probes is None:
            # On equal queries, more and rougher steps get nearer; but L∞ takes the estimate's sign, which needs more.
            self.fill("probes", 100 if self.iterations or self.norm == "linf" else 30)

    @cached_property
    def threat(self) -> Threat:
        return Threat(self.norm, math.inf)

    def queries_in(self, iterations: int) -> int:
        probes = min(self.max_probes * iterations, math.ceil(self.probes * 2 / 3 * (iterations + 1) ** 1.5))
        return with_rounding(START_TRIES + probes + (iterations + 1) * (_MOST_HALVINGS + _LONGEST_BISECTION))
