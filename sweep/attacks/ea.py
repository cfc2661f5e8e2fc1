"""The evolutionary attack of Chitic, Topal and Leprévost (Appl. Sci. 2022, 12, 7339), paper 1.

Each generation keeps the ten best, and breeds from the middle class and from a keep group: the elite and some others
drawn at random. `variant = "authors"` does what the paper's released code does: the population grows from 40 to 60,
each mutation is preceded by a resampling that favours the front of its group, and crossover copies one way.
`variant = "constant"` does what the text says: 40 individuals, no resampling, and a swap.

Departures: the clean image is scored once at the start, elites are never scored again, and the result is the individual
that met the goal rather than the previous generation's best.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.settings import BlackBoxSettings, BoundedSettings
from sweep.kernels.draws import Draws
from sweep.kernels.evolve import breed, individuals
from sweep.kernels.generation import Generation
from sweep.kernels.tensors import Rows
from sweep.settings import check_pixel_distance, meant_level, setting

FIRST_SIZE, SLOTS = 40, 60
ELITE, LARGEST_MIDDLE, LARGEST_KEEP = 10, 20, 30
OFFSPRING = SLOTS - ELITE


@dataclass(frozen=True)
class EaSettings(BlackBoxSettings, BoundedSettings):
    default_iterations = 103_000

    alpha: float = setting(None, "size of a mutation, rounded to whole 8-bit levels; by default eps/4, at least 1/255")
    variant: Literal["authors", "constant"] = setting("authors", "breed as the authors' code does, or as their text")

    def __post_init__(self) -> None:
        super().__post_init__()
        alpha = max(self.bound / 4, 1) / 255 if self.alpha is None else meant_level(self.alpha)
        check_pixel_distance("alpha", alpha, whole_level=True)
        self.fill("alpha", round(alpha * 255) / 255)

    def queries_in(self, iterations: int) -> int:
        return 1 + iterations * (OFFSPRING if self.variant == "authors" else FIRST_SIZE - ELITE)


@dataclass
class EaState(Rows):
    """Each cell's population."""

    offsets: torch.Tensor  # uint8 [cells, SLOTS, C, H, W]: the elite, best first, then the offspring
    fitness: np.ndarray  # [cells, SLOTS]; minus infinity in unused slots
    size: np.ndarray
    step: np.ndarray
    as_authors: np.ndarray


class Ea(Attack[EaSettings, EaState]):
    """Paper 1's evolutionary attack, on scores alone, within an L∞ bound."""

    name = "ea"
    revision = 1
    settings = EaSettings
    feedback = Feedback.SCORES
    width = OFFSPRING

    def start(self, cells: Cells, settings: Sequence[EaSettings]) -> EaState:
        fitness = np.full((len(cells), SLOTS), -np.inf, dtype=np.float32)
        fitness[:, :FIRST_SIZE] = 0
        return EaState(
            offsets=cells.clean.new_zeros((len(cells), SLOTS, *cells.shape)),
            fitness=fitness,
            size=np.full(len(cells), FIRST_SIZE),
            step=np.array([round(each.alpha * 255) for each in settings]),
            as_authors=np.array([each.variant == "authors" for each in settings]),
        )

    def ask(self, cells: Cells, state: EaState) -> Ask:
        generation, size = plan_generation(cells, state)
        offsets = breed(state.offsets, cells.clean, generation)
        # At first every elite is the clean image, so the last of them is scored for all.
        first_asked = np.where(cells.rounds == 0, ELITE - 1, ELITE)
        cell, slot = np.nonzero((np.arange(SLOTS) >= first_asked[:, None]) & (np.arange(SLOTS) < size[:, None]))
        memo = offsets, size, slot, generation.parent[:, :ELITE]
        return Ask.of_levels(cell, lambda rows: individuals(offsets, cells.clean, cell[rows], slot[rows]), memo)

    def tell(self, cells: Cells, state: EaState, ask: Ask, answers: Answers) -> bool:
        state.offsets, state.size, slot, elite = ask.memo
        fitness = np.full_like(state.fitness, -np.inf)
        fitness[:, :ELITE] = _pick(state.fitness, elite)
        fitness[ask.owner, slot] = answers.score
        fitness[cells.rounds == 0, :ELITE] = fitness[cells.rounds == 0, ELITE - 1 : ELITE]
        state.fitness = fitness
        return True


