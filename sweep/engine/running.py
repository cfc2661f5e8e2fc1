"""The cells that are in one attack, and one round of theirs: ask, score, tell, and decide who stops."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback, FloatAttack, Stop
from sweep.attacks.generators import Programs
from sweep.attacks.goals import Goals
from sweep.attacks.settings import EOT_DRAWS, ROUNDING_QUERIES
from sweep.attacks.threat import Threat
from sweep.engine.close_calls import Care
from sweep.engine.ledger import Ledger, places_in_cell
from sweep.engine.messages import AttackTask
from sweep.engine.oracle import Oracle
from sweep.engine.passed import PassedSuccesses
from sweep.engine.rounding import Rounding
from sweep.kernels.tensors import Column, Rows, per_image, take

# A task gives these again, so a snapshot leaves them out.
_GIVEN = (
    *(f"cells.{name}" for name in ("clean", "threat", "goals", "seed", "eot", "start", "has_start")),
    "state.programs",
)


class Played(NamedTuple):
    """What a round did to each cell."""

    cost: np.ndarray  # in queries
    ended: np.ndarray
    reduced: dict[int, str]  # the rows that were told something in reduced precision, and which that was


@dataclass
class Running(Rows):
    """All that the engine and the attack know of those cells."""

    cells: Cells
    ledger: Ledger
    state: Rows
    care: Care
    rounding: Rounding | None  # only for a FloatAttack
    passed: PassedSuccesses | None  # only for another attack whose queries can lie between the 8-bit levels

    @classmethod
    def start(
        cls, attack: Attack, tasks: Sequence[AttackTask], limits: Sequence[int], device: torch.device
    ) -> "Running":
        """`limits` are the most queries that each task may make."""

        def stacked(images: list[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(np.stack(images))).to(device)

        settings, clean = [task.settings for task in tasks], stacked([task.clean for task in tasks])
        threat, goals = Threat.join([each.threat for each in settings]), Goals.of([task.goal for task in tasks])
        seed = np.array([task.seed for task in tasks], np.uint64)
        rounds, steps, queries = np.zeros((3, len(tasks)), dtype=np.int64)
        cells = Cells(clean, threat, goals, seed, rounds, steps, queries, np.array(limits))
        cells.eot = np.array([getattr(each, "eot", EOT_DRAWS) for each in settings])
        if attack.takes_a_start:
            cells.start = stacked([task.clean if task.start is None else task.start for task in tasks])
            cells.has_start = np.array([task.start is not None for task in tasks])
        rounding = Rounding.open(cells) if isinstance(attack, FloatAttack) else None
        if rounding and not attack.stops_at_goal:
            cells.allowance -= np.minimum(ROUNDING_QUERIES, cells.allowance // 3)
        has_iterate = type(attack).iterate is not Attack.iterate
        passed = (
            None
            if rounding or (attack.asks_8_bit_images and not has_iterate)
            else PassedSuccesses.open(cells, has_iterate)
        )
        ledger, care = Ledger.open(clean, settings, limits), Care(np.zeros(len(tasks)))
        return cls(cells, ledger, attack.start(cells, settings), care, rounding, passed)

    def play_round(self, attack: Attack, oracle: Oracle) -> Generator[None, None, Played]:
        """Plays one round, and yields after each batch. Nothing changes before the last yield."""
        cells, ledger = self.cells, self.ledger
        own = attack.ask(cells, self.state)  # without the engine's search for a rounded success
        ask = Ask.join(self.rounding.ask(cells), own) if self.rounding else own
        # Positions in the ask: a surrogate's gradient is `free`, and a query within its cell's budget is `paid`.
        is_free = ask.each("of_surrogates")
        queried, free = np.flatnonzero(~is_free), np.flatnonzero(is_free)
        # A rounding search comes first in the ask, and goes on after the attack's allowance has ended.
        allowance = np.maximum(cells.allowance, self.rounding.searching) if self.rounding else cells.allowance
        paid = queried[places_in_cell(ask.owner[queried]) < allowance[ask.owner[queried]]]

        answers, precisions = yield from oracle.answer(attack, ask, paid, free, cells, self.care, ledger.best_met)
        assert answers.score is not None

        def per_cell(positions: np.ndarray) -> np.ndarray:
            return np.bincount(ask.owner[positions], minlength=len(cells))

        spent, gave_nan = per_cell(paid), per_cell(np.isnan(answers.score)) > 0
        if attack.feedback is Feedback.GRADIENTS and answers.grad_linf is not None:
            ledger.zero_gradients += per_cell(
                paid[(answers.grad_linf == 0)[paid] & ~ask.each("without_gradient")[paid]]
            )
        answers, improved = self._keep_best(attack, oracle, ask, answers)
        told = Answers(answers.met) if attack.feedback is Feedback.LABELS else answers
        completed = attack.tell(cells, self.state, own, told)
        cells.steps += completed & (spent == per_cell(queried)) & (ledger.stop == Stop.NOT_YET)
        cells.rounds += 1
        cells.queries += spent
        cells.allowance -= spent
        ended = self._decide_stops(attack, gave_nan)
        ledger.mark_trace(cells, cells.queries - spent, ended | improved)
        if isinstance(self.state, Programs):
            rows = [row for row, program in enumerate(self.state.programs) if program.checkpoint is not None]
            for program, arrays in zip(self.state.programs[rows], self._read(rows), strict=True):
                program.snapshot, program.checkpoint = arrays | program.checkpoint, None
        reduced = dict(zip(ask.owner[rough := precisions.nonzero()].tolist(), precisions[rough], strict=True))
        return Played(spent + per_cell(free) * oracle.surrogate_cost if len(free) else spent, ended, reduced)

    def images(self, attack: Attack, rows: np.ndarray) -> np.ndarray:
        """Gives the results of cells that have ended: 8-bit, and within their bounds whatever the attack did."""
        levels = take(self.ledger.best, rows).float()
        if (iterate := attack.iterate(self.state, rows)) is not None:
            verified = self.ledger.best_met[rows] & (self.rounding is not None)
            levels = torch.where(per_image(levels, verified) > 0, levels, iterate)
        return self.cells.threat.take(rows).round(levels, take(self.cells.clean, rows)).to(torch.uint8).cpu().numpy()

    def snapshots(self, rows: list[int]) -> list[dict[str, np.ndarray]]:
        """Gives cells as of their last complete round or, for generators, as of a recent checkpoint."""
        if isinstance(self.state, Programs):
            return [program.snapshot for program in self.state.programs[rows]]
        return self._read(rows)

    def restore(self, row: int, snapshot: Mapping[str, np.ndarray]) -> None:
        """Leaves the cell at its start if the snapshot has another layout, which costs time and changes no result."""
        columns, snapshot = self._changing_columns(), {"care.clear_share": np.zeros(1), **snapshot}
        if any(name not in snapshot or snapshot[name].shape[1:] != each.shape[1:] for name, each in columns.items()):
            return
        if isinstance(self.state, Programs) and "tensor cell.nearest" not in snapshot:
            return
        for name, column in columns.items():
            column[row : row + 1] = torch.tensor(snapshot[name]) if torch.is_tensor(column) else snapshot[name]  # type: ignore[assignment]
        if isinstance(self.state, Programs):
            self.state.programs[row] = self.state.programs[row].resumed(self.cells, row, dict(snapshot))

    def _changing_columns(self) -> dict[str, Column]:
        return {name: column for name, column in self.leaves().items() if not name.startswith(_GIVEN)}

    def _read(self, rows: list[int]) -> list[dict[str, np.ndarray]]:
        """Each column leaves the device once, however many cells there are."""
        columns = {
            name: take(column, np.array(rows)).cpu().numpy() if isinstance(column, torch.Tensor) else column[rows]
            for name, column in (self._changing_columns() if rows else {}).items()
        }
        return [{name: column[at : at + 1] for name, column in columns.items()} for at in range(len(rows))]

    def _keep_best(self, attack: Attack, oracle: Oracle, ask: Ask, answers: Answers) -> tuple[Answers, np.ndarray]:
        """Gives the attack's own answers, and the cells that have a nearer success than before."""
        assert answers.score is not None
        cells, improved, met = self.cells, np.zeros(len(self.cells), dtype=bool), answers.met
        # Of a float attack's ask only the rounded images, which come first, can count as successes.
        counting = len(ask.memo[0].owner) if self.rounding else len(met)
        if oracle.defense.is_random and len(rows := np.flatnonzero(met[:counting])):
            met, keys = met.copy(), oracle.keys(ask, cells)[rows]
            met[rows] = oracle.check(ask.images(rows), cells.goals.take(ask.owner[rows]), keys)[1]
        if self.passed is not None:
            is_whole, counted = (
                np.broadcast_to(attack.stays_on_levels(self.state), len(cells)),
                replace(answers, met=met),
            )
            self.passed.keep(cells, self.ledger, ask, counted, is_whole, oracle, attack.leaves_the_ball)
        elif self.rounding is None:
            self.ledger.keep_highest(ask, answers.score, met)
        else:
            np.fmax.at(self.ledger.best_score, ask.owner, answers.score)
            (search, _), (_, answers) = ask.parts(answers)
            if counting:
                improved[self.ledger.keep_nearest(cells, search, met[:counting])] = True
                self.rounding.tell(search, met[:counting])
        return answers, improved

    def _decide_stops(self, attack: Attack, gave_nan: np.ndarray) -> np.ndarray:
        cells, ledger = self.cells, self.ledger
        was_going = ledger.stop == Stop.NOT_YET
        stop = np.where(was_going, attack.stop(self.state), ledger.stop)
        stop[was_going & (cells.steps >= ledger.step_limit)] = Stop.STEPS
        stop[was_going & (cells.allowance <= 0)] = Stop.MAX_QUERIES
        stop[ledger.best_met & attack.stops_at_goal] = Stop.GOAL
        stop[gave_nan] = Stop.ERROR
        ledger.stop, stopped = stop, stop > 0
        if self.rounding is None:
            return stopped
        assert isinstance(attack, FloatAttack)
        cells.allowance[stopped] = 0
        distance = np.where(was_going, attack.distance(self.state), np.inf)
        if len(rows := self.rounding.wanted(cells, distance, ledger.best_met, stopped)):
            self.rounding.begin(cells, rows, attack.iterate(self.state, rows), distance, stopped)
        is_open = (stop != Stop.ERROR) & (stop != Stop.GOAL)
        can_search = self.rounding.searching & (cells.queries < ledger.query_limit) & is_open
        return stopped & ~can_search
