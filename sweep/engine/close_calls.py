"""Which answers may come from reduced precision, and which must be taken again in float32.

Gradients lose nothing in reduced precision, but the logits that come with them are rough. So an image near its goal is
taken again, gradient and all. Scores are used only to screen: a candidate that is clearly worse than what its attack
already has needs no better answer, and any other is scored again. The attack then makes its float32 decisions.
"""

from dataclasses import dataclass

import numpy as np

from sweep.attacks.base import Ask
from sweep.attacks.goals import Assessment
from sweep.kernels.backends import Backend
from sweep.kernels.tensors import Rows

_ERRORS = 3  # A margin's error seldom passes so many times `Backend.error`.
WARM_UP_ROUNDS = 500  # Trying a second back end costs as much as dozens of queries, and seldom pays.
_MEMORY, _SPARE = 1 / 16, 0.1


@dataclass
class Care(Rows):
    """What decides each cell's precision. It depends on no other cell."""

    clear_share: np.ndarray  # of its recent candidates: those that reduced precision could have turned down

    def screens(self, reduced: Backend, exact: Backend) -> np.ndarray:
        """Says for which cells the float32 passes that screening saves are worth more than it costs."""
        return self.clear_share > reduced.seconds_per_image / exact.seconds_per_image + _SPARE

    def watch(self, cell: np.ndarray, is_clear: np.ndarray) -> None:
        counts, cleared = (np.bincount(cell, each, len(self.clear_share)) for each in (None, is_clear))
        self.clear_share += _MEMORY * (cleared / counts.clip(1) - self.clear_share) * (counts > 0)


def is_near_goal(found: Assessment, error: float) -> np.ndarray:
    """Says which images might be on the other side of their goal in float32. So might one that is not finite."""
    return ~(np.abs(found.past_goal) > _ERRORS * error * found.unit)


def is_clearly_useless(found: Assessment, ask: Ask, rows: np.ndarray, error: float) -> np.ndarray:
    """Says which of these rows of an ask miss both their goal and what they had to beat, whatever the error."""
    reach = _ERRORS * error * found.unit
    is_worse = found.score + reach < ask.each("least_score")[rows]
    return (is_worse | (found.margin + reach < ask.each("least_margin")[rows])) & (found.past_goal < -reach)
