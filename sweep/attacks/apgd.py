"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, whose step is halved whenever an image stops gaining.

Departures: a cell leaves at its first 8-bit success; and `ce` climbs the log-odds, which has the cross-entropy's
direction and order but does not vanish on a confident model.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.ensemble import Ensemble, Stage, Stages
from sweep.attacks.goals import NO_RIVAL, Goal, cross_entropy, dlr, margin
from sweep.attacks.settings import NormSettings, eot_setting
from sweep.kernels.tensors import Rows, per_image, put, take, to_device, view_rows
from sweep.settings import setting

LOSSES = {"ce": cross_entropy, "dlr": dlr, "margin": margin}
MOST_RIVALS = 9
_LOSS_TABLE = np.array([*LOSSES.values()])
_MOMENTUM, _RISING_SHARE = 0.25, 0.75

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSettings(NormSettings):
    """The settings of one gradient run, as a stage of an ensemble. With no steps, it only classifies its start."""

    steps: int = 100
    loss: str = "ce"
    rival: int = NO_RIVAL
    from_clean: bool = False
    eot: int = eot_setting()

    @property
    def query_limit(self) -> None:
        return None

    @property
    def step_limit(self) -> int:
        """The start is scored too."""
        return self.steps + 1

    @property
    def query_bound(self) -> int:
        return self.steps + 1


@dataclass
class RunState(Rows):
    """What every gradient run keeps of a cell."""

    x: torch.Tensor  # in levels
    loss: np.ndarray  # a position in LOSSES
    rival: np.ndarray
    steps: np.ndarray
    first_loss: np.ndarray
    best_loss: np.ndarray
    best_margin: np.ndarray
    rivals: np.ndarray  # the wrong classes with the highest logits at the start, then NO_RIVAL

    @classmethod
    def open(cls, cells: Cells, settings: Sequence[RunSettings]) -> "RunState":
        """It starts at the stage's own image, or at the clean one, or at random."""
        assert cells.start is not None and cells.has_start is not None
        x = cells.start.float()
        if len(rows := np.flatnonzero(~cells.has_start & [not each.from_clean for each in settings])):
            x[to_device(x, rows)] = cells.threat.take(rows).random_start(
                take(cells.clean, rows), cells.draws().bits("start")[rows]
            )
        columns = np.array([([*LOSSES].index(each.loss), each.rival, each.steps) for each in settings]).T.copy()
        losses = np.full((3, len(cells)), -np.inf, dtype=np.float32)
        return cls(
            x,
            columns[0],
            columns[1],
            columns[2],
            losses[0],
            losses[1],
            losses[2],
            np.full((len(cells), MOST_RIVALS), NO_RIVAL),
        )

    def ask(self) -> Ask:
        everyone = np.arange(len(self.loss))
        return Ask(everyone, lambda rows: view_rows(self.x, rows) / 255, loss=_LOSS_TABLE[self.loss], rival=self.rival)

    def record(self, cells: Cells, answers: Answers) -> np.ndarray:
        """Takes note of a round's answers, and gives the cells whose loss is their highest yet."""
        assert answers.loss is not None and answers.logits is not None and answers.margin is not None
        if len(new := np.flatnonzero(cells.rounds == 0)):
            logits = take(answers.logits, new).scatter_(
                1, to_device(answers.logits, cells.goals.own_class[new, None]), -torch.inf
            )
            count = min(MOST_RIVALS, logits.shape[1] - 1)
            self.rivals[new, :count] = logits.topk(count, dim=1).indices.cpu().numpy()
            self.first_loss[new] = answers.loss[new]
        improved = np.flatnonzero(answers.loss > self.best_loss)
        self.best_loss[improved], self.best_margin = answers.loss[improved], np.fmax(self.best_margin, answers.margin)
        return improved

    def findings(self, row: int) -> dict[str, np.ndarray]:
        names = "first_loss", "best_loss", "best_margin"
        return {name: getattr(self, name)[row].copy() for name in names} | {
            "rivals": self.rivals[row][self.rivals[row] != NO_RIVAL]
        }


@dataclass
class ApgdState(Rows):
    """Each cell's iterate and the one before, its best point, and its progress since the last checkpoint."""

    run: RunState
    previous: torch.Tensor
    best: torch.Tensor
    best_gradient: torch.Tensor
    eta: np.ndarray
    last_loss: np.ndarray
    rises: np.ndarray
    window: np.ndarray
    checkpoint: np.ndarray
    loss_at_checkpoint: np.ndarray
    was_halved: np.ndarray


