"""Answers an ask: makes its images a block at a time, and runs them through the model in batches."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask
from sweep.defenses.base import Defense
from sweep.engine.goals import Goals
from sweep.kernels.execution import Runner, torch_threads
from sweep.kernels.noise import largest
from sweep.kernels.transfer import BLOCK_VALUES, beside


class Oracle:
    def __init__(self, runner: Runner, surrogates: Sequence[Runner], defense: Defense, *, white_box: bool) -> None:
        self._defense = defense
        self.backend = runner.gradients if white_box else runner.scores
        self.queries = 0
        # What one image through the surrogates costs, in queries.
        self.surrogate_cost = (
            sum(each.gradients.seconds_per_image for each in surrogates) / self.backend.seconds_per_image
        )
        self._runner, self._surrogates, self._white_box = runner, surrogates, white_box
        self._threads = torch.get_num_threads()

    def answer(self, ask: Ask, paid: np.ndarray, free: np.ndarray, goals: Goals) -> Generator[None, None, Answers]:
        """The model answers the `paid` positions, and the surrogates the `free` ones. Yields after each batch.

        A score is NaN where a model's values were not finite.
        """
        worst = np.full(len(ask.owner), -np.inf, dtype=np.float32)
        score, margin, met = worst, worst.copy(), np.zeros(len(ask.owner), dtype=bool)
        gradient, logits = None, []
        if self._white_box or len(free):
            gradient = torch.zeros((len(ask.owner), *self._runner.shape), device=self._runner.device)

        def add_gradient(runner: Runner, rows: np.ndarray, images: torch.Tensor) -> torch.Tensor:
            assert gradient is not None
            batch, slopes = runner.input_gradient(
                images, goals.take(ask.owner[rows]).ascent, self._defense.apply_with_gradient
            )
            gradient.index_add_(0, beside(gradient, rows), slopes)
            return batch

        for rows, images in self._batches(ask, paid, self.backend.batch_size):
            if self._white_box:
                logits.append(add_gradient(self._runner, rows, images))
            else:
                logits.append(self.backend.forward(self._defense.apply_fast(images)))
            self.queries += len(rows)
            yield
        for surrogate in self._surrogates if len(free) else ():
            for rows, images in self._batches(ask, free, surrogate.gradients.batch_size):
                with torch_threads(self._threads):
                    add_gradient(surrogate, rows, images)
                yield
        if logits:
            score[paid], margin[paid], met[paid] = goals.take(ask.owner[paid]).assess(torch.cat(logits))
        steepness = None if gradient is None else largest(gradient).cpu().numpy()
        if steepness is not None:
            score[~np.isfinite(steepness)] = np.nan
        return Answers(met, score, margin, gradient, steepness)

    def _batches(self, ask: Ask, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        block = size * max(1, BLOCK_VALUES // (size * self._runner.shape.numel()))
        for start in range(0, len(rows), block):
            chosen = rows[start : start + block]
            images = ask.images(chosen)
            yield from ((chosen[at : at + size], images[at : at + size]) for at in range(0, len(chosen), size))
