"""The simplest form of an attack: propose one image, learn from its answer, and do so again, in NumPy."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sweep.attacks.base import Feedback
from sweep.attacks.generators import Cell, Checkpoint, GeneratorAttack, Query, Saved, Steps
from sweep.attacks.settings import BoundedSettings

Memory = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """What a `SimpleAttack` is told of its proposal."""

    score: float  # log-odds, higher nearer the goal
    gradient: np.ndarray | None  # of the score, for an attack with `uses_gradients`


@dataclass(frozen=True)
class SimpleAttack(GeneratorAttack, BoundedSettings, ABC):
    """Images are float32 [C, H, W] in [0, 1]. It ends at the goal or at its budget, with the best image it proposed."""

    asks_8_bit_images = True
    uses_gradients: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.feedback = Feedback.GRADIENTS if cls.uses_gradients else Feedback.SCORES

    @abstractmethod
    def start(self, clean: np.ndarray) -> Memory:
        """Gives all that the attack remembers, as numbers and arrays."""

    @abstractmethod
    def propose(self, memory: Memory, clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gives the next image to score. Changes to `memory` are not kept."""

    @abstractmethod
    def update(self, memory: Memory, image: np.ndarray, answer: Answer) -> None:
        """Changes `memory`. `image` is the proposal as it was scored: within eps, and rounded to 8 bits."""

    def queries_in(self, iterations: int) -> int:
        return iterations

    def run(self, cell: Cell, saved: Saved) -> Steps:
        clean, base = cell.clean.cpu().numpy(), cell.clean.mul(255).round_()[None]
        memory = vars(saved)
        memory |= {} if saved else self.start(clean.copy())
        while True:
            # As arrays, which is how a snapshot gives them back.
            memory |= {name: np.array(value)[()] for name, value in memory.items()}
            yield Checkpoint(saved)
            proposal = np.asarray(self.propose(copy.deepcopy(memory), clean.copy(), cell.rng("simple")), np.float32)
            if proposal.shape != clean.shape or not np.isfinite(proposal).all():
                raise ValueError(f"propose must give finite values of the shape {clean.shape}")
            image = cell.threat.round(base.new_tensor(proposal[None] * 255), base)[0] / 255
            answer = yield Query(image)
            gradient = None if answer.gradient is None else answer.gradient.cpu().numpy()
            if not np.isnan(answer.score):  # The engine fails such a cell, and says that the model is the cause.
                self.update(memory, image.cpu().numpy(), Answer(float(answer.score), gradient))
            cell.end_iteration()
