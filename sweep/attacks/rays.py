"""RayS (Chen and Gu, 2020): on labels alone, a search over the sign of each value, in ever smaller blocks.

It keeps a direction d and the least radius r at which clip(x + r·d) is adversarial. A block of d is flipped, and the
flip is kept if the image stays adversarial at a smaller radius. Nothing is random.

Departures: a bisection that could end within the bound first asks at the bound itself, where the image has 8 bits; and
a targeted run starts from the direction to an image of the target, which the paper leaves open.
"""

import math
from dataclasses import dataclass

import torch

from sweep.attacks.base import Feedback
from sweep.attacks.generators import Cell, Checkpoint, GeneratorAttack, Query, Saved, Steps
from sweep.attacks.settings import BoundedSettings, eps_setting


@dataclass(frozen=True)
class Rays(GeneratorAttack, BoundedSettings):
    """RayS: on labels alone, searches the corners of an L∞ ball in ever smaller blocks."""

    name = "rays"
    revision = 1
    feedback = Feedback.LABELS
    default_max_queries = 10_000

    eps: float = eps_setting(0.05)

    def run(self, cell: Cell, saved: Saved) -> Steps:
        size = cell.clean.numel()
        if not saved:
            saved.d = torch.ones_like(cell.clean) if cell.start is None else cell.start - cell.clean
            saved.r, saved.level, saved.block = (yield from self.radius(cell, saved.d, math.inf)), 0, 0
        while True:
            yield Checkpoint(saved)
            length, d = math.ceil(size / 2**saved.level), saved.d.clone()
            block = d.view(-1)[saved.block * length : (saved.block + 1) * length]
            block.copy_(1 - 2 * (block > 0).float())
            if (r := (yield from self.radius(cell, d, saved.r))) < saved.r:
                saved.d, saved.r = d, r
            saved.block += 1
            if saved.block * length >= size:
                saved.level, saved.block = 0 if length == 1 else saved.level + 1, 0
            cell.end_iteration()

    def radius(self, cell: Cell, d: torch.Tensor, best: float) -> Steps:
        """Gives the least adversarial radius along d, or infinity if d fails at the best radius so far."""
        low, high, bound = 0.0, min(best, 1.0), self.bound / 255
        if not (yield Query(cell.image(d.clamp(-high, high)))).met:
            return math.inf
        while high - low > 1e-3 / math.sqrt(d.numel()):
            middle = max((low + high) / 2, bound) if low < bound < high else (low + high) / 2
            if (yield Query(cell.image(d.clamp(-middle, middle)))).met:
                high = middle
            else:
                low = middle
        return high

    def queries_in(self, iterations: int) -> int:
        return 30 * (iterations + 1)
