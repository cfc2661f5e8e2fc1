"""The cascade: our own ensemble, which spends effort on an image only while that can change its answer.

docs/attacks.md says how it decides, and on which models it has been compared with AutoAttack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.apgd import ApgdRun, GradientEnsemble, RunSettings, RunState
from sweep.attacks.autoattack import SQUARE_QUERIES, AutoAttack, square_stage
from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.ensemble import Stage, Stages
from sweep.attacks.goals import Goal
from sweep.kernels.tensors import Rows, take, to_device

_MOMENTUM = 0.75
_SHORT_STEPS, _LONG_STEPS, _LONG_RUNS, _RESTARTS, _PROBE_QUERIES = 10, 100, 3, 10, 10
# Gradients are trusted if the first and last have such a cosine, and they gain so many times what random squares do.
_TRUSTED = (0.6, 1), (0.5, 2.5), (-1, 10)
# A stage runs if the margin still to go is less than so many times the margin gained.
_WORTH_RIVALS, _WORTH_A_LONG_RUN, _WORTH_EVERYTHING = 1.5, 0.5, 2
_WORTH_A_RESTART = 0.12  # times what is worth a long run
_TOO_FAR = 3.5  # a class's distance at the clean image, in the largest gains toward any class
_FLAT = 0.01  # a gain below this share of the margin says nothing of how far a success is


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
    revision = 2

    def stages(self, goal: Goal) -> Stages:
        if goal.target is not None or goal.tau:
            # With one class to reach there is nothing to choose between, and little to save.
            yield self._run("short", _SHORT_STEPS, loss="ce", from_clean=True)
            yield from self._autoattack.stages(goal)
            return
        first = (yield self._run("short", _SHORT_STEPS, from_clean=True)).findings
        clean, best = float(first["first_loss"]), float(first["best_margin"])
        by_chance = float((yield square_stage(self, _PROBE_QUERIES)).findings["best_margin"])
        gained, gained_by_chance = best - clean, by_chance - clean
        if not any(
            first["steadiness"] >= cosine and gained > times * max(gained_by_chance, 0) for cosine, times in _TRUSTED
        ):
            yield from self._distrusting_gradients(goal, clean, max(best, by_chance))
        elif -best < _WORTH_RIVALS * gained:
            yield from self._toward_rivals(first["rivals"].tolist(), clean, float(first["steadiness"]))

    def _toward_rivals(self, rivals: list[int], clean: float, steadiness: float) -> Stages:
        """Makes a short run toward each class, and longer ones toward those that come near. `clean` is the margin."""
        reached, most_gained = {}, 0.0
        for rival in rivals:
            found = (yield self._run("rivals", _SHORT_STEPS, rival=rival, from_clean=True)).findings
            reached[rival] = float(found["best_loss"])
            most_gained = max(most_gained, reached[rival] - float(found["first_loss"]))
            if len(reached) >= _LONG_RUNS and -found["first_loss"] > _TOO_FAR * most_gained:
                break
        # A long run gains more over a short one where the gradient turns more.
        gained, hope = max(reached.values()) - clean, min(_WORTH_A_LONG_RUN, 0.8 * (1 - steadiness) + 0.08)
        for rival in sorted(reached, key=reached.__getitem__, reverse=True)[:_LONG_RUNS]:
            if -reached[rival] >= hope * gained:
                return
            best = float((yield self._run("long", _LONG_STEPS, rival=rival, from_clean=True)).findings["best_loss"])
            yield from self._restarts(rival, best, hope * gained)

    def _restarts(self, rival: int, best: float, reach: float) -> Stages:
        """Tries a near miss again from random starts, since runs end on different peaks.

        `best` is the highest margin so far, and `reach` is what a long run might gain.
        """
        for number in range(1, _RESTARTS + 1):
            if -best < _WORTH_A_RESTART / number * reach:
                kind = ApgdRun if number % 2 else AnnealedRun
                restart = yield self.stage(kind, "restart", steps=_LONG_STEPS, loss="margin", rival=rival)
                best = max(best, float(restart.findings["best_loss"]))

    def _distrusting_gradients(self, goal: Goal, clean: float, best: float) -> Stages:
        """Runs AutoAttack, with its whole random search before its targeted runs, since that needs no gradient."""
        for stage in (self.stage(ApgdRun, "apgd-ce", steps=_LONG_STEPS), square_stage(self, SQUARE_QUERIES)):
            best = max(best, float((yield stage).findings["best_margin"]))
        gained = best - clean
        if gained <= -_FLAT * clean or -best < _WORTH_EVERYTHING * gained:
            reached = yield from self._autoattack.targeted_runs(goal)
            rival = max(reached, key=reached.__getitem__)
            yield from self._restarts(rival, reached[rival], _WORTH_A_LONG_RUN * (reached[rival] - clean))

    def _run(self, name: str, steps: int, loss: str = "margin", **settings: object) -> Stage:
        return self.stage(AnnealedRun, name, None, steps=steps, loss=loss, **settings)

    @property
    def _autoattack(self) -> AutoAttack:
        return AutoAttack(eps=self.eps, norm=self.norm, eot=self.eot)

    @property
    def query_bound(self) -> int:
        everything = _SHORT_STEPS + 1 + _PROBE_QUERIES + AutoAttack().query_bound + _RESTARTS * (_LONG_STEPS + 1)
        return min(self.max_queries or everything, everything)
