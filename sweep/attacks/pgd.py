"""Projected gradient descent (Madry et al., 2018): BIM from a uniformly random point within the bound."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.attacks.base import Cells
from sweep.attacks.bim import Bim, BimSettings, Iterates
from sweep.kernels.transfer import beside
from sweep.settings import LARGEST_COUNT, setting


@dataclass(frozen=True)
class PgdSettings(BimSettings):
    steps: int = setting(10, "gradient steps, all of which run", low=1, high=LARGEST_COUNT)


class Pgd(Bim):
    """Projected gradient descent: BIM from a random start."""

    name = "pgd"
    revision = 1
    settings = PgdSettings

    def start(self, cells: Cells, settings: Sequence[BimSettings]) -> Iterates:
        state = super().start(cells, settings)
        noise = cells.draws().uniform_like("start", state.levels) * 2 - 1
        state.levels.add_(noise * beside(noise, cells.bound).view(-1, 1, 1, 1)).clamp_(0, 255)
        return state
