"""The basic iterative method (Kurakin, Goodfellow and Bengio, 2016), as paper 1 ran it: every step, no early stop.

The result is the last iterate if that is a success once rounded, and otherwise the strongest success on the way.

Departures: the bound is rounded down to whole 8-bit levels, so that the saved image keeps it; and the loss is the
log-odds, whose gradient has the cross-entropy's sign but does not vanish on a confident model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.settings import BoundedSettings, eot_setting
from sweep.errors import InputError
from sweep.kernels.tensors import Rows, take
from sweep.settings import LARGEST_COUNT, check_pixel_distance, meant_level, setting


@dataclass(frozen=True)
class BimSettings(BoundedSettings):
    alpha: float = setting(None, "step size; by default eps/4, or eps/steps if that is larger")
    steps: int = setting(5, "gradient steps, all of which run", low=1, high=LARGEST_COUNT)
    eot: int = eot_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is None:
            self.fill("alpha", float(self.threat.radius[0]) / 255 / min(4, self.steps))
        self.check_alpha()

    def check_alpha(self) -> None:
        self.fill("alpha", meant_level(self.alpha))
        check_pixel_distance("alpha", self.alpha, whole_level=False)
        if round(self.alpha * self.steps * 255, 6) < 1:
            raise InputError(f"alpha: {self.steps} steps of {self.alpha:g} are too small to change an 8-bit image")

    @property
    def query_limit(self) -> None:
        return None

    @property
    def step_limit(self) -> int:
        return self.steps

    @property
    def query_bound(self) -> int:
        return self.steps


@dataclass
class BimState(Rows):
    """Each cell's iterate, and its step size in levels."""

    levels: torch.Tensor  # floats in 0..255
    step: np.ndarray
    is_whole: np.ndarray  # every iterate has 8 bits


class Bim(Attack[BimSettings, BimState]):
    """Basic iterative method: signed gradient steps within an L∞ bound."""

    name = "bim"
    revision = 2
    settings = BimSettings
    feedback = Feedback.GRADIENTS
    stops_at_goal = asks_8_bit_images = False

    def start(self, cells: Cells, settings: Sequence[BimSettings]) -> BimState:
        step = np.array([each.alpha * 255 for each in settings], dtype=np.float32)
        return BimState(cells.clean.float(), step, (step % 1 == 0) & ~cells.threat.is_l2)

    def ask(self, cells: Cells, state: BimState) -> Ask:
        return Ask(np.arange(len(cells)), lambda rows: take(state.levels, rows).div_(255))

    def tell(self, cells: Cells, state: BimState, ask: Ask, answers: Answers) -> bool:
        assert answers.gradient is not None
        state.levels = cells.threat.step(state.levels, answers.gradient, cells.clean, state.step)
        return True

    def iterate(self, state: BimState, rows: np.ndarray) -> torch.Tensor:
        return take(state.levels, rows)

    def stays_on_levels(self, state: BimState) -> np.ndarray:
        return state.is_whole
