"""The L∞ square attack (Andriushchenko, Croce, Flammarion and Hein, 2020), as its authors' code runs it.

It starts from vertical stripes. An iteration paints a random square with one of ±eps per channel, and keeps it if the
score rises. The squares shrink on a schedule that follows the budget.

Departures: a square can touch the last row and column, which the authors' leaves out; and eps is whole 8-bit levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, AttackKind, Cells, Feedback
from sweep.attacks.settings import BlackBoxSettings, NormSettings
from sweep.kernels.tensors import Rows, put, take, to_device, view_rows
from sweep.settings import setting

# A square's area halves at each of these shares of the schedule.
_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000


@dataclass(frozen=True)
class SquareSettings(BlackBoxSettings, NormSettings):
    default_max_queries, default_eps = 10_000, 0.05

    area: float = setting(0.05, "the first squares' share of the image, the paper's p", low=1e-6, high=1)
    schedule: int | None = setting(
        None, "the queries over which squares shrink; by default the budget", low=1, added=True
    )

    def queries_in(self, iterations: int) -> int:
        return 1 + iterations


@dataclass
class SquareState(Rows):
    """Each cell's best image so far, and its margin."""

    pixels: torch.Tensor  # uint8
    margin: np.ndarray
    area: np.ndarray
    budget: np.ndarray

    @classmethod
    def open(cls, pixels: torch.Tensor, settings: Sequence[SquareSettings]) -> "SquareState":
        return cls(
            pixels=pixels,
            margin=np.full(len(pixels), -np.inf, dtype=np.float32),
            area=np.array([each.area for each in settings]),
            budget=np.array([each.schedule or each.query_bound for each in settings]),
        )


class Square(Attack[SquareSettings, SquareState]):
    """Square attack: on scores alone, a random search over squares of ±eps within an L∞ bound; or its L2 form."""

    name = "square"
    revision = 1
    settings = SquareSettings
    feedback = Feedback.SCORES

    @classmethod
    def for_settings(cls, settings: SquareSettings) -> type[AttackKind]:
        from sweep.attacks.square_l2 import SquareL2  # It is a subclass of this one.

        return SquareL2 if settings.norm == "l2" else cls

    def start(self, cells: Cells, settings: Sequence[SquareSettings]) -> SquareState:
        channels, _, width = cells.shape
        stripes = 2 * cells.draws().below("stripes", 2, channels, 1, width) - 1
        return SquareState.open(_painted(cells.clean, stripes * cells.bound.reshape(-1, 1, 1, 1)), settings)

    def ask(self, cells: Cells, state: SquareState) -> Ask:
        draws, channels = cells.draws(), cells.shape[0]
        window = _window(cells, state)
        clean, before = (images.flatten(2).gather(2, window) for images in (cells.clean, state.pixels))

        def painted(pattern: np.ndarray) -> torch.Tensor:
            """Bit c of a pattern is the sign of channel c."""
            signs = 2 * (pattern >> np.arange(channels) & 1) - 1
            return _painted(clean, (signs * cells.bound[:, None])[..., None])

        # At most one pattern changes nothing, so one redraw among the others is enough.
        pattern = draws.below("signs", 2**channels, 1)
        first, second = painted(pattern), painted(pattern ^ (1 + draws.below("other signs", 2**channels - 1, 1)))
        after = torch.where((first == before).all(dim=(1, 2), keepdim=True), second, first)
        # The first round scores the stripes.
        after = torch.where(to_device(after, cells.rounds > 0).view(-1, 1, 1), after, before)
        candidates = state.pixels.flatten(2).scatter(2, window, after).view_as(state.pixels)
        everyone = np.arange(len(cells))
        return Ask.of_levels(everyone, partial(view_rows, candidates), candidates, least_margin=state.margin)

    def tell(self, cells: Cells, state: SquareState, ask: Ask, answers: Answers) -> np.ndarray:
        assert answers.margin is not None
        if len(cell := np.flatnonzero(answers.margin > state.margin)):
            put(state.pixels, cell, take(ask.memo, cell))
            state.margin[cell] = answers.margin[cell]
        return cells.rounds > 0

    def findings(self, state: SquareState, row: int) -> dict[str, np.ndarray]:
        return {"best_margin": state.margin[row].copy()}


def square_sides(cells: Cells, state: SquareState) -> np.ndarray:
    """Gives the side of each cell's next square, in either norm."""
    area = state.area / 2.0 ** np.searchsorted(_HALVINGS, cells.steps / state.budget)
    return np.rint(np.sqrt(area * cells.shape[1:].numel())).astype(np.int64)


def _window(cells: Cells, state: SquareState) -> torch.Tensor:
    """[cells, C, positions] in a flat plane. A square smaller than the batch's largest repeats its last pixels."""
    extent = np.array(cells.shape[1:])
    side = np.clip(square_sides(cells, state), 1, max(1, extent.min() - 1))[:, None]
    corner = cells.draws().below("corner", extent - side + 1, 2)
    lines = to_device(cells.clean, corner[..., None] + np.minimum(np.arange(side.max()), side - 1)[:, None])
    return (
        (lines[:, 0, :, None] * cells.shape[2] + lines[:, 1, None])
        .view(len(cells), 1, -1)
        .expand(-1, cells.shape[0], -1)
    )


def _painted(clean: torch.Tensor, levels: np.ndarray) -> torch.Tensor:
    return (clean + to_device(clean, levels.astype(np.int16))).clamp_(0, 255).to(torch.uint8)
