"""HopSkipJump (Chen, Jordan and Wainwright, 2020), and with `subspace` the spatial form of QEBA (Li et al., 2020).

An iteration estimates the boundary's normal from the labels of random probes around a boundary point, steps along it,
and bisects back to the boundary. `iterations` counts these, as ART's `max_iter` does.

Departures: probes are random signs rather than Gaussians; their radius is a fixed share of the L2 distance, as in ART;
L2 steps start longer; the last iteration shrinks to fit the budget; and the result is the nearest point seen.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch.nn import functional

from sweep.attacks.base import Answers, Ask, Cells
from sweep.attacks.limits import BlackBoxSettings
from sweep.attacks.walk import START_TRIES, LabelOnlyAttack, Walk, Walkers
from sweep.engine.rounding import most_queries
from sweep.kernels.noise import norms, random_signs
from sweep.kernels.transfer import beside, images_per_block, peek, per_image, take
from sweep.settings import setting

PROBES_A_ROUND = 64  # so that a snapshot is never far away
_L2_STEP = 1.4  # times the paper's first try
_MOST_HALVINGS = 20
_LONGEST_BISECTION = 40


@dataclass(frozen=True)
class HopSkipJumpSettings(BlackBoxSettings):
    default_iterations = 20

    norm: Literal["l2", "linf"] = setting("l2", "the distance to minimise")
    subspace: int = setting(1, "draw probes at 1/subspace of the resolution; 4 suits ImageNet", low=1, high=64)
    probes: int = setting(None, "× √t in iteration t; 100 with `iterations` or L∞, else 30", low=1, high=10**6)
    max_probes: int = setting(10_000, "the most probes in one iteration", low=1, high=10**6)
    probe_radius: float = setting(0.1, "as a share of the current L2 distance", low=1e-4, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.probes is None:
            # On equal queries, more and rougher steps get nearer; but L∞ takes the estimate's sign, which needs more.
            self.fill("probes", 100 if self.iterations or self.minimises_linf else 30)

    @property
    def minimises_linf(self) -> bool:
        return self.norm == "linf"

    def queries_in(self, iterations: int) -> int:
        probes = min(self.max_probes * iterations, math.ceil(self.probes * 2 / 3 * (iterations + 1) ** 1.5))
        return most_queries(START_TRIES + probes + (iterations + 1) * (_MOST_HALVINGS + _LONGEST_BISECTION))


@dataclass
class Hoppers(Walkers):
    subspace: np.ndarray
    probes: np.ndarray
    max_probes: np.ndarray
    probe_radius: np.ndarray
    probes_left: np.ndarray
    # Of the probes that missed the goal and of those that met it. A subspace uses the front of each row of `sums`.
    counts: np.ndarray  # [cells, 2]
    sums: torch.Tensor  # [cells, 2, C·H·W]
    direction: torch.Tensor
    halvings: np.ndarray
    has_stepped: np.ndarray


class HopSkipJump(LabelOnlyAttack[HopSkipJumpSettings, Hoppers]):
    """HopSkipJump: on labels alone, minimises L2 or L∞ by estimating the boundary's normal."""

    name = "hopskipjump"
    revision = 1
    settings = HopSkipJumpSettings
    width = 16

    def start(self, cells: Cells, settings: Sequence[HopSkipJumpSettings]) -> Hoppers:
        count, size = len(cells), cells.shape.numel()
        radius = np.array([each.probe_radius for each in settings])
        # Probes straddle the boundary only if the point is nearer to it than a probe's part along the normal.
        walk = Walk.start(cells, np.array([each.minimises_linf for each in settings]), radius / math.sqrt(size))
        return Hoppers(
            walk,
            subspace=np.array([each.subspace for each in settings]),
            probes=np.array([each.probes for each in settings]),
            max_probes=np.array([each.max_probes for each in settings]),
            probe_radius=radius,
            probes_left=np.zeros(count, dtype=np.int64),
            counts=np.zeros((count, 2), dtype=np.int64),
            sums=walk.origin.new_zeros((count, 2, size)),
            direction=torch.zeros_like(walk.origin),
            halvings=np.zeros(count, dtype=np.int64),
            has_stepped=np.zeros(count, dtype=bool),
        )

    def ask(self, cells: Cells, state: Hoppers) -> Ask:
        probing = state.probes_left > 0
        groups = [np.flatnonzero(probing & (state.subspace == each)) for each in np.unique(state.subspace[probing])]
        return Ask.join(
            state.walk.ask(cells),
            _ask_step(cells, state, np.flatnonzero(state.walk.idle & ~probing)),
            *(_ask_probes(cells, state, group) for group in groups),
        )

    def tell(self, cells: Cells, state: Hoppers, ask: Ask, answers: Answers) -> np.ndarray:
        walked, stepped, *probed = ask.parts(answers)
        arrived = state.walk.tell(*walked)
        _tell_step(state, *stepped)
        for group in probed:
            _tell_probes(cells, state, *group)
        completed = np.zeros(len(cells), dtype=bool)
        completed[arrived] = state.has_stepped[arrived]
        if len(arrived):
            _plan_probes(cells, state, arrived, cells.steps[arrived] + completed[arrived] + 1)
        return completed


