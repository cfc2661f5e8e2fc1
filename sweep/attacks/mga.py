"""MGAAttack (Wang et al., 2020): a microbial genetic algorithm over the corners of the L∞ box.

Five sign patterns start from MI-FGSM runs on the surrogates, whose passes are not queries, or from random signs without
any. In an iteration two of them meet: the loser takes most of the winner's signs and flips a few, and is scored only
when it is next drawn. The budget, eps and mutation rate default to paper 2's, and the rest to the authors' code.

Departures: every surrogate normalises its own input; they are climbed by log-odds, as BIM is; and the budget is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.settings import BlackBoxSettings, BoundedSettings, SurrogateSettings, eps_setting
from sweep.kernels.noise import are_below, random_shorts, random_signs, random_uniform
from sweep.kernels.tensors import Rows, per_image, put, take, to_device
from sweep.settings import setting

POPULATION = 5
TRANSFER_STEP = 0.01


@dataclass(frozen=True)
class MgaSettings(SurrogateSettings, BlackBoxSettings, BoundedSettings):
    default_max_queries = 1000

    eps: float = eps_setting(12 / 255)
    surrogates: tuple[str, ...] = setting((), "models that start the population: names, tags, or zoo or timm names")
    transfer_steps: int = setting(10, "MI-FGSM steps on the surrogates", low=1, high=10_000)
    crossover_rate: float = setting(0.7, "share of the winner's signs that the loser takes", low=0, high=1)
    mutation_rate: float = setting(0.001, "share of its signs that it then flips", low=1e-5, high=1)

    def queries_in(self, iterations: int) -> int:
        return POPULATION + iterations


@dataclass
class MomentumState(Rows):
    """MI-FGSM's state, [cells, POPULATION, C, H, W]."""

    levels: torch.Tensor
    momentum: torch.Tensor


@dataclass
class MgaState(Rows):
    """Each cell's population of five."""

    pixels: torch.Tensor  # uint8 [cells, POPULATION, C, H, W]; each value is at `low` or at `high`
    low: torch.Tensor
    high: torch.Tensor
    fitness: np.ndarray  # [cells, POPULATION]; NaN until an individual is scored
    crossover_rate: np.ndarray
    mutation_rate: np.ndarray
    transfer_steps: np.ndarray
    transfer: MomentumState | None


