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

    def ascent(self, logits: torch.Tensor) -> torch.Tensor:
        """What a white-box attack climbs. Its gradient is the cross-entropy's, up to a positive factor per image."""
        odds = _log_odds(logits, beside(logits, self.pivot))
        return torch.where(beside(logits, self.targeted), odds, -odds)

    def assess(self, logits: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each image's score (NaN if a logit is not finite), its margin, and whether it safely meets the goal."""
        # In float64, so that a float32 score does not depend on its place in the batch.
        logits = logits.double()
        pivot, targeted, least_odds = (beside(logits, array) for array in (self.pivot, self.targeted, self.least_odds))
        rival_logit, rival = logits.scatter(1, pivot[:, None], -torch.inf).max(dim=1)
        gap = logits.gather(1, pivot[:, None])[:, 0] - rival_logit
        lead = torch.where(targeted, gap, -gap)
        score = self.ascent(logits)
        # Untargeted with a tau, some one wrong class has to become confident: lowering the label is not enough.
        if (~self.targeted & np.isfinite(self.least_odds)).any():
            score = torch.where(targeted | least_odds.isinf(), score, _log_odds(logits, rival))
        safety = logit_margin(logits)
        met = torch.minimum(lead, score - least_odds) > safety
        found = torch.stack([torch.where(safety.isfinite(), score, torch.nan), lead, met]).float().cpu().numpy()
        any_wrong_class = ~self.targeted & np.isinf(self.least_odds)
        return found[0], np.where(any_wrong_class, found[1], found[0]), found[2] > 0


def _log_odds(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    others = logits.scatter(1, chosen[:, None], -torch.inf).logsumexp(dim=1)
    return logits.gather(1, chosen[:, None])[:, 0] - others
