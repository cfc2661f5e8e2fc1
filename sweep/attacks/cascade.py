"""The cascade: our own ensemble, which spends effort on an image only while that can change its answer.

docs/attacks.md says how it decides, and on which models it has been compared with AutoAttack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.apgd import GradientEnsemble, RunSettings, RunState
from sweep.attacks.autoattack import AutoAttack
from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.ensemble import Stages
from sweep.attacks.goals import Goal
from sweep.attacks.rows import Rows
from sweep.kernels.tensors import take, to_device

_MOMENTUM = 0.75


@dataclass
class AnnealedState(Rows):
    """Each cell's iterate, and its running mean of gradients."""

    run: RunState
    momentum: torch.Tensor
    first_gradient: torch.Tensor  # of length 1
    steadiness: np.ndarray  # the cosine between that and the last gradient


class AnnealedRun(Attack[RunSettings, AnnealedState]):
    """One run of PGD with momentum, whose step falls from twice the bound to nothing on a cosine."""

    settings = RunSettings
    feedback = Feedback.GRADIENTS
    asks_8_bit_images, takes_a_start = False, True

    def start(self, cells: Cells, settings: Sequence[RunSettings]) -> AnnealedState:
        run = RunState.open(cells, settings)
        return AnnealedState(run, torch.zeros_like(run.x), torch.zeros_like(run.x), np.zeros(len(cells)))

    def ask(self, cells: Cells, state: AnnealedState) -> Ask:
        return state.run.ask()

    def tell(self, cells: Cells, state: AnnealedState, ask: Ask, answers: Answers) -> bool:
        assert answers.gradient is not None
        run = state.run
        run.record(cells, answers)
        length = torch.linalg.vector_norm(answers.gradient, dim=(1, 2, 3), keepdim=True).clamp_(min=1e-30)
        state.momentum.mul_(_MOMENTUM).addcdiv_(answers.gradient, length)
        if len(rows := np.flatnonzero(cells.rounds == 0)):
            state.first_gradient.index_copy_(0, to_device(length, rows), take(state.momentum, rows))
        if len(rows := np.flatnonzero(cells.rounds == run.steps)):
            last = take(answers.gradient, rows) / take(length, rows)
            state.steadiness[rows] = (last * take(state.first_gradient, rows)).flatten(1).sum(dim=1).cpu().numpy()
        size = cells.threat.radius * (1 + np.cos(math.pi * cells.rounds / np.maximum(run.steps, 1)))
        run.x = cells.threat.step(run.x, state.momentum, cells.clean, size)
        return True

    def findings(self, state: AnnealedState, row: int) -> dict[str, np.ndarray]:
        return state.run.findings(row) | {"steadiness": state.steadiness[row].copy()}


@dataclass(frozen=True)
class Cascade(GradientEnsemble):
    """Our own ensemble: starts cheap, and goes on with an image only while a success is plausible."""

    name = "cascade"
    revision = 1

    def stages(self, goal: Goal) -> Stages:
        loss = "ce" if goal.tau else "margin"
        first = (yield self.stage(AnnealedRun, "short", steps=10, loss=loss, from_clean=True)).findings
        yield from AutoAttack(eps=self.eps, norm=self.norm).stages(goal) if first["steadiness"] < 0.5 else ()