def _plan_probes(cells: Cells, state: Hoppers, cell: np.ndarray, iteration: np.ndarray) -> None:
    wanted = np.minimum(state.probes[cell] * np.sqrt(iteration), state.max_probes[cell]).astype(np.int64)
    # Probes are worth nothing without the step and the bisection that follow them.
    spare = cells.allowance[cell] + np.floor(np.log2(state.walk.tolerance[cell])).astype(np.int64) - 6
    state.probes_left[cell] = np.clip(spare, 1, wanted)
    state.counts[cell] = 0
    state.sums[beside(state.sums, cell)] = 0


def _ask_probes(cells: Cells, state: Hoppers, group: np.ndarray) -> Ask:
    """For cells of one subspace."""
    walk, (channels, height, width) = state.walk, cells.shape
    subspace = int(state.subspace[group[0]])
    coarse = channels, math.ceil(height / subspace), math.ceil(width / subspace)
    member, probe = np.nonzero(np.arange(PROBES_A_ROUND) < state.probes_left[group, None])
    cell = group[member]
    keys = cells.draws().bits("probes", PROBES_A_ROUND)[cell, probe]
    amplitude = state.probe_radius * walk.size[:, 0] / math.sqrt(cells.shape.numel())
    points = walk.images(group, take(walk.noise, group))

    def images(rows: np.ndarray) -> torch.Tensor:
        probes = random_signs(keys[rows], coarse, points).mul_(per_image(points, amplitude[cell[rows]]))
        return _upsampled(probes, cells.shape).add_(peek(points, member[rows])).clamp_(0, 1)

    return Ask(cell, images, (group, keys, coarse))


def _tell_probes(cells: Cells, state: Hoppers, ask: Ask, answers: Answers) -> None:
    group, keys, coarse = ask.memo
    size = math.prod(coarse)
    # The probes are made again rather than kept. Their sums are whole numbers, so the order of adding has no effect.
    sums, place = state.sums.flatten(0, 1)[:, :size], 2 * ask.owner + answers.met
    block = images_per_block(sums)
    for start in range(0, len(keys), block):
        rows = slice(start, start + block)
        sums.index_add_(0, beside(sums, place[rows]), random_signs(keys[rows], (size,), sums))
    np.add.at(state.counts, (ask.owner, answers.met.astype(np.int64)), 1)
    state.probes_left[group] -= np.minimum(state.probes_left[group], PROBES_A_ROUND)

    if len(cell := group[state.probes_left[group] == 0]):
        # Up to a positive factor, this difference of means is the paper's estimate with its baseline subtracted.
        means = take(state.sums, cell)[..., :size] / beside(sums, np.maximum(state.counts[cell, :, None], 1))
        normal = _upsampled((means[:, 1] - means[:, 0]).unflatten(1, coarse), cells.shape)
        unit = normal / norms(normal)[:, 0].clamp(min=1e-20).view(-1, 1, 1, 1)
        by_linf = per_image(normal, state.walk.by_linf[cell]) > 0
        state.direction[beside(normal, cell)] = torch.where(by_linf, normal.sign(), unit)
        state.halvings[cell] = 0


def _ask_step(cells: Cells, state: Hoppers, cell: np.ndarray) -> Ask:
    def images(rows: np.ndarray) -> torch.Tensor:
        own, walk = cell[rows], state.walk
        first = np.where(walk.by_linf[own], 1.0, _L2_STEP) * walk.distance[own]
        length = first / np.sqrt(cells.steps[own] + 1) / 2.0 ** state.halvings[own]
        step = take(state.direction, own).mul_(per_image(walk.noise, length))
        return walk.images(own, step.add_(take(walk.noise, own)))

    return Ask(cell, images)


def _tell_step(state: Hoppers, ask: Ask, answers: Answers) -> None:
    if answers.met.any():
        state.walk.move(ask.owner[answers.met], ask.images(np.flatnonzero(answers.met)))
    state.halvings[ask.owner] += 1
    # Where no step stays adversarial, the point stays and the next iteration probes afresh.
    done = ask.owner[answers.met | (state.halvings[ask.owner] >= _MOST_HALVINGS)]
    state.has_stepped[done] = True
    state.walk.bisect(done)


def _upsampled(images: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Bilinear, one axis at a time, which is several times faster on the CPU than both at once."""
    if images.shape[1:] == shape:
        return images
    wide = functional.interpolate(images.flatten(1, 2), shape[2], mode="linear").unflatten(1, images.shape[1:3])
    return _stretching(images.shape[2], shape[1], images.device) @ wide


@functools.cache
def _stretching(short: int, long: int, device: torch.device) -> torch.Tensor:
    return functional.interpolate(torch.eye(short, device=device)[None], long, mode="linear")[0].T.contiguous()
