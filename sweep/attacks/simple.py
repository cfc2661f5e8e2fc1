"""Attacks that are written for one image at a time, in NumPy. The engine still batches their queries."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.limits import BlackBoxSettings, BoundedSettings
from sweep.engine.rows import Rows
from sweep.kernels.transfer import beside

Memory = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    score: float  # log-odds, higher nearer the goal
    gradient: np.ndarray | None  # of the score, for an attack with `uses_gradients`


@dataclass(frozen=True)
class SimpleAttack(BlackBoxSettings, BoundedSettings, ABC):
    """Images are float32 [C, H, W] in [0, 1]. It ends at the goal or at its budget, with the best image it proposed."""

    default_max_queries = 1000
    uses_gradients: ClassVar[bool] = False

    @abstractmethod
    def start(self, clean: np.ndarray) -> Memory:
        """All that the attack remembers: numbers and arrays, each of which keeps its shape and its kind of number."""

    @abstractmethod
    def propose(self, memory: Memory, clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The next image to score. Changes to `memory` are not kept."""

    @abstractmethod
    def update(self, memory: Memory, image: np.ndarray, answer: Answer) -> None:
        """`image` is the proposal as it was scored: within eps, and rounded to 8 bits."""

    def queries_in(self, iterations: int) -> int:
        return iterations


class _Memories(Rows):
    """A column for each key of the attack's memory."""

    def __init__(self, **columns: np.ndarray) -> None:
        vars(self).update(columns)

    def of(self, row: int) -> Memory:
        return {name: column[row].copy() for name, column in vars(self).items()}


@dataclass
class _State(Rows):
    settings_key: np.ndarray
    memories: _Memories


class _OneAtATime(Attack[SimpleAttack, _State]):
    def __init__(self) -> None:
        self._settings: dict[int, SimpleAttack] = {}

    def start(self, cells: Cells, settings: Sequence[SimpleAttack]) -> _State:
        # A snapshot holds only numbers, so a cell finds its settings by their hash.
        keys = [zlib.crc32(text := each.canonical().encode()) << 31 ^ zlib.adler32(text) for each in settings]
        self._settings |= dict(zip(keys, settings, strict=True))
        first = [each.start(clean) for each, clean in zip(settings, _pixels(cells.clean), strict=True)]
        columns = {name: np.stack([np.asarray(memory[name]) for memory in first]) for name in first[0]}
        if strange := [name for name, column in columns.items() if column.dtype.kind not in "biuf"]:
            raise TypeError(f"memory[{strange[0]!r}] must be a number or an array of numbers")
        return _State(np.array(keys), _Memories(**columns))

    def ask(self, cells: Cells, state: _State) -> Ask:
        clean, pixels, proposals = cells.clean.cpu().numpy(), _pixels(cells.clean), []
        for row, (key, seed) in enumerate(zip(state.settings_key.tolist(), cells.draws().bits("simple"), strict=True)):
            own = state.memories.of(row), pixels[row], np.random.default_rng(seed)
            proposals.append(np.asarray(self._settings[key].propose(*own), dtype=np.float32))
            if proposals[-1].shape != clean[row].shape or not np.isfinite(proposals[-1]).all():
                raise ValueError(f"propose must give finite values of the shape {clean[row].shape}")
        bound = cells.bound.reshape(-1, 1, 1, 1)
        levels = np.rint(np.stack(proposals) * 255).clip(clean - bound, clean + bound).clip(0, 255)
        images = levels.astype(np.float32) / 255
        return Ask(np.arange(len(cells)), lambda rows: beside(cells.clean, images[rows]), images)

    def tell(self, cells: Cells, state: _State, ask: Ask, answers: Answers) -> bool:
        assert answers.score is not None
        gradients = [None] * len(cells) if answers.gradient is None else answers.gradient.cpu().numpy()
        for row, key in enumerate(state.settings_key.tolist()):
            memory = state.memories.of(row)
            self._settings[key].update(memory, ask.memo[row], Answer(float(answers.score[row]), gradients[row]))
            for name, value in memory.items():
                column = vars(state.memories).get(name)
                if column is None or np.shape(value) != column.shape[1:] or not _fits(value, column):
                    raise TypeError(f"memory[{name!r}] must keep the shape and kind of number that `start` gave it")
                column[row] = value
        return True


def batched(simple: type[SimpleAttack]) -> type[Attack]:
    feedback = Feedback.GRADIENTS if simple.uses_gradients else Feedback.SCORES
    return type(simple.__name__, (_OneAtATime,), {"settings": simple, "feedback": feedback})


def _fits(value: Any, column: np.ndarray) -> bool:
    return np.can_cast(np.asarray(value).dtype, column.dtype, "same_kind")


def _pixels(levels: torch.Tensor) -> np.ndarray:
    return levels.cpu().numpy() / np.float32(255)
