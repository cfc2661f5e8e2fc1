"""Projected gradient descent (Madry et al., 2018): BIM from a random image within the bound, in L∞ or L2."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.attacks.base import Cells
from sweep.attacks.bim import Bim, BimSettings, BimState
from sweep.attacks.settings import NormSettings
from sweep.errors import InputError
from sweep.settings import LARGEST_COUNT, setting


@dataclass(frozen=True)
class PgdSettings(NormSettings, BimSettings):
    steps: int = setting(10, "gradient steps, all of which run", low=1, high=LARGEST_COUNT)

    def check_alpha(self) -> None:
        if self.norm == "linf":
            super().check_alpha()
        elif self.alpha <= 0:
            raise InputError("alpha: must be above 0")


class Pgd(Bim):
    """Projected gradient descent: BIM from a random start."""

    name = "pgd"
    revision = 2
    settings = PgdSettings

    def start(self, cells: Cells, settings: Sequence[BimSettings]) -> BimState:
        state = super().start(cells, settings)
        state.levels = cells.threat.random_start(cells.clean, cells.draws().bits("start"))
        return state
