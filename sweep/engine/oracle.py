"""Answers an ask: makes its images a block at a time, and runs them through the model in batches."""

import logging
from collections.abc import Generator, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Feedback
from sweep.attacks.goals import Goals, log_odds
from sweep.defenses.base import Defense, NoDefense
from sweep.kernels.backends import Backend, Forward
from sweep.kernels.execution import Disagreement, Runner, torch_threads
from sweep.kernels.margins import logit_margin, same_logits
from sweep.kernels.noise import largest
from sweep.kernels.tensors import BLOCK_VALUES, take, to_device

log = logging.getLogger(__name__)


class Oracle:
    """The model as an attack meets it: behind its defense, and with any surrogates.

    Each method raises Disagreement when a fast path turns out not to be the user's model or defense.
    """

    def __init__(self, runner: Runner, surrogates: Sequence[Runner], defense: Defense, *, white_box: bool) -> None:
        self.defense, self.is_defended = defense, not isinstance(defense, NoDefense)
        self._runner, self._surrogates, self._white_box = runner, surrogates, white_box
        self._defends_fast, self.defense_is_random = True, False
        self._threads = torch.get_num_threads()
        self.queries = 0
        for each in (runner, *surrogates):
            each.check_next_query()
        # What one image through the surrogates costs, in queries.
        self.surrogate_cost = (
            sum(each.gradients.seconds_per_image for each in surrogates) / self.backend.seconds_per_image
        )

    @property
    def backend(self) -> Backend:
        return self._runner.gradients if self._white_box else self._runner.scores

    @property
    def has_fallen_back(self) -> bool:
        return not self._defends_fast or any(each.has_fallen_back for each in (self._runner, *self._surrogates))

    def answer(
        self, ask: Ask, paid: np.ndarray, free: np.ndarray, goals: Goals, feedback: Feedback
    ) -> Generator[None, None, Answers]:
        """The model answers the `paid` positions, and the surrogates the `free` ones. Yields after each batch.

        A score is NaN where a model's values were not finite.
        """
        goals, runner = goals.take(ask.owner), self._runner
        goals.rival[:] = ask.rival
        is_scored = ask.each("without_gradient")[paid] | (feedback is not Feedback.GRADIENTS)
        scored, differentiated = paid[is_scored], paid[~is_scored]
        gradient, logits = None, []
        if len(differentiated) or len(free):
            gradient = torch.zeros((len(ask.owner), *runner.shape), device=runner.device)

        def add_gradient(runner: Runner, rows: np.ndarray, images: torch.Tensor) -> torch.Tensor:
            assert gradient is not None
            batch, slopes = self._differentiate(
                runner, images, partial(_loss, ask.each("loss")[rows], goals.take(rows))
            )
            gradient.index_add_(0, to_device(gradient, rows), slopes)
            return batch

        # A back end is built only once it has images to take.
        for _, images in self._batches(ask, scored, runner.scores) if len(scored) else ():
            logits.append(runner.score(self._defended(images)))
            self.queries += len(images)
            yield
        for rows, images in self._batches(ask, differentiated, runner.gradients) if len(differentiated) else ():
            logits.append(add_gradient(runner, rows, images))
            self.queries += len(images)
            yield
        for surrogate in self._surrogates if len(free) else ():
            for rows, images in self._batches(ask, free, surrogate.gradients):
                with torch_threads(self._threads):
                    add_gradient(surrogate, rows, images)
                yield

        score, margin, loss = np.full((3, len(ask.owner)), -np.inf, dtype=np.float32)
        answers = Answers(np.zeros(len(ask.owner), dtype=bool), score, margin, loss, gradient=gradient)
        if logits:
            rows, answers.logits = np.concatenate([scored, differentiated]), torch.cat(logits)
            found = answers.logits
            if len(rows) < len(ask.owner) or (len(scored) and len(differentiated)):
                everyone = found.new_zeros((len(ask.owner), found.shape[1]))
                goals, answers.logits = goals.take(rows), everyone.index_copy_(0, to_device(found, rows), found)
            score[rows], margin[rows], answers.met[rows] = goals.assess(found)
            loss[rows] = score[rows] if ask.loss is log_odds else _loss(ask.each("loss")[rows], goals, found).cpu()
        if gradient is not None:
            answers.grad_linf = largest(gradient).cpu().numpy()
            score[~np.isfinite(answers.grad_linf)] = np.nan
        return answers

    def uncounted_logits(self, images: torch.Tensor) -> torch.Tensor:
        """Gives logits that the attack is not told, and which are therefore no query."""
        backend = self.backend
        return torch.cat([backend.forward(self._defended(batch)) for batch in images.split(backend.batch_size)])

    def verdict_logits(self, images: torch.Tensor, goals: Goals, best_scores: np.ndarray) -> torch.Tensor:
        """Gives the plain model's logits for attacks' results, and checks that the attacks were told the same.

        An image whose attack was told its true score needs no further pass. Nor does a gradient attack's success, which
        stands whatever led to it.
        """
        defended = self.defense.apply(images.clone()) if self.is_defended else images
        if self.is_defended and self._defends_fast and not torch.allclose(self._defended(images), defended, atol=1e-4):
            self._defends_fast = False
            self.defense_is_random = not torch.equal(self.defense.apply(images.clone()), defended)
            if not self.defense_is_random:
                log.warning("%s's apply_fast is no longer used: it disagreed with its apply", self.defense.name)
                raise Disagreement
        logits = self._runner.plain(defended)
        won = goals.are_reached(logits)
        self._runner.confirm(take(defended, np.flatnonzero(won)), take(logits, np.flatnonzero(won)))
        was_told = np.abs(goals.assess(logits)[0] - best_scores) <= logit_margin(logits).cpu().numpy()
        rows = np.flatnonzero(~(won if self._white_box else was_told))
        for backend in self._runner.fast_backends() if len(rows) else ():
            told = torch.cat([backend.forward(batch) for batch in take(defended, rows).split(backend.batch_size)])
            self._runner.require(backend, same_logits(told, take(logits, rows)))
        return logits

    def _defended(self, images: torch.Tensor) -> torch.Tensor:
        """A copy goes in, since a user's defense may edit its input."""
        if not self.is_defended:
            return images
        return (self.defense.apply_fast if self._defends_fast else self.defense.apply)(images.clone())

    @torch.enable_grad()
    def _differentiate(self, runner: Runner, images: torch.Tensor, loss: Forward) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_defended:
            return runner.input_gradient(images, loss)
        images = images.detach().requires_grad_()
        defended = self.defense.apply_with_gradient(images, fast=self._defends_fast)
        logits, slopes = runner.input_gradient(defended, loss)
        return logits, torch.autograd.grad(defended, images, slopes)[0]

    def _batches(self, ask: Ask, rows: np.ndarray, backend: Backend) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        size = backend.batch_size
        block = size * max(1, BLOCK_VALUES // (size * self._runner.shape.numel()))
        for start in range(0, len(rows), block):
            chosen = rows[start : start + block]
            images = ask.images(chosen)
            yield from ((chosen[at : at + size], images[at : at + size]) for at in range(0, len(chosen), size))


def _loss(losses: np.ndarray, goals: Goals, logits: torch.Tensor) -> torch.Tensor:
    """Gives each image the value of its own loss. In float64, that does not depend on its place in the batch."""
    first, *others = dict.fromkeys(losses)
    if not others:
        return first(logits.double(), goals)
    values = logits.new_zeros(len(logits), dtype=torch.float64)
    for loss in (first, *others):
        rows = np.flatnonzero(losses == loss)
        values[to_device(values, rows)] = loss(take(logits, rows).double(), goals.take(rows))
    return values
