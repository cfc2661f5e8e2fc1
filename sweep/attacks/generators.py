"""Attacks that are written for one image, top to bottom, as generators. The engine still batches their queries.

`run` yields a `Query`, and is sent the answer. A phase is another generator, and is run with `yield from`. A generator
cannot be saved, so a snapshot is a recent `Checkpoint`. After a restart, `run` begins again with what `saved` held
there, and repeats the same draws.
"""

import inspect
import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Attack, AttackKind, Cells, Feedback, FloatAttack, Stop
from sweep.attacks.goals import NO_RIVAL, Loss, log_odds
from sweep.attacks.settings import BlackBoxSettings
from sweep.errors import InputError
from sweep.kernels.draws import Draws
from sweep.kernels.tensors import Rows, view_rows
from sweep.settings import LARGEST_COUNT

_QUERIES_BETWEEN_COPIES = 32  # copying a checkpoint costs about as much as a query of a small model
_SAVED_OF_A_CELL = "nearest", "nearest_distance", "queries_left"


@dataclass(frozen=True)
class Query:
    """One image to score, [C, H, W] in [0, 1]; or a batch of them, whose answers then have a row for each.

    With `count`, `images` is a function from positions to a batch, so that only a few need be in memory.
    """

    images: torch.Tensor | Callable[[np.ndarray], torch.Tensor]
    count: int | None = None
    loss: Loss = log_odds
    rival: int = NO_RIVAL
    without_gradient: bool = False


class Saved(SimpleNamespace):
    """The numbers, arrays and tensors that an attack needs to go on from a checkpoint. It is empty at first."""

    def __bool__(self) -> bool:
        return bool(vars(self))


@dataclass(frozen=True)
class Checkpoint:
    """Marks a place that `run` comes back to when it is started with this `saved`."""

    saved: Saved


class GiveUp(Exception):
    """Ends an attack from inside a phase, for the given `Stop` reason."""


Steps = Generator[Query | Checkpoint, Any, Any]


class Cell:
    """One image under attack, as its generator sees it. Images are float32 [C, H, W] in [0, 1]."""

    def __init__(self, cells: Cells, row: int) -> None:
        self.clean, self.threat = cells.clean[row] / 255, cells.threat.take(np.array([row]))
        has_start = cells.start is not None and cells.has_start is not None and cells.has_start[row]
        self.start = cells.start[row] / 255 if has_start and cells.start is not None else None
        self.nearest, self.nearest_distance = torch.zeros_like(self.clean), math.inf  # as noise
        self.queries_left, self.round, self.has_iterated = int(cells.allowance[row]), int(cells.rounds[row]), False
        self._seed = cells.seed[row : row + 1].copy()

    def keys(self, name: str, *shape: int) -> np.ndarray:
        """Gives random 64-bit keys, which depend only on the cell, the name and the number of `Query`s so far."""
        return Draws(self._seed, np.array([self.round])).bits(name, *shape)[0]

    def rng(self, name: str = "") -> np.random.Generator:
        """Gives NumPy's generator for such a key. Ask again after each query, since one cannot be saved."""
        return np.random.default_rng(self.keys(name))

    def image(self, noise: torch.Tensor) -> torch.Tensor:
        """Gives the clean image plus noise, clipped to [0, 1]."""
        return (noise + self.clean).clamp_(0, 1)

    def distance(self, noise: torch.Tensor) -> float:
        """Gives the length of the noise, in the attack's norm."""
        return float(self.threat.distance(noise[None])[0])

    def keep(self, image: torch.Tensor) -> torch.Tensor:
        """Takes note of an image that met the goal, and gives its noise. A label-only attack ends with the nearest."""
        if (distance := self.distance(noise := image - self.clean)) < self.nearest_distance:
            self.nearest, self.nearest_distance = noise.clone(), distance
        return noise

    def end_iteration(self) -> None:
        """Counts one of the attack's `iterations`."""
        self.has_iterated = True


@dataclass(frozen=True)
class GeneratorAttack(AttackKind, BlackBoxSettings, ABC):
    """An attack whose fields are its settings. It ends at the goal, at its budget, or when `run` returns."""

    default_max_queries: ClassVar[int | None] = 1000
    feedback = Feedback.SCORES
    asks_8_bit_images, takes_a_start, leaves_the_ball = False, True, True

    def __init_subclass__(cls) -> None:
        cls.settings = cls

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_queries is None and type(self).queries_in is GeneratorAttack.queries_in:
            raise InputError("iterations: give max_queries too, or define queries_in, so that the cost has a limit")

    @abstractmethod
    def run(self, cell: Cell, saved: Saved) -> Steps: ...

    def queries_in(self, iterations: int) -> int:
        return LARGEST_COUNT

    @classmethod
    def batched(cls) -> Attack:
        traits = {name: getattr(cls, name) for name in AttackKind.__annotations__ if hasattr(cls, name)}
        return type(cls.__name__, (_Generators if cls.stops_at_goal else _FloatGenerators,), traits)()


