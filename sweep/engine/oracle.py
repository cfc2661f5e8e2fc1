"""Answers an ask: makes its images a block at a time, and runs them through the model in batches."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, AttackKind, Cells, Feedback, FloatAttack
from sweep.attacks.goals import Assessment, Goal, Goals, log_odds
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.close_calls import WARM_UP_ROUNDS, Care, is_clearly_useless, is_near_goal
from sweep.engine.ledger import places_in_cell
from sweep.engine.votes import VOTES, draw_keys, logits_of_draws, voted_logits
from sweep.kernels.backends import AUTO, FLOAT32, PLAIN, Backend, Objective, Use
from sweep.kernels.distances import largest
from sweep.kernels.draws import mix64
from sweep.kernels.execution import Disagreement, Runner
from sweep.kernels.margins import logit_margin
from sweep.kernels.tensors import BLOCK_VALUES, per_image, take, to_device

Passes = Generator[None, None, None]  # yields after each batch

log = logging.getLogger(__name__)


@dataclass
class _Round:
    """One ask, and what is known so far of each of its images."""

    ask: Ask
    goals: Goals
    keys: np.ndarray  # for a random defense
    eot: np.ndarray
    found: Assessment
    precision: np.ndarray  # of what its attack will be told
    logits: torch.Tensor | None = None
    gradient: torch.Tensor | None = None

    def note(self, rows: np.ndarray, logits: torch.Tensor) -> None:
        if len(rows) == len(self.keys):
            self.logits, self.found = logits, self.goals.assess(logits)
            return
        if self.logits is None:
            self.logits = logits.new_zeros((len(self.keys), logits.shape[1]))
        self.logits.index_copy_(0, to_device(logits, rows), logits)
        self.found.put(rows, self.goals.take(rows).assess(logits))


def _worst(count: int) -> Assessment:
    score = np.full(count, -np.inf, dtype=np.float32)
    return Assessment(score, score.copy(), np.full(count, -np.inf), np.zeros(count))


class Oracle:
    """The model as an attack meets it: behind its defense, with any surrogates, and in the precision that was asked.

    Each method raises Disagreement when a fast path turns out not to be the user's model or defense.
    """

    def __init__(
        self,
        runner: Runner,
        surrogates: Sequence[Runner],
        defense: Defense,
        feedback: Feedback,
        precision: str = FLOAT32,
    ) -> None:
        self.defense, self.is_defended = defense, not isinstance(defense, NoDefense)
        self._runner, self._surrogates, self._feedback, self.precision = runner, surrogates, feedback, precision
        self._defends_fast, self.defense_is_random = True, defense.is_random
        self.queries, self._was_queried = 0, False
        for each in (runner, *surrogates):
            each.check_next_query()

    @property
    def main_work(self) -> tuple[Runner, Use, str]:
        """The model, the use and the precision that do most of the attack's work."""
        if self._feedback in (Feedback.TRANSFER, Feedback.GRADIENTS):
            runner = self._surrogates[0] if self._feedback is Feedback.TRANSFER else self._runner
            return runner, "gradients", self.precision
        return self._runner, "scores", FLOAT32 if self.precision == AUTO else self.precision

    @property
    def backend(self) -> Backend:
        return Runner.backend(*self.main_work)

    @property
    def surrogate_cost(self) -> float:
        """What one image through the surrogates costs, in queries."""
        seconds = sum(each.backend("gradients", self.precision).seconds_per_image for each in self._surrogates)
        return seconds / self.backend.seconds_per_image

    @property
    def fallen_back(self) -> int:
        """A number that rises with each fast path that is given up."""
        return (not self._defends_fast) + sum(each.fallen_back for each in (self._runner, *self._surrogates))

    def answer(
        self,
        attack: AttackKind,
        ask: Ask,
        paid: np.ndarray,
        free: np.ndarray,
        cells: Cells,
        care: Care,
        won: np.ndarray,
    ) -> Generator[None, None, tuple[Answers, np.ndarray]]:
        """The model answers the `paid` positions, and the surrogates the `free` ones. Yields after each batch.

        It gives the answers, and the precision of each. A score is NaN where a model's values were not finite. `won`
        marks the cells that already have a success.
        """
        count, goals = len(ask.owner), cells.goals.take(ask.owner)
        goals.rival[:], self._was_queried = ask.rival, self._was_queried or len(paid) > 0
        own = _Round(ask, goals, self.keys(ask, cells), cells.eot[ask.owner], _worst(count), np.full(count, None))
        precision = FLOAT32 if attack.needs_float32 and self.precision == AUTO else self.precision
        is_scored = ask.each("without_gradient")[paid] | (attack.feedback is not Feedback.GRADIENTS)
        if len(differentiated := paid[~is_scored]):
            # An attack that runs all of its steps has its successes confirmed by their verdicts.
            is_final = attack.stops_at_goal or isinstance(attack, FloatAttack) or precision != AUTO
            yield from self._white_box(own, differentiated, precision, is_final, won[ask.owner[differentiated]])
        for surrogate in self._surrogates if len(free) else ():
            yield from self._add_gradients(own, free, surrogate, precision)
        if len(scored := paid[is_scored]):
            yield from self._black_box(own, scored, precision, care, cells.rounds[ask.owner[scored]])

        found = own.found
        answers = Answers(found.met, found.score, found.margin, found.score.copy(), own.logits, own.gradient)
        if ask.loss is not log_odds and len(rows := np.flatnonzero(found.score != -np.inf)):
            assert own.logits is not None and answers.loss is not None
            answers.loss[rows] = _loss(ask.each("loss")[rows], goals.take(rows), take(own.logits, rows)).cpu()
        if own.gradient is not None:
            answers.grad_linf = largest(own.gradient).cpu().numpy()
            found.score[~np.isfinite(answers.grad_linf)] = np.nan
        return answers, own.precision

    def _white_box(self, own: _Round, rows: np.ndarray, precision: str, is_final: bool, won: np.ndarray) -> Passes:
        """Differentiates the model, and takes the close calls again in float32."""
        yield from self._add_gradients(own, rows, self._runner, precision, is_query=True)
        if (backend := self._runner.backend("gradients", precision)).precision == FLOAT32:
            return
        assert own.gradient is not None
        found, steepest = own.found.take(rows), largest(own.gradient).cpu().numpy()[rows]
        is_near, is_open = is_near_goal(found, backend.error), is_final | ~won
        own.found.past_goal[rows[is_near & ~is_open]] = -np.inf
        is_lost = ~np.isfinite(found.score + steepest) | (steepest == 0)
        is_redone = (is_near & is_open) | is_lost
        if len(again := rows[is_redone]):
            own.gradient.index_fill_(0, to_device(own.gradient, again), 0)
            own.precision[again] = None
            yield from self._add_gradients(own, again, self._runner, FLOAT32, is_query=True, counts=False)
        if len(again := rows[found.met & is_final & ~is_redone]) and not self.defense.is_random:
            yield from self._score(own, again, FLOAT32, counts=False)

    def _black_box(self, own: _Round, rows: np.ndarray, precision: str, care: Care, rounds: np.ndarray) -> Passes:
        """Scores images. With "auto", reduced precision only turns down those that clearly are of no use."""
        cell, ask = own.ask.owner[rows], own.ask
        is_early = precision == AUTO and not (ask.has_bars and rounds.max() >= WARM_UP_ROUNDS)
        if is_early or (reduced := self._runner.backend("scores", precision)).precision == FLOAT32:
            yield from self._score(own, rows, FLOAT32)
            return
        is_rough = care.screens(reduced, self._runner.scores)[cell] if precision == AUTO else np.ones(len(rows), bool)
        yield from self._score(own, rough := rows[is_rough], precision)
        found = own.found.take(rough)
        if precision == AUTO:
            is_settled = is_clearly_useless(found, ask, rough, reduced.error)
        else:
            is_settled = ~found.met & ~is_near_goal(found, reduced.error)
        yield from self._score(own, rough[~is_settled], FLOAT32, counts=False)
        yield from self._score(own, rows[~is_rough], FLOAT32)
        own.precision[rough[is_settled]] = reduced.precision
        if precision == AUTO:
            is_watched = rounds >= WARM_UP_ROUNDS
            is_clear = is_clearly_useless(own.found.take(rows), ask, rows, reduced.error)
            care.watch(cell[is_watched], is_clear[is_watched])
            own.found.put(rough[is_settled], _worst(int(is_settled.sum())))

    def _score(self, own: _Round, rows: np.ndarray, precision: str, *, counts: bool = True) -> Passes:
        # A back end is built only once it has images to take.
        if not len(rows):
            return
        logits, make = [], own.ask.images if self.is_defended else own.ask.levels or own.ask.images
        for some, images in self._batches(make, rows, self._runner.backend("scores", precision)):
            logits.append(self._runner.score(self._defended(images, own.keys[some]), precision))
            self.queries += len(some) * counts
            yield
        own.note(rows, torch.cat(logits))

    def _add_gradients(
        self,
        own: _Round,
        rows: np.ndarray,
        runner: Runner,
        precision: str,
        *,
        is_query: bool = False,
        counts: bool = True,
    ) -> Passes:
        backend, logits, losses = runner.backend("gradients", precision), [], own.ask.each("loss")
        if own.gradient is None:
            own.gradient = torch.zeros((len(own.keys), *runner.shape), device=runner.device)
        for some, images in self._batches(own.ask.images, rows, backend):
            if self.defense.is_random:
                batch, slopes = yield from self._expectation(own, some, images, runner, precision)
            else:
                loss = partial(_loss_of_rows, losses[some], own.goals.take(some))
                batch, slopes = self._differentiate(runner, precision, images, loss, self.defense)
            own.gradient.index_add_(0, to_device(slopes, some), slopes)
            logits.append(batch)
            self.queries += len(some) * (is_query and counts)
            yield
        if backend.precision != FLOAT32:
            own.precision[rows] = backend.precision
        if is_query:
            own.note(rows, torch.cat(logits))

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
                batches = self._defended(take(images, rows), own[rows]).split(self._runner.scores.batch_size)
                found = goals.take(rows).assess(torch.cat([self._runner.score(batch) for batch in batches]))
                score[rows], met[rows] = found.score, found.met
        return score, met

    def typical_margin(self, image: np.ndarray, goal: Goal, seed: int) -> np.ndarray:
        """Gives an 8-bit image's median margin over draws of a random defense, which are not those of its verdict."""
        pixels, keys = torch.from_numpy(image[None]) / 255, draw_keys(np.array([seed], np.uint64), "compare")
        logits = logits_of_draws(self._runner, self.defense, pixels.to(self._runner.device), keys)[:, 0]
        return np.median(Goals.of([goal] * VOTES).assess(logits).margin, keepdims=True)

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
        was_told = np.abs(goals.assess(logits).score - best_scores) <= logit_margin(logits).cpu().numpy()
        rows = np.flatnonzero(~(won if self._feedback is Feedback.GRADIENTS else was_told))
        if len(rows) and self._was_queried and (backend := self.backend).name != PLAIN:
            told = torch.cat([backend.forward(batch) for batch in take(defended, rows).split(backend.batch_size)])
            self._runner.require_logits(backend, told, take(logits, rows))
        return voted_logits(self._runner, self.defense, images, clean, goals) if self.defense.is_random else logits

    def doubt_precision(self) -> None:
        """Gives reduced precision up if it was in use, since a success that it was sure of did not hold."""
        if self._was_queried and (backend := self.backend).precision != FLOAT32:
            self._runner.require(backend, agrees=False)

    def _defended(self, images: torch.Tensor, keys: np.ndarray | None = None) -> torch.Tensor:
        """A copy goes in, since a user's defense may edit its input."""
        if not self.is_defended:
            return images
        defense = self.defense if keys is None else self.defense.drawn(keys)
        return (defense.apply_fast if self._defends_fast else defense.apply)(images.clone())

    @torch.enable_grad()
    def _differentiate(
        self, runner: Runner, precision: str, images: torch.Tensor, loss: Objective, defense: Defense
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_defended:
            return runner.input_gradient(images, loss, precision)
        images = images.detach().requires_grad_()
        defended = defense.apply_with_gradient(images, fast=self._defends_fast)
        logits, slopes = runner.input_gradient(defended, loss, precision)
        return logits, torch.autograd.grad(defended, images, slopes)[0]

    def _expectation(
        self, own: _Round, some: np.ndarray, images: torch.Tensor, runner: Runner, precision: str
    ) -> Generator[None, None, tuple[torch.Tensor, torch.Tensor]]:
        """Gives each image's mean logits and gradient over its draws of the defense (Athalye et al., 2018)."""
        eot, losses, size = own.eot[some], own.ask.each("loss"), runner.backend("gradients", precision).batch_size
        owner = np.arange(len(images)).repeat(eot)
        keys = draw_keys(own.keys[some], "eot", int(eot.max()))[places_in_cell(owner), owner]
        logits, gradient = [], torch.zeros_like(images)
        for start in range(0, len(owner), size):
            rows, defense = owner[start : start + size], self.defense.drawn(keys[start : start + size])
            loss = partial(_loss_of_rows, losses[some[rows]], own.goals.take(some[rows]))
            found, slopes = self._differentiate(runner, precision, take(images, rows), loss, defense)
            logits.append(found)
            gradient.index_add_(0, to_device(gradient, rows), slopes)
            yield
        means = [each.mean(dim=0) for each in torch.cat(logits).split(eot.tolist())]
        return torch.stack(means), gradient.div_(per_image(gradient, eot))

    def _batches(
        self, make: Callable[[np.ndarray], torch.Tensor], rows: np.ndarray, backend: Backend
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        size = backend.batch_size
        block = size * max(1, BLOCK_VALUES // (size * self._runner.shape.numel()))
        for start in range(0, len(rows), block):
            chosen = rows[start : start + block]
            images = make(chosen)
            yield from ((chosen[at : at + size], images[at : at + size]) for at in range(0, len(chosen), size))


def _loss_of_rows(losses: np.ndarray, goals: Goals, logits: torch.Tensor, rows: slice) -> torch.Tensor:
    return _loss(losses[rows], goals.span(rows.start, rows.stop), logits)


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
