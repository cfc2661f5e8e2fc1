"""Revisions of the engine that changed the results of some cells only. They enter those cells' ids and no others."""

from collections.abc import Sequence

from sweep.attacks.base import Feedback
from sweep.job.job import AttackChoice
from sweep.planning.subjects import Subject

UNTRACED = "untraced"


def engine_revisions(choice: AttackChoice, attacked: Subject, surrogates: Sequence[Subject]) -> list[str]:
    """Names the revisions that bear on one attack against one model."""
    is_white_box = choice.attack.feedback is Feedback.GRADIENTS
    differentiated = [each.model.card.hazards for each in (*surrogates, *[attacked] * is_white_box)]
    bears = {
        # A trace keeps one side of a branch, and drops a custom backward pass.
        UNTRACED: attacked.model.card.hazards.branches or any(h.branches or h.own_backward for h in differentiated),
        "climbs a rival": bool(differentiated) and choice.target is None and choice.tau is not None,
    }
    return [name for name, applies in bears.items() if applies]