def plan_generation(cells: Cells, state: EaState) -> tuple[Generation, np.ndarray]:
    """Every random choice of one generation, and the size of the population that it makes."""
    draws, as_authors = cells.draws(), state.as_authors[:, None]
    ranking = np.argsort(-state.fitness, axis=1, kind="stable")
    middle_size = (state.size - state.size // 2 - ELITE)[:, None]
    offspring_size = middle_size + np.where(as_authors, LARGEST_KEEP, FIRST_SIZE - 2 * ELITE)

    # Select. The middle class is ordered worst first, and the keep group best first.
    middle = _pick(ranking, ELITE + middle_size - 1 - np.arange(LARGEST_MIDDLE))
    commoners = np.argsort(ranking, axis=1)[:, :FIRST_SIZE] >= ELITE
    keep = np.hstack([ranking[:, :ELITE], draws.order("keepers", commoners)[:, : LARGEST_KEEP - ELITE]])

    # Mutate the middle class once and the keep group twice. Children of one resampled row share its first mutation.
    key = draws.bits("mutations", SLOTS, 2).astype(np.uint32)
    middle = _pick(middle, _resample(draws, "middle", LARGEST_MIDDLE, as_authors))
    second = _resample(draws, "keep again", LARGEST_KEEP, as_authors)
    keep = _pick(_pick(keep, _resample(draws, "keep", LARGEST_KEEP, as_authors)), second)
    key[:, -LARGEST_KEEP:, 0] = _pick(key[:, -LARGEST_KEEP:, 0], second)
    parent = np.hstack([ranking[:, :ELITE], middle, keep])
    mutated = np.repeat([[0, 0], [1, 0], [1, 1]], [ELITE, LARGEST_MIDDLE, LARGEST_KEEP], axis=0)
    positions = (cells.shape.numel() * (1 - draws.uniform("positions", 1, 1) ** (1 / 61))).astype(np.int64)

    # Close the gap that a middle class of under LARGEST_MIDDLE leaves.
    slot = np.arange(SLOTS)
    source = np.where(slot < ELITE + middle_size, slot, slot + LARGEST_MIDDLE - middle_size)
    source = np.where(slot < ELITE + offspring_size, source, 0)
    donor, box = _plan_crossover(draws, offspring_size, as_authors, cells.shape)
    key, count = _pick(key, source[..., None]), mutated[source] * positions
    return Generation(_pick(parent, source), key, count, donor, box, state.step, cells.bound), ELITE + offspring_size[
        :, 0
    ]


def _resample(draws: Draws, name: str, size: int, as_authors: np.ndarray) -> np.ndarray:
    """What Python's list shuffle does to a NumPy array: row i becomes a copy of a row drawn from 0..i."""
    return np.where(as_authors, draws.below(name, np.arange(size) + 1, size), np.arange(size))


def _plan_crossover(
    draws: Draws, offspring_size: np.ndarray, as_authors: np.ndarray, shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs off a random number of the offspring, each pair with a random rectangle of one channel."""
    channels, most_pairs = shape[0], OFFSPRING // 2
    extent = np.array(shape[1:])
    side_limit = np.where(as_authors[..., None], np.minimum(30, extent), np.maximum(extent * 15 // 100, 1))
    sides = draws.below("sides", side_limit, most_pairs, 2)
    corner = draws.below("corner", extent - sides, most_pairs, 2)
    boxes = np.concatenate([draws.below("channel", channels, most_pairs, 1), corner, sides], axis=-1)

    partners = ELITE + draws.order("partners", np.arange(OFFSPRING) < offspring_size)
    cell, pair = np.nonzero(np.arange(most_pairs) < draws.below("pairs", (offspring_size + 1) // 2, 1))
    first, second = partners[cell, 2 * pair], partners[cell, 2 * pair + 1]
    donor = np.zeros((len(partners), SLOTS), dtype=np.int64)
    box = np.zeros((len(partners), SLOTS, 5), dtype=np.int64)
    donor[cell, first], box[cell, first] = second, boxes[cell, pair]
    donor[cell, second], box[cell, second] = first, boxes[cell, pair] * ~as_authors[cell]
    return donor, box


def _pick(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, columns, axis=1)
