"""The standard AutoAttack (Croce and Hein, 2020), with its published settings."""

from dataclasses import dataclass

from sweep.attacks.apgd import MOST_RIVALS, ApgdRun, GradientEnsemble, usable_loss
from sweep.attacks.ensemble import Stage, Stages
from sweep.attacks.fab import Fab
from sweep.attacks.goals import NO_RIVAL, Goal
from sweep.attacks.square import Square, SquareSettings

_STEPS, SQUARE_QUERIES = 100, 5000


def square_stage(ensemble: GradientEnsemble, queries: int, area: float = 0.8) -> Stage:
    """Gives the square attack as AutoAttack runs it: from large squares, on the schedule of 10,000 queries."""
    settings = SquareSettings(eps=ensemble.eps, norm=ensemble.norm, max_queries=queries, area=area, schedule=10_000)
    return Stage(Square, settings)


@dataclass(frozen=True)
class AutoAttack(GradientEnsemble):
    """AutoAttack: APGD on the cross-entropy, APGD and FAB toward nine classes, and the square attack, in turn."""

    name = "autoattack"
    revision = 1

    def stages(self, goal: Goal) -> Stages:
        yield self.stage(ApgdRun, "apgd-ce", steps=_STEPS)
        yield from self.targeted_runs(goal)
        yield square_stage(self, SQUARE_QUERIES)

    def targeted_runs(self, goal: Goal) -> Stages:
        """Runs APGD and FAB toward each class, and gives the highest margin that APGD reached toward each."""
        rivals, reached = (yield from self.rivals(goal)), {}
        loss = usable_loss("dlr", goal, rivals)
        for rival in rivals if goal.target is None and not goal.tau else [NO_RIVAL]:
            found = (yield self.stage(ApgdRun, "apgd-t", steps=_STEPS, loss=loss, rival=rival)).findings
            reached[rival] = float(found["best_margin"])
        yield from Fab(eps=self.eps, norm=self.norm, eot=self.eot).toward(goal, rivals)
        return reached

    @property
    def query_bound(self) -> int:
        return min(self.max_queries or 10**18, 1 + (_STEPS + 1) * (1 + 4 * MOST_RIVALS) + SQUARE_QUERIES)
