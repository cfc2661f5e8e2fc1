"""Everything that users' own attacks, defenses and probes are made from."""

# ruff: noqa: F401
from sweep.attacks import ATTACKS
from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback, FloatAttack, Stop
from sweep.attacks.ensemble import Ensemble, Stage, StageResult
from sweep.attacks.generators import Cell, Checkpoint, GeneratorAttack, Query, Saved
from sweep.attacks.goals import Goal, Goals, cross_entropy, dlr, log_odds, margin
from sweep.attacks.label_only import LabelOnlyAttack, bisect, find_start
from sweep.attacks.settings import AttackSettings, BlackBoxSettings, BoundedSettings, NormSettings
from sweep.attacks.simple import Answer, SimpleAttack
from sweep.attacks.threat import Threat
from sweep.defenses.base import Defense
from sweep.defenses.randomised import RandomDefense
from sweep.kernels.noise import random_normal, random_signs, random_uniform
from sweep.kernels.tensors import Rows, per_image, take, to_device
from sweep.probes.simple import SimpleProbe
from sweep.settings import setting

__all__ = [name for name in dir() if not name.startswith("_")]