class Mga(Attack[MgaSettings, MgaState]):
    """MGAAttack: on scores alone, a small genetic search within an L∞ bound, started on surrogate models."""

    name = "mga"
    revision = 1
    settings = MgaSettings
    feedback = Feedback.SCORES

    def start(self, cells: Cells, settings: Sequence[MgaSettings]) -> MgaState:
        keys, shape, clean = cells.draws().bits("start"), (POPULATION, *cells.shape), cells.clean
        bound = per_image(clean, cells.bound)
        low, high = ((clean + reach).clamp_(0, 255).to(torch.uint8) for reach in (-bound, bound))
        transfer = None
        if settings[0].surrogates:
            levels = random_uniform(keys, shape, clean).mul_(2).sub_(1).mul_(bound[:, None]).add_(clean[:, None])
            transfer = MomentumState(levels.clamp_(0, 255), torch.zeros_like(levels))
        return MgaState(
            pixels=_choose(random_signs(keys, shape, clean) > 0, high[:, None], low[:, None]),
            low=low,
            high=high,
            fitness=np.full((len(cells), POPULATION), np.nan, dtype=np.float32),
            crossover_rate=np.array([each.crossover_rate for each in settings]),
            mutation_rate=np.array([each.mutation_rate for each in settings]),
            transfer_steps=np.array([each.transfer_steps if transfer else 0 for each in settings]),
            transfer=transfer,
        )

    def ask(self, cells: Cells, state: MgaState) -> Ask:
        age = (cells.rounds - state.transfer_steps)[:, None]
        pair = cells.draws().order("pair", np.ones(state.fitness.shape, dtype=bool))[:, :2]
        drawn = (np.arange(POPULATION) == pair[..., None]).any(axis=1)
        # Individuals are numbered across cells. All five are scored before the first tournament.
        scored = np.flatnonzero((age == 0) | ((age > 0) & drawn & np.isnan(state.fitness)))
        climbing = np.flatnonzero((age < 0).repeat(POPULATION))

        def starts(rows: np.ndarray) -> torch.Tensor:
            assert state.transfer is not None
            return take(state.transfer.levels.flatten(0, 1), climbing[rows]).div_(255)

        def individuals(rows: np.ndarray) -> torch.Tensor:
            return take(state.pixels.flatten(0, 1), scored[rows])

        return Ask.join(
            Ask(climbing // POPULATION, starts, climbing, of_surrogates=True),
            Ask.of_levels(scored // POPULATION, individuals, (scored, pair)),
        )

    def tell(self, cells: Cells, state: MgaState, ask: Ask, answers: Answers) -> np.ndarray:
        (climbed, slopes), (asked, scores) = ask.parts(answers)
        if len(climbed.owner):
            assert slopes.gradient is not None
            _climb(cells, state, climbed.memo, slopes.gradient)
        scored, pair = asked.memo
        state.fitness.flat[scored] = scores.score
        fighting = cells.rounds >= state.transfer_steps
        if len(cell := np.flatnonzero(fighting)):
            first, second = (pair[cell] + POPULATION * cell[:, None]).T
            first_wins = state.fitness.flat[first] > state.fitness.flat[second]
            _cross_over_and_mutate(cells, state, *np.where(first_wins, [first, second], [second, first]))
        return fighting


def _climb(cells: Cells, state: MgaState, individual: np.ndarray, gradient: torch.Tensor) -> None:
    """One MI-FGSM step. The last one leaves its signs in the population."""
    assert state.transfer is not None
    cell, places = individual // POPULATION, to_device(gradient, individual)
    clean = take(cells.clean, cell)
    levels, momentum = (each.flatten(0, 1) for each in (state.transfer.levels, state.transfer.momentum))
    momentum.index_add_(0, places, gradient / gradient.abs().sum(dim=(1, 2, 3), keepdim=True).clamp(min=1e-6))
    stepped = cells.threat.take(cell).step(levels[places], momentum[places], clean, np.array([TRANSFER_STEP * 255]))
    levels[places] = stepped
    state.pixels.flatten(0, 1)[places] = _choose(stepped > clean, take(state.high, cell), take(state.low, cell))


def _cross_over_and_mutate(cells: Cells, state: MgaState, winner: np.ndarray, loser: np.ndarray) -> None:
    cell, pixels = loser // POPULATION, state.pixels.flatten(0, 1)
    crossover, mutation = state.crossover_rate[cell], state.mutation_rate[cell]
    chance = random_shorts(cells.draws().bits("infect")[cell], cells.shape, pixels)

    def below(share: np.ndarray) -> torch.Tensor:
        edge = np.clip(np.rint(share * 2**16) - 2**15, -(2**15), 2**15 - 1).astype(np.int16)
        return are_below(chance, edge)

    # One draw decides both, and the two intervals overlap by just enough to be independent.
    kept_and_flipped = mutation * (1 - crossover)
    child = _choose(
        below(kept_and_flipped + crossover) ^ below(kept_and_flipped), take(pixels, winner), take(pixels, loser)
    )
    child ^= take(state.low, cell).bitwise_xor_(take(state.high, cell)).mul_(below(mutation).view(torch.uint8))
    put(pixels, loser, child)
    state.fitness.flat[loser] = np.nan


def _choose(condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`torch.where` for uint8, which is many times slower on the CPU when the condition is random."""
    return ((chosen ^ other) * condition.view(torch.uint8)).bitwise_xor_(other)
