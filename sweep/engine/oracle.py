"""Answers an ask: makes its images a block at a time, and runs them through the model in batches."""

import logging
from collections.abc import Generator, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Cells, Feedback
from sweep.attacks.goals import Goal, Goals, log_odds
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.ledger import places_in_cell
from sweep.engine.votes import VOTES, draw_keys, logits_of_draws, voted_logits
from sweep.kernels.backends import Backend, Forward
from sweep.kernels.distances import largest
from sweep.kernels.draws import mix64
from sweep.kernels.execution import Disagreement, Runner, torch_threads
from sweep.kernels.margins import logit_margin, same_logits
from sweep.kernels.tensors import BLOCK_VALUES, per_image, take, to_device

log = logging.getLogger(__name__)


class Oracle:
    """The model as an attack meets it: behind its defense, and with any surrogates.

    Each method raises Disagreement when a fast path turns out not to be the user's model or defense.
    """

    def __init__(self, runner: Runner, surrogates: Sequence[Runner], defense: Defense, feedback: Feedback) -> None:
        self.defense, self.is_defended = defense, not isinstance(defense, NoDefense)
        self._runner, self._surrogates, self._feedback = runner, surrogates, feedback
        self._defends_fast, self.defense_is_random = True, defense.is_random
        self._threads = torch.get_num_threads()
        self.queries = 0
        for each in (runner, *surrogates):
            each.check_next_query()

    @property
    def backend(self) -> Backend:
        """The back end that does most of the attack's work."""
        if self._feedback is Feedback.TRANSFER:
            return self._surrogates[0].gradients
        return self._runner.gradients if self._feedback is Feedback.GRADIENTS else self._runner.scores

    @property
    def surrogate_cost(self) -> float:
        """What one image through the surrogates costs, in queries."""
        return sum(each.gradients.seconds_per_image for each in self._surrogates) / self.backend.seconds_per_image

    @property
    def has_fallen_back(self) -> bool:
        return not self._defends_fast or any(each.has_fallen_back for each in (self._runner, *self._surrogates))

    def answer(
        self, ask: Ask, paid: np.ndarray, free: np.ndarray, cells: Cells, feedback: Feedback
    ) -> Generator[None, None, Answers]:
        """The model answers the `paid` positions, and the surrogates the `free` ones. Yields after each batch.

        A score is NaN where a model's values were not finite.
        """
        goals, runner, keys = cells.goals.take(ask.owner), self._runner, self.keys(ask, cells)
        goals.rival[:] = ask.rival
        is_scored = ask.each("without_gradient")[paid] | (feedback is not Feedback.GRADIENTS)
        scored, differentiated = paid[is_scored], paid[~is_scored]
        gradient, logits = None, []
        if len(differentiated) or len(free):
            gradient = torch.zeros((len(ask.owner), *runner.shape), device=runner.device)

        def add_gradient(runner: Runner, rows: np.ndarray, images: torch.Tensor) -> Generator[None, None, torch.Tensor]:
            assert gradient is not None
            losses, own = ask.each("loss")[rows], goals.take(rows)
            if self.defense.is_random:
                draws = cells.eot[ask.owner[rows]]
                batch, slopes = yield from self._expectation(runner, images, losses, own, keys[rows], draws)
            else:
                batch, slopes = self._differentiate(runner, images, partial(_loss, losses, own), self.defense)
            gradient.index_add_(0, to_device(gradient, rows), slopes)
            yield
            return batch

        # A back end is built only once it has images to take.
        for rows, images in self._batches(ask, scored, runner.scores) if len(scored) else ():
            logits.append(runner.score(self._defended(images, keys[rows])))
            self.queries += len(images)
            yield
        for rows, images in self._batches(ask, differentiated, runner.gradients) if len(differentiated) else ():
            self.queries += len(images)
            logits.append((yield from add_gradient(runner, rows, images)))
        for surrogate in self._surrogates if len(free) else ():
            for rows, images in self._batches(ask, free, surrogate.gradients):
                yield from add_gradient(surrogate, rows, images)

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

    def keys(self, ask: Ask, cells: Cells) -> np.ndarray:
        """Gives each image of an ask its own key for a random defense, whatever its batch-mates are."""
        if not self.defense.is_random:
            return np.zeros(len(ask.owner), dtype=np.uint64)
        return mix64(cells.draws().bits("defense")[ask.owner] + places_in_cell(ask.owner).astype(np.uint64))

    def check(self, images: torch.Tensor, goals: Goals, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the scores of images, and which meet their goals. The attack is not told, so this is no query.

        Behind a random defense an image must meet its goal in every one of many draws, since an attack makes so many
        queries that some are bound to be lucky.
        """
        score, met = np.empty(len(images), dtype=np.float32), np.ones(len(images), dtype=bool)
        for own in draw_keys(keys, "check", VOTES if self.defense.is_random else 1):
            if len(rows := np.flatnonzero(met)):
                batches = self._defended(take(images, rows), own[rows]).split(self.backend.batch_size)
                logits = torch.cat([self.backend.forward(batch) for batch in batches])
                score[rows], _, met[rows] = goals.take(rows).assess(logits)
        return score, met

    def typical_margin(self, image: np.ndarray, goal: Goal, seed: int) -> np.ndarray:
        """Gives an 8-bit image's median margin over draws of a random defense, which are not those of its verdict."""
        pixels, keys = torch.from_numpy(image[None]) / 255, draw_keys(np.array([seed], np.uint64), "compare")
        logits = logits_of_draws(self._runner, self.defense, pixels.to(self._runner.device), keys)[:, 0]
        return np.median(Goals.of([goal] * VOTES).assess(logits)[1], keepdims=True)

    def verdict_logits(
        self, images: torch.Tensor, clean: Sequence[np.ndarray], goals: Goals, best_scores: np.ndarray
    ) -> torch.Tensor:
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
        rows = np.flatnonzero(~(won if self._feedback is Feedback.GRADIENTS else was_told))
        for backend in self._runner.fast_backends() if len(rows) else ():
            told = torch.cat([backend.forward(batch) for batch in take(defended, rows).split(backend.batch_size)])
            self._runner.require(backend, same_logits(told, take(logits, rows)))
        return voted_logits(self._runner, self.defense, images, clean, goals) if self.defense.is_random else logits

    def _defended(self, images: torch.Tensor, keys: np.ndarray | None = None) -> torch.Tensor:
        """A copy goes in, since a user's defense may edit its input."""
        if not self.is_defended:
            return images
        defense = self.defense if keys is None else self.defense.drawn(keys)
        return (defense.apply_fast if self._defends_fast else defense.apply)(images.clone())

    @torch.enable_grad()
    def _differentiate(
        self, runner: Runner, images: torch.Tensor, loss: Forward, defense: Defense
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # An attack on scores runs with few of torch's threads, and its surrogates want them all.
        with torch_threads(self._threads):
            if not self.is_defended:
                return runner.input_gradient(images, loss)
            images = images.detach().requires_grad_()
            defended = defense.apply_with_gradient(images, fast=self._defends_fast)
            logits, slopes = runner.input_gradient(defended, loss)
            return logits, torch.autograd.grad(defended, images, slopes)[0]

    def _expectation(
        self, runner: Runner, images: torch.Tensor, losses: np.ndarray, goals: Goals, seeds: np.ndarray, eot: np.ndarray
    ) -> Generator[None, None, tuple[torch.Tensor, torch.Tensor]]:
        """Gives each image's mean logits and gradient over `eot` draws of the defense (Athalye et al., 2018)."""
        owner, size = np.arange(len(images)).repeat(eot), runner.gradients.batch_size
        keys = draw_keys(seeds, "eot", int(eot.max()))[places_in_cell(owner), owner]
        logits, gradient = [], torch.zeros_like(images)
        for start in range(0, len(owner), size):
            rows, defense = owner[start : start + size], self.defense.drawn(keys[start : start + size])
            loss = partial(_loss, losses[rows], goals.take(rows))
            found, slopes = self._differentiate(runner, take(images, rows), loss, defense)
            logits.append(found)
            gradient.index_add_(0, to_device(gradient, rows), slopes)
            yield
        means = [own.mean(dim=0) for own in torch.cat(logits).split(eot.tolist())]
        return torch.stack(means), gradient.div_(per_image(gradient, eot))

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
