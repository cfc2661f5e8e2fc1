"""The cells that an attack is running, and one round of theirs: ask, score, tell, and decide who stops."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback, FloatAttack, Stop
from sweep.engine.goals import Goals
from sweep.engine.ledger import Ledger, affordable
from sweep.engine.messages import AttackTask
from sweep.engine.oracle import Oracle
from sweep.engine.passed import Passed
from sweep.engine.rounding import RESERVE, Rounding
from sweep.engine.rows import Rows
from sweep.kernels.transfer import per_image, take


@dataclass
class Running(Rows):
    cells: Cells
    goals: Goals
    ledger: Ledger
    state: Rows
    rounding: Rounding | None
    passed: Passed | None

    @classmethod
    def start(cls, attack: Attack, tasks: Sequence[AttackTask], device: torch.device) -> "Running":
        def stacked(images: list[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(np.stack(images))).to(device)

        settings, clean = [task.settings for task in tasks], stacked([task.clean for task in tasks])
        ledger = Ledger.open(clean, settings)
        rounds, steps, queries = np.zeros((3, len(tasks)), dtype=np.int64)
        bound, seed = np.array([each.bound for each in settings]), np.array([task.seed for task in tasks], np.uint64)
        cells = Cells(clean, bound, seed, rounds, steps, queries, ledger.query_limit.copy())
        if attack.feedback is Feedback.LABELS:
            cells.start = stacked([task.clean if task.start is None else task.start for task in tasks])
            cells.has_start = np.array([task.start is not None for task in tasks])
        rounding = Rounding.open(cells) if isinstance(attack, FloatAttack) else None
        if rounding and not attack.stops_at_goal:
            cells.allowance -= np.minimum(RESERVE, cells.allowance // 3)
        passed = Passed.open(cells) if rounding is None and type(attack).iterate is not Attack.iterate else None
        goals = Goals.of([task.goal for task in tasks])
        return cls(cells, goals, ledger, attack.start(cells, settings), rounding, passed)

    def play_round(self, attack: Attack, oracle: Oracle) -> Generator[None, None, tuple[np.ndarray, np.ndarray]]:
        """Gives each cell's cost in this round, and whether it has ended. Nothing changes before the last yield."""
        cells, ledger = self.cells, self.ledger
        own = attack.ask(cells, self.state)
        ask = Ask.join(self.rounding.ask(cells), own) if self.rounding else own
        is_free = np.zeros(len(ask.owner), dtype=bool) if ask.of_surrogates is None else ask.of_surrogates
        queried, free = np.flatnonzero(~is_free), np.flatnonzero(is_free)
        # A rounding search comes first in the ask, and goes on after the attack's allowance has ended.
        allowance = np.maximum(cells.allowance, self.rounding.searching) if self.rounding else cells.allowance
        paid = queried[affordable(ask.owner[queried], allowance)]

        answers = yield from oracle.answer(ask, paid, free, self.goals)
        assert answers.score is not None

        def per_cell(positions: np.ndarray) -> np.ndarray:
            return np.bincount(ask.owner[positions], minlength=len(cells))

        spent, broken = per_cell(paid), per_cell(np.isnan(answers.score)) > 0
        if attack.feedback is Feedback.GRADIENTS and answers.steepness is not None:
            ledger.zero_gradients += per_cell(paid[answers.steepness[paid] == 0])
        answers, improved = self._keep_best(attack, oracle, ask, answers)
        told = Answers(answers.met) if attack.feedback is Feedback.LABELS else answers
        completed = attack.tell(cells, self.state, own, told)
        cells.steps += completed & (spent == per_cell(queried)) & (ledger.stop == Stop.NOT_YET)
        cells.rounds += 1
        cells.queries += spent
        cells.allowance -= spent
        ended = self._decide_stops(attack, broken)
        ledger.mark_trace(cells, cells.queries - spent, ended | improved)
        return spent + per_cell(free) * oracle.surrogate_cost, ended

    def images(self, attack: Attack, rows: np.ndarray) -> np.ndarray:
        """The results of cells that have ended: 8-bit, and within their bounds whatever the attack did."""
        clean, levels = take(self.cells.clean, rows), take(self.ledger.best, rows).float()
        if (iterate := attack.iterate(self.state, rows)) is not None:
            verified = self.ledger.best_met[rows] & (self.rounding is not None)
            levels = torch.where(per_image(levels, verified) > 0, levels, iterate.round())
        bound = per_image(levels, self.cells.bound[rows])
        return levels.clamp(clean - bound, clean + bound).clamp(0, 255).to(torch.uint8).cpu().numpy()

    def _keep_best(self, attack: Attack, oracle: Oracle, ask: Ask, answers: Answers) -> tuple[Answers, np.ndarray]:
        """Gives the attack's own answers, and the cells that have a nearer success than before."""
        assert answers.score is not None
        improved = np.zeros(len(self.cells), dtype=bool)
        if self.passed is not None:
            is_whole = np.broadcast_to(attack.stays_on_levels(self.state), len(self.cells))
            self.passed.keep(self.ledger, ask, answers, is_whole, self.goals, oracle)
            return answers, improved
        if self.rounding is None:
            self.ledger.keep_highest(ask, answers.score, answers.met)
            return answers, improved
        np.fmax.at(self.ledger.best_score, ask.owner, answers.score)
        (search, found), (_, answers) = ask.parts(answers)
        if len(search.owner):
            improved[self.ledger.keep_nearest(self.cells, search, found.met)] = True
            self.rounding.tell(search, found.met)
        return answers, improved

    def _decide_stops(self, attack: Attack, broken: np.ndarray) -> np.ndarray:
        cells, ledger = self.cells, self.ledger
        was_going = ledger.stop == Stop.NOT_YET
        stop = np.where(was_going, attack.stop(self.state), ledger.stop)
        stop[was_going & (cells.steps >= ledger.step_limit)] = Stop.STEPS
        stop[was_going & (cells.allowance <= 0)] = Stop.MAX_QUERIES
        stop[ledger.best_met & attack.stops_at_goal] = Stop.GOAL
        stop[broken] = Stop.ERROR
        ledger.stop, stopped = stop, stop > 0
        if self.rounding is None:
            return stopped
        assert isinstance(attack, FloatAttack)
        cells.allowance[stopped] = 0
        distance = np.where(was_going, attack.distance(self.state), np.inf)
        if len(rows := self.rounding.wanted(cells, distance, ledger.best_met, stopped)):
            self.rounding.begin(cells, rows, attack.iterate(self.state, rows), distance, stopped)
        can_search = self.rounding.searching & (cells.queries < ledger.query_limit) & (stop > Stop.GOAL)
        return stopped & ~can_search
