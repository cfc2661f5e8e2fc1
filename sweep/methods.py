"""What users' own attacks, defenses and probes are made from."""

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback, FloatAttack
from sweep.attacks.limits import BlackBoxSettings, BoundedSettings
from sweep.attacks.simple import Answer, SimpleAttack
from sweep.attacks.walk import LabelOnlyAttack
from sweep.defenses.base import Defense
from sweep.engine.rows import Rows
from sweep.kernels.transfer import beside, per_image, take
from sweep.probes.simple import SimpleProbe
from sweep.settings import setting

__all__ = [
    "Answer",
    "Answers",
    "Ask",
    "Attack",
    "BlackBoxSettings",
    "BoundedSettings",
    "Cells",
    "Defense",
    "Feedback",
    "FloatAttack",
    "LabelOnlyAttack",
    "Rows",
    "SimpleAttack",
    "SimpleProbe",
    "beside",
    "per_image",
    "setting",
    "take",
]