class ApgdRun(Attack[RunSettings, ApgdState]):
    """One run of Auto-PGD, on one loss."""

    settings = RunSettings
    feedback = Feedback.GRADIENTS
    asks_8_bit_images, takes_a_start = False, True

    def start(self, cells: Cells, settings: Sequence[RunSettings]) -> ApgdState:
        run, count = RunState.open(cells, settings), len(cells)
        window = np.maximum(run.steps * 22 // 100, 1)
        images = run.x.clone(), run.x.clone(), torch.zeros_like(run.x)
        progress = np.zeros(count), np.zeros(count, dtype=np.int64), window, window.copy(), np.zeros(count)
        return ApgdState(run, *images, 2 * cells.threat.radius, *progress, np.ones(count, dtype=bool))

    def ask(self, cells: Cells, state: ApgdState) -> Ask:
        return state.run.ask()

    def tell(self, cells: Cells, state: ApgdState, ask: Ask, answers: Answers) -> bool:
        assert answers.gradient is not None and answers.loss is not None
        run, gradient, has_stepped = state.run, answers.gradient, cells.rounds > 0
        improved = run.record(cells, answers)
        for best, current in ((state.best, run.x), (state.best_gradient, gradient)):
            put(best, improved, take(current, improved))
        state.rises += has_stepped & (answers.loss > state.last_loss)
        state.last_loss = np.where(has_stepped, answers.loss, 0.0)

        is_due = cells.rounds == state.checkpoint
        is_level = ~state.was_halved & (run.best_loss <= state.loss_at_checkpoint)
        if len(stalled := np.flatnonzero(is_due & ((state.rises <= _RISING_SHARE * state.window) | is_level))):
            state.eta[stalled] /= 2
            for best, current in ((state.best, run.x), (state.best_gradient, gradient)):
                put(current, stalled, take(best, stalled))
        state.was_halved[is_due], state.rises[is_due], state.loss_at_checkpoint[is_due] = (
            False,
            0,
            run.best_loss[is_due],
        )
        state.was_halved[stalled] = True
        shorter = np.maximum(state.window - np.maximum(run.steps * 3 // 100, 1), np.maximum(run.steps * 6 // 100, 1))
        state.window = np.where(is_due, shorter, state.window)
        state.checkpoint += is_due * state.window

        # x + 0.75 (z - x) + 0.25 (x - previous), where z is the plain step; the first step is z itself.
        z, momentum = (
            cells.threat.step(run.x, gradient, cells.clean, state.eta),
            per_image(run.x, _MOMENTUM * has_stepped),
        )
        z.addcmul_(torch.sub(run.x, state.previous, out=state.previous).add_(run.x).sub_(z), momentum)
        state.previous, run.x = run.x, cells.threat.project(z, cells.clean)
        return True

    def findings(self, state: ApgdState, row: int) -> dict[str, np.ndarray]:
        return state.run.findings(row)


@dataclass(frozen=True)
class GradientEnsemble(NormSettings, Ensemble):
    """An ensemble of gradient runs, in either norm."""

    eot: int = eot_setting()

    def stage(self, attack: type[Attack], name: str, start: np.ndarray | None = None, **settings: object) -> Stage:
        return Stage(attack, RunSettings(eps=self.eps, norm=self.norm, eot=self.eot, **settings), start, name)  # type: ignore[arg-type]

    def rivals(self, goal: Goal) -> Stages:
        """Classifies the clean image, and gives the wrong classes from the likeliest down."""
        found = yield self.stage(ApgdRun, "clean", steps=0, from_clean=True)
        return found.findings["rivals"].tolist()


def usable_loss(loss: str, goal: Goal, rivals: list[int]) -> str:
    """Gives the loss to climb in place of one that the goal or the model rules out."""
    if goal.tau:
        return "ce"
    if loss == "dlr" and len(rivals) < 3:
        log.warning("the DLR loss needs four classes, so the margin is used in its place")
        return "margin"
    return loss


@dataclass(frozen=True)
class Apgd(GradientEnsemble):
    """Auto-PGD: gradient steps that choose their own size, within an L∞ or L2 bound."""

    name = "apgd"
    revision = 1

    loss: Literal["ce", "dlr", "margin"] = setting("ce", "what it climbs; with a tau, always ce")
    steps: int = setting(100, "gradient steps in each run", low=1, high=10**6)
    restarts: int = setting(1, "runs from random starts", low=1, high=10**4)
    targets: int = setting(
        0, "untargeted: aim in turn at so many of the likeliest wrong classes", low=0, high=MOST_RIVALS
    )

    def stages(self, goal: Goal) -> Stages:
        rivals = (yield from self.rivals(goal)) if self.targets or self.loss == "dlr" else []
        aims = rivals[: self.targets] if self.targets and goal.target is None and not goal.tau else [NO_RIVAL]
        loss = usable_loss(self.loss, goal, rivals)
        for rival in aims * self.restarts:
            yield self.stage(ApgdRun, "apgd", steps=self.steps, loss=loss, rival=rival)

    @property
    def query_bound(self) -> int:
        return min(self.max_queries or 10**18, 1 + (self.steps + 1) * self.restarts * max(1, self.targets))
