"""Projected gradient descent (Madry et al., 2018): BIM from a uniformly random 8-bit image within the bound."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.attacks.base import Cells
from sweep.attacks.bim import Bim, BimSettings, BimState
from sweep.settings import LARGEST_COUNT, setting


@dataclass(frozen=True)
class PgdSettings(BimSettings):
    steps: int = setting(10, "gradient steps, all of which run", low=1, high=LARGEST_COUNT)


class Pgd(Bim):
    """Projected gradient descent: BIM from a random start."""

    name = "pgd"
    revision = 2
    settings = PgdSettings

    def start(self, cells: Cells, settings: Sequence[BimSettings]) -> BimState:
        state = super().start(cells, settings)
        state.levels = cells.threat.random_start(cells.clean, cells.draws().bits("start"))
        return state
