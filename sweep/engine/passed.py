"""The successes that an attack such as PGD passes on its way, which its later steps may lose again.

Its iterates can lie between the 8-bit levels, and only a rounded one counts. So until a cell has a success, each
iterate that rounding could carry across the boundary is classified again, rounded. After that, checking every stronger
iterate would be wasted, since the last one nearly always wins: the strongest is kept, and checked only if needed.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Cells
from sweep.attacks.goals import Goals
from sweep.engine.ledger import Ledger
from sweep.engine.oracle import Oracle
from sweep.kernels.tensors import Rows, put, take

_NEARLY_INSIDE = 1.05  # times the bound


@dataclass
class PassedSuccesses(Rows):
    """Each cell's strongest iterate that met the goal before rounding. The ledger has the strongest known success."""

    image: torch.Tensor  # uint8
    score: np.ndarray
    ends_at_iterate: np.ndarray

    @classmethod
    def open(cls, cells: Cells, ends_at_iterate: bool) -> "PassedSuccesses":
        return cls(
            cells.clean.clone(), np.full(len(cells), -np.inf, dtype=np.float32), np.full(len(cells), ends_at_iterate)
        )

    def keep(
        self,
        cells: Cells,
        ledger: Ledger,
        ask: Ask,
        answers: Answers,
        is_whole: np.ndarray,
        oracle: Oracle,
        strays: bool,
    ) -> None:
        """Records the successes among the images of one ask. `is_whole` marks the cells whose images have 8 bits."""
        assert answers.score is not None
        score, met = answers.score.copy(), answers.met.copy()
        rows = np.flatnonzero(np.isfinite(score) & ~is_whole[ask.owner])
        met[rows] = False
        if strays and len(rows):
            threat = cells.threat.take(ask.owner[rows])
            reach = threat.distance(ask.images(rows).mul(255).sub_(take(cells.clean, ask.owner[rows]))) / threat.radius
            # A success just outside the ball may well survive being projected onto it.
            score[rows[reach > 1 + 1e-4]], rows = -np.inf, rows[reach <= _NEARLY_INSIDE]
        is_new = ~ledger.best_met[ask.owner[rows]]
        # An attack that stops at the goal goes on until a float success survives rounding.
        if len(rows := rows[answers.met[rows] | (is_new & self.ends_at_iterate[ask.owner[rows]])]):
            cell, levels = ask.owner[rows], ask.images(rows) * 255
            rounded = cells.threat.take(cell).round(levels, take(cells.clean, cell))
            if len(stronger := np.flatnonzero(answers.met[rows] & (score[rows] > self.score[cell]))):
                stronger = stronger[np.argsort(-score[rows[stronger]], kind="stable")]
                stronger = stronger[np.unique(cell[stronger], return_index=True)[1]]
                put(self.image, cell[stronger], take(rounded, stronger))
                self.score[cell[stronger]] = score[rows[stronger]]
            met[rows] = answers.met[rows] & (
                is_same := (levels - rounded).flatten(1).abs().amax(dim=1).cpu().numpy() < 1e-3
            )
            is_due = ~ledger.best_met[cell] & ~is_same
            if is_due.any() and answers.gradient is not None and not oracle.is_defended:
                is_due &= _is_within_reach(answers.take(rows), levels - rounded, cells.goals.take(cell))
            if len(due := np.flatnonzero(is_due)):
                images = take(rounded, due).div_(255)
                found, held = oracle.check(images, cells.goals.take(cell[due]), oracle.keys(ask, cells)[rows[due]])
                ledger.keep_highest(Ask(cell[due], partial(take, images)), np.where(held, found, -np.inf), held)
        ledger.keep_highest(ask, score, met)

    def spares(self, ledger: Ledger, rows: np.ndarray) -> list[list[np.ndarray]]:
        """Gives each cell's images to try, the strongest first, if its last iterate is no success."""
        is_stronger = self.score > np.where(ledger.best_met, ledger.best_score, -np.inf)
        spares: list[list[np.ndarray]] = [[] for _ in rows]
        for images, has_one in ((self.image, is_stronger[rows]), (ledger.best, ledger.best_met[rows])):
            for at, image in zip(np.flatnonzero(has_one), take(images, rows[has_one]).cpu().numpy(), strict=True):
                spares[at].append(image)
        return spares


def _is_within_reach(answers: Answers, rounding: torch.Tensor, goals: Goals) -> np.ndarray:
    """Says, to first order, whether the goal is met if rounding moves every value the right way."""
    assert answers.gradient is not None and answers.margin is not None
    reach = (answers.gradient * rounding).abs_().flatten(1).sum(dim=1).cpu().numpy() / 255
    # Without a tau, a target can come first at any log-odds.
    needed = np.where(goals.targeted | np.isfinite(goals.least_odds), goals.least_odds, 0)
    return answers.margin + reach > needed
