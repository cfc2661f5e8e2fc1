"""What counts as success, and how close a set of logits comes to it."""

from dataclasses import dataclass

import numpy as np
import torch

from sweep.engine.messages import Goal
from sweep.engine.rows import Rows
from sweep.kernels.margins import logit_margin
from sweep.kernels.transfer import beside


@dataclass
class Goals(Rows):
    """Scores are log-odds. They order images as the probability does, but never saturate or underflow."""

    pivot: np.ndarray  # the target, or the label when untargeted
    targeted: np.ndarray
    least_odds: np.ndarray  # tau as log-odds; minus infinity without one

    @classmethod
    def of(cls, goals: list[Goal]) -> "Goals":
        return cls(
            pivot=np.array([goal.label if goal.target is None else goal.target for goal in goals]),
            targeted=np.array([goal.target is not None for goal in goals]),
            least_odds=np.array([np.log(goal.tau / (1 - goal.tau)) if goal.tau else -np.inf for goal in goals]),
        )

    def score(self, logits: torch.Tensor) -> torch.Tensor:
        """Gives what an attack climbs. Without a tau its gradient is the cross-entropy's, times a positive factor."""
        pivot = beside(logits, self.pivot)
        odds = _log_odds(logits, pivot)
        score = torch.where(beside(logits, self.targeted), odds, -odds)
        # Untargeted with a tau, some one wrong class has to become confident: lowering the label is not enough.
        if (needs_a_rival := ~self.targeted & np.isfinite(self.least_odds)).any():
            rival = logits.scatter(1, pivot[:, None], -torch.inf).argmax(dim=1)
            score = torch.where(beside(logits, needs_a_rival), _log_odds(logits, rival), score)
        return score

    def assess(self, logits: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives each image's score (NaN if a logit is not finite), its margin, and whether it safely meets the goal."""
        # In float64, so that a float32 score does not depend on its place in the batch.
        logits = logits.double()
        lead, score, safety = self._lead(logits)[0], self.score(logits), logit_margin(logits)
        met = torch.minimum(lead, score - beside(logits, self.least_odds)) > safety
        found = torch.stack([torch.where(safety.isfinite(), score, torch.nan), lead, met]).float().cpu().numpy()
        any_wrong_class = ~self.targeted & np.isinf(self.least_odds)
        return found[0], np.where(any_wrong_class, found[1], found[0]), found[2] > 0

    def are_reached(self, logits: torch.Tensor) -> np.ndarray:
        """Gives the verdict on each image. A tie is no success.

        It asks at most half of the lead that `assess` does, so that rounding cannot take an attack's success away.
        """
        logits = logits.double()
        lead, compared = self._lead(logits)
        is_confident = self.score(logits) >= beside(logits, self.least_odds)
        return ((lead > logit_margin(compared) / 2) & is_confident).cpu().numpy()

    def _lead(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the wanted class's lead over its nearest rival, and those two logits."""
        pivot = beside(logits, self.pivot)[:, None]
        own, rival = logits.gather(1, pivot)[:, 0], logits.scatter(1, pivot, -torch.inf).amax(dim=1)
        return torch.where(beside(logits, self.targeted), own - rival, rival - own), torch.stack([own, rival], dim=1)


def _log_odds(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    others = logits.scatter(1, chosen[:, None], -torch.inf).logsumexp(dim=1)
    return logits.gather(1, chosen[:, None])[:, 0] - others
