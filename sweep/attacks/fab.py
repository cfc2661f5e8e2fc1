"""The fast adaptive boundary attack (Croce and Hein, 2020), in the targeted form that AutoAttack runs.

A step takes the boundary to be a plane, moves just past it, and leans toward the clean image. A point that is then
adversarial is pulled back toward the clean image. A cell leaves once such a point is within its bound.

Departures: a point that is not adversarial is scored once rather than twice; the move onto the plane comes from
Newton's method rather than from sorting; and a success within the bound that rounding undoes is stretched.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sweep.attacks.apgd import MOST_RIVALS, GradientEnsemble, RunSettings, RunState
from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.ensemble import Stages
from sweep.attacks.goals import NO_RIVAL, Goal
from sweep.attacks.threat import Threat
from sweep.kernels.tensors import Rows, images_per_block, per_image, take, to_device
from sweep.settings import setting

_LARGEST_ALPHA, _ETA, _BETA = 0.1, 1.05, 0.9
_NEWTON_STEPS, _MOST_STRETCH = 3, 4


@dataclass
class FabState(Rows):
    """Each cell's point, and whether it is only to be classified."""

    run: RunState
    expects_success: np.ndarray
    was_pulled: np.ndarray


class FabRun(Attack[RunSettings, FabState]):
    """One run of FAB, toward one class."""

    settings = RunSettings
    feedback = Feedback.GRADIENTS
    asks_8_bit_images, takes_a_start, leaves_the_ball, needs_float32 = False, True, True, True

    def start(self, cells: Cells, settings: Sequence[RunSettings]) -> FabState:
        return FabState(
            RunState.open(cells, settings), np.zeros(len(cells), dtype=bool), np.ones(len(cells), dtype=bool)
        )

    def ask(self, cells: Cells, state: FabState) -> Ask:
        # After a success the next point is likely one too, and then its gradient is of no use.
        return replace(state.run.ask(), without_gradient=state.expects_success)

    def tell(self, cells: Cells, state: FabState, ask: Ask, answers: Answers) -> np.ndarray:
        assert answers.loss is not None
        x, is_pulled = state.run.x, answers.met & ~state.was_pulled
        if len(rows := np.flatnonzero(is_pulled)):
            clean, threat = take(cells.clean, rows).float(), cells.threat.take(rows)
            noise = take(x, rows).sub_(clean)
            # A success inside the bound that is still here did not survive rounding, and needs more noise, not less.
            room = threat.radius / threat.distance(noise).clip(1e-8)
            scale = per_image(x, np.where(room > 1, np.minimum(room, _MOST_STRETCH), _BETA))
            x.index_copy_(0, to_device(x, rows), clean.addcmul_(noise, scale).clamp_(0, 255))
        is_stepping = ~is_pulled & ~state.expects_success
        stepping, block = np.flatnonzero(is_stepping), max(1, images_per_block(x) // 8)
        for rows in (stepping[at : at + block] for at in range(0, len(stepping), block)):
            assert answers.gradient is not None
            gap = answers.loss[rows] - np.where(np.isfinite(cells.goals.least_odds), cells.goals.least_odds, 0)[rows]
            point, clean = take(x, rows), take(cells.clean, rows).float()
            x.index_copy_(
                0,
                to_device(x, rows),
                _step(point, clean, gap * 255, take(answers.gradient, rows), cells.threat.take(rows)),
            )
        state.expects_success, state.was_pulled = is_stepping & state.was_pulled & (cells.rounds > 0), is_pulled
        return is_stepping


def _step(x: torch.Tensor, clean: torch.Tensor, gap: np.ndarray, w: torch.Tensor, threat: Threat) -> torch.Tensor:
    """The boundary is taken to be the plane of the points u with gap + w·(u − x) = 0."""
    # Half a level past the plane, or the steps could close in on a corner of the boundary and never cross it.
    residual = per_image(x, gap) - _total(w.square()).sqrt_() / 2
    from_x = _onto_plane(x, w, residual, threat)
    from_clean = _onto_plane(clean, w, residual + _total(w * (clean - x)), threat)
    near, far = (threat.distance(move).clip(1e-8) for move in (from_x, from_clean))
    alpha = per_image(x, np.minimum(near / (near + far), _LARGEST_ALPHA))
    return from_x.mul_(_ETA).add_(x).lerp_(from_clean.mul_(_ETA).add_(clean), alpha).clamp_(0, 255)


def _onto_plane(point: torch.Tensor, w: torch.Tensor, residual: torch.Tensor, threat: Threat) -> torch.Tensor:
    """Gives the shortest move, within the range of a pixel, that changes w·point by −residual.

    Each value moves λ times its rate until it meets a wall. The change is concave in λ, so Newton's method rises to it.
    """
    direction, size = w.sign().mul_(-residual.sign()), w.abs()
    room = torch.addcmul(point.new_tensor(127.5), direction, 127.5 - point)
    rate = torch.where(per_image(w, threat.is_l2) > 0, size, 1.0) if threat.is_l2.any() else w.new_ones(())
    slope = size * rate
    scale = residual.abs() / _total(slope).clamp_(min=1e-30)
    for _ in range(_NEWTON_STEPS):
        left = room - scale * rate
        reached = _total(left.clamp(max=0).mul_(size)) + scale * _total(slope)
        scale = (
            scale + (residual.abs() - reached) / _total(left.sign_().clamp_(min=0).mul_(slope)).clamp_(min=1e-30)
        ).clamp_(0, 1e30)
    return torch.minimum(room, scale * rate).mul_(direction)


def _total(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1).sum(dim=1).view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Fab(GradientEnsemble):
    """FAB: looks for the nearest adversarial image along the boundary, until one is within an L∞ or L2 bound."""

    name = "fab"
    revision = 1
    leaves_the_ball = needs_float32 = True

    steps: int = setting(100, "gradient steps toward each class", low=1, high=10**6)
    targets: int = setting(
        MOST_RIVALS, "untargeted: how many of the likeliest wrong classes to try", low=1, high=MOST_RIVALS
    )

    def stages(self, goal: Goal) -> Stages:
        yield from self.toward(goal, (yield from self.rivals(goal)))

    def toward(self, goal: Goal, rivals: list[int]) -> Stages:
        for rival in rivals[: self.targets] if goal.target is None and not goal.tau else [NO_RIVAL]:
            yield self.stage(
                FabRun, "fab-t", steps=self.steps, loss="ce" if goal.tau else "margin", rival=rival, from_clean=True
            )

    @property
    def query_bound(self) -> int:
        return min(self.max_queries or 10**18, 1 + 3 * (self.steps + 1) * self.targets)