class Program:
    """A cell's generator, stopped at a query."""

    def __init__(self, attack: GeneratorAttack, cell: Cell, saved: Saved) -> None:
        self._attack, self.cell, self._steps = attack, cell, attack.run(cell, saved)
        if not isinstance(self._steps, Generator):
            raise TypeError("run must yield its queries, and not return them")
        self.query: Query | None = None
        self.stop, self._uncopied = Stop.NOT_YET, _QUERIES_BETWEEN_COPIES
        # What `saved` held at a checkpoint of this round; and the last snapshot, which the engine makes of that.
        self.checkpoint: dict[str, np.ndarray] | None = None
        self.snapshot: dict[str, np.ndarray] = {}
        self.advance(None, 0)
        self.checkpoint = None
        if self.query and isinstance(first := self.query.images, torch.Tensor) and first.max() > 2:
            raise ValueError("a query's pixels must be in [0, 1], and not in levels")

    def advance(self, answers: Answers | None, queries: int) -> None:
        """Runs the generator up to its next query."""
        self.cell.has_iterated, self._uncopied = False, self._uncopied + queries
        try:
            step = self._steps.send(answers)
            while isinstance(step, Checkpoint):
                if self._uncopied >= _QUERIES_BETWEEN_COPIES and answers is not None:
                    self.checkpoint, self._uncopied = self._copy(step.saved), 0
                step = next(self._steps)
        except (StopIteration, GiveUp) as end:
            self.query, self.stop = None, Stop(end.args[0] if isinstance(end, GiveUp) else Stop.CONVERGED)
            return
        except Exception as error:
            frames, own = traceback.extract_tb(error.__traceback__), self._attack.run.__code__.co_filename
            lines = [frame.lineno for frame in frames if frame.filename == own]
            error.add_note(f"in {Path(own).name}" + (f", line {lines[-1]}" if lines else ""))
            if self._attack.feedback is Feedback.LABELS and "NoneType" in str(error):
                error.add_note("a label-only attack is told only `met`; for scores, subclass GeneratorAttack")
            raise
        if not isinstance(step, Query):
            hint = "; run a phase with `yield from`" if inspect.isgenerator(step) else ""
            raise TypeError(f"run must yield a Query or a Checkpoint, not a {type(step).__name__}{hint}")
        self.query = step

    def resumed(self, cells: Cells, row: int, snapshot: dict[str, np.ndarray]) -> "Program":
        """Starts the generator again from a snapshot."""
        cell, saved = Cell(cells, row), Saved()
        for key, array in snapshot.items():
            kind, _, name = key.partition(" ")
            if kind in ("tensor", "array", "number"):
                value = torch.tensor(array, device=cell.clean.device) if kind == "tensor" else array.copy()
                setattr(saved, name, value.item() if kind == "number" else value)
        vars(cell).update({name: vars(saved).pop(f"cell.{name}") for name in _SAVED_OF_A_CELL})
        program = Program(self._attack, cell, saved)
        program.snapshot = snapshot
        return program

    def _copy(self, saved: Saved) -> dict[str, np.ndarray]:
        arrays, of_cell = {}, {f"cell.{name}": getattr(self.cell, name) for name in _SAVED_OF_A_CELL}
        for name, value in (vars(saved) | of_cell).items():
            kind = (
                "tensor"
                if torch.is_tensor(value)
                else "array"
                if isinstance(value, np.ndarray | np.generic)
                else "number"
            )
            arrays[f"{kind} {name}"] = array = np.array(
                value.numpy(force=True) if kind == "tensor" else value, order="C"
            )
            if array.dtype.kind not in "biuf":
                raise TypeError(f"{name} cannot be saved: it must be a number, an array of numbers or a tensor")
        return arrays


@dataclass
class Programs(Rows):
    """The state of a batch of generators."""

    programs: np.ndarray


class _Generators(Attack[GeneratorAttack, Programs]):
    def start(self, cells: Cells, settings: Sequence[GeneratorAttack]) -> Programs:
        return Programs(np.array([Program(each, Cell(cells, row), Saved()) for row, each in enumerate(settings)]))

    def ask(self, cells: Cells, state: Programs) -> Ask:
        going = np.flatnonzero(cells.allowance > 0).tolist()
        return Ask.join(*(_as_ask(row, query, cells.shape) for row in going if (query := state.programs[row].query)))

    def tell(self, cells: Cells, state: Programs, ask: Ask, answers: Answers) -> np.ndarray:
        completed = np.zeros(len(cells), dtype=bool)
        for part, own in ask.parts(answers):
            (row, is_single), count = part.memo, len(part.owner)
            program = state.programs[row]
            program.cell.round, program.cell.queries_left = (
                int(cells.rounds[row]) + 1,
                int(cells.allowance[row]) - count,
            )
            # So that a success is not lost by an attack that forgets to keep it.
            if not self.stops_at_goal and program.cell.nearest_distance == math.inf and own.met.any():
                program.cell.keep(part.images(np.flatnonzero(own.met)[:1])[0])
            program.advance(own.row(0) if is_single else own, count)
            completed[row] = program.cell.has_iterated
        return completed

    def stop(self, state: Programs) -> np.ndarray:
        return np.array([program.stop for program in state.programs])


class _FloatGenerators(_Generators, FloatAttack[GeneratorAttack, Programs]):
    def iterate(self, state: Programs, rows: np.ndarray) -> torch.Tensor:
        return torch.stack([each.cell.image(each.cell.nearest) for each in state.programs[rows]]).mul_(255)

    def distance(self, state: Programs) -> np.ndarray:
        return np.array([program.cell.nearest_distance for program in state.programs])


def _as_ask(row: int, query: Query, shape: torch.Size) -> Ask:
    images, count, is_single = query.images, query.count or 0, False
    if isinstance(images, torch.Tensor):
        if images.shape[-3:] != shape or images.ndim > 4:
            raise ValueError(f"a query must have the shape {tuple(shape)}, or be a batch of those")
        is_single, batch = images.ndim == 3, images.detach().float().reshape(-1, *shape)
        images, count = lambda rows: batch if len(rows) == len(batch) else view_rows(batch, rows), len(batch)
    elif not callable(images) or not count:
        raise TypeError(f"a Query takes a tensor, or a function and a count, not a {type(images).__name__}")
    return Ask(np.full(count, row), images, (row, is_single), False, query.without_gradient, query.loss, query.rival)
