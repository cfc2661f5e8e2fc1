"""What counts as success, and the losses that say how near a set of logits comes to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.kernels.margins import logit_margin
from sweep.kernels.tensors import Rows, to_device

NO_RIVAL = -1


@dataclass(frozen=True)
class Goal:
    """What an attack on one image must reach: the target or else any wrong class, with a confidence of `tau`."""

    label: int
    target: int | None = None
    tau: float | None = None

    def met_by(self, predicted: int, confidence: float) -> bool:
        right_class = predicted != self.label if self.target is None else predicted == self.target
        return right_class and confidence >= (self.tau or 0)


@dataclass
class Assessment(Rows):
    """How near each image's logits come to its goal."""

    score: np.ndarray  # the log-odds of the goal, or NaN if a logit is not finite
    margin: np.ndarray  # the best wrong logit's lead if any wrong class will do, and else the score
    past_goal: np.ndarray  # by how much the goal is safely met; negative if it is not
    unit: np.ndarray  # its `logit_margin`

    @property
    def met(self) -> np.ndarray:
        return self.past_goal > 0


@dataclass
class Goals(Rows):
    """The goals of a batch of images."""

    own_class: np.ndarray  # the target, which must win; or, untargeted, the label, which must lose
    targeted: np.ndarray
    least_odds: np.ndarray  # tau as log-odds; minus infinity without one
    rival: np.ndarray  # the class that a loss compares with, or NO_RIVAL for the strongest

    @classmethod
    def of(cls, goals: Sequence[Goal]) -> "Goals":
        return cls(
            own_class=np.array([goal.label if goal.target is None else goal.target for goal in goals]),
            targeted=np.array([goal.target is not None for goal in goals]),
            least_odds=np.array([np.log(goal.tau / (1 - goal.tau)) if goal.tau else -np.inf for goal in goals]),
            rival=np.full(len(goals), NO_RIVAL),
        )

    def assess(self, logits: torch.Tensor) -> Assessment:
        # In float64, so that a float32 score does not depend on its place in the batch.
        logits = logits.double()
        found = torch.stack([log_odds(logits, self), _lead(logits, self)[0], logit_margin(logits)])
        score, lead, safety = found.cpu().numpy()
        with np.errstate(invalid="ignore"):
            past_goal = np.minimum(lead, score - self.least_odds) - safety
        score = np.where(np.isfinite(safety), score, np.nan).astype(np.float32)
        any_wrong_class = ~self.targeted & np.isinf(self.least_odds)
        return Assessment(score, np.where(any_wrong_class, lead.astype(np.float32), score), past_goal, safety)

    def are_reached(self, logits: torch.Tensor) -> np.ndarray:
        """Gives the verdict on each image. A tie is no success.

        It asks at most half of the lead that `assess` does, so that rounding cannot take an attack's success away.
        """
        lead, *compared = _lead(logits.double(), self)
        is_confident = log_odds(logits.double(), self) >= to_device(logits, self.least_odds)
        return ((lead > logit_margin(torch.stack(compared, dim=1)) / 2) & is_confident).cpu().numpy()


Loss = Callable[[torch.Tensor, Goals], torch.Tensor]  # from [N, classes] to one value an image, higher nearer the goal


def log_odds(logits: torch.Tensor, goals: Goals) -> torch.Tensor:
    """The default loss. It orders images as the probability does, but never saturates or underflows."""
    own = to_device(logits, goals.own_class)
    score = _signed(_log_odds_of(logits, own), goals)
    # Untargeted with a tau, some one wrong class has to become confident: lowering the label is not enough.
    if (needs_a_rival := ~goals.targeted & np.isfinite(goals.least_odds)).any():
        rival = logits.scatter(1, own[:, None], -torch.inf).argmax(dim=1)
        score = torch.where(to_device(logits, needs_a_rival), _log_odds_of(logits, rival), score)
    return score


def cross_entropy(logits: torch.Tensor, goals: Goals) -> torch.Tensor:
    """The log-odds of the goal or, where one is named, of the rival. Each orders images as the cross-entropy does."""
    if not (is_named := goals.rival != NO_RIVAL).any():
        return log_odds(logits, goals)
    of_rival = _log_odds_of(logits, to_device(logits, goals.rival.clip(0)))
    return torch.where(to_device(logits, is_named), of_rival, log_odds(logits, goals))


def margin(logits: torch.Tensor, goals: Goals) -> torch.Tensor:
    """The loss of Carlini and Wagner: the rival's logit less the label's, or the target's less the rival's."""
    return _lead(logits, goals, goals.rival)[0]


def dlr(logits: torch.Tensor, goals: Goals) -> torch.Tensor:
    """The difference of logits ratio of Croce and Hein: the margin, over the spread of the top four logits."""
    top = logits.topk(4, dim=1).values
    lower = torch.where(to_device(logits, goals.rival == NO_RIVAL), top[:, 2], (top[:, 2] + top[:, 3]) / 2)
    return margin(logits, goals) / (top[:, 0] - lower + 1e-12)


def _lead(logits: torch.Tensor, goals: Goals, rival: np.ndarray | None = None) -> tuple[torch.Tensor, ...]:
    """Gives the wanted class's lead, and the two logits that it is the difference of."""
    place = to_device(logits, goals.own_class)[:, None]
    own, other = logits.gather(1, place)[:, 0], logits.scatter(1, place, -torch.inf).amax(dim=1)
    if rival is not None and (rival != NO_RIVAL).any():
        named = logits.gather(1, to_device(logits, rival.clip(0))[:, None])[:, 0]
        other = torch.where(to_device(logits, rival != NO_RIVAL), named, other)
    return _signed(own - other, goals), own, other


def _signed(values: torch.Tensor, goals: Goals) -> torch.Tensor:
    """What speaks for a target is progress, and what speaks for the label is the opposite."""
    return values * to_device(values, 2 * goals.targeted.astype(np.int8) - 1)


def _log_odds_of(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    others = logits.scatter(1, chosen[:, None], -torch.inf).logsumexp(dim=1)
    return logits.gather(1, chosen[:, None])[:, 0] - others
