"""The ask-and-tell interface. An attack never calls a model: it asks for images to be scored and is told the answers.

The engine owns budgets, bounds, traces, snapshots and verdicts. An attack is only its algorithm, written for many cells
at once: everything that it remembers lives in its `Rows` state, and all of its randomness comes from `cells.draws()`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from sweep.attacks.limits import AttackSettings
from sweep.engine.rows import Rows
from sweep.kernels.draws import Draws


class Feedback(Enum):
    """The threat model: what an attack is told."""

    LABELS = "labels"
    SCORES = "scores"
    GRADIENTS = "gradients"


class Stop(IntEnum):
    """In lower case, a row's `stop_reason`."""

    NOT_YET = 0
    ERROR = 1
    GOAL = 2
    MAX_QUERIES = 3
    STEPS = 4
    CONVERGED = 5
    NO_START = 6


@dataclass
class Cells(Rows):
    """What an attack may read about its running cells. The engine keeps the counts."""

    clean: torch.Tensor  # uint8 [cells, C, H, W]
    bound: np.ndarray  # eps in 8-bit levels
    seed: np.ndarray
    rounds: np.ndarray  # asks answered so far
    steps: np.ndarray  # of those, the ones that completed an iteration
    queries: np.ndarray
    allowance: np.ndarray  # queries that the attack may still make
    # For a label-only attack: an image that should meet the goal, where `has_start`.
    start: torch.Tensor | None = None
    has_start: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.seed)

    @property
    def shape(self) -> torch.Size:
        return self.clean.shape[1:]

    def draws(self) -> Draws:
        return Draws(self.seed, self.rounds)


@dataclass
class Answers(Rows):
    """One entry per image asked. Images past a cell's budget are not scored: they get the worst answer."""

    met: np.ndarray  # the goal holds, by a safe margin
    # Both are higher nearer the goal, and are withheld from label-only attacks. `score` is in log-odds. `margin` is the
    # best wrong logit's lead over the label's where any wrong class will do, and is `score` otherwise.
    score: np.ndarray | None = None
    margin: np.ndarray | None = None
    gradient: torch.Tensor | None = None  # of `score`, from a white-box model or from the surrogates
    steepness: np.ndarray | None = None  # its L∞


@dataclass(frozen=True)
class Ask:
    """Images to be scored. They are made a few at a time, so an ask can be far larger than memory."""

    owner: np.ndarray  # each image's cell; a cell's budget goes to its images in the order given
    images: Callable[[np.ndarray], torch.Tensor]  # ascending positions in `owner` to [0, 1] floats
    memo: Any = None  # for `tell`
    of_surrogates: np.ndarray | None = None  # images that want only the surrogates' gradient, and are not queries

    @classmethod
    def join(cls, *asks: "Ask") -> "Ask":
        """One ask for cells in different phases. `parts` takes it apart again."""
        starts = np.cumsum([0, *(len(ask.owner) for ask in asks)])

        def images(rows: np.ndarray) -> torch.Tensor:
            cuts = np.searchsorted(rows, starts)
            made = [
                ask.images(rows[first:last] - start)
                for ask, start, first, last in zip(asks, starts, cuts, cuts[1:], strict=False)
                if first < last
            ]
            return made[0] if len(made) == 1 else torch.cat(made)

        flags = [np.zeros(len(ask.owner), bool) if ask.of_surrogates is None else ask.of_surrogates for ask in asks]
        return cls(np.concatenate([ask.owner for ask in asks]), images, asks, np.concatenate(flags))

    def parts(self, answers: Answers) -> Iterator[tuple["Ask", Answers]]:
        start = 0
        for ask in self.memo:
            yield ask, answers.span(start, start + len(ask.owner))
            start += len(ask.owner)


S = TypeVar("S", bound=AttackSettings)
State = TypeVar("State", bound=Rows)


class Attack(ABC, Generic[S, State]):
    """By default an attack asks about 8-bit images, and its result is the best of them."""

    name: ClassVar[str]
    revision: ClassVar[int | str]  # part of every cell's id: raise it when results change
    settings: ClassVar[type[AttackSettings]]
    feedback: ClassVar[Feedback]
    width: ClassVar[int] = 1  # images that a cell typically asks for at once
    stops_at_goal: ClassVar[bool] = True

    @abstractmethod
    def start(self, cells: Cells, settings: Sequence[S]) -> State:
        """The state of new cells."""

    @abstractmethod
    def ask(self, cells: Cells, state: State) -> Ask:
        """Must leave `state` as it is, so that a snapshot is valid while the answers are being computed."""

    @abstractmethod
    def tell(self, cells: Cells, state: State, ask: Ask, answers: Answers) -> np.ndarray | bool:
        """Updates `state`, and says which cells have completed an iteration.

        `ask.images` reads the state afresh, so call it before changing what it reads.
        """

    def stop(self, state: State) -> np.ndarray | Stop:
        """For an attack that can end before its budget without meeting the goal."""
        return Stop.NOT_YET

    def iterate(self, state: State, rows: np.ndarray) -> torch.Tensor | None:
        """The current images in 0..255 levels, for an attack whose result is not the best image that it asked about."""
        return None

    def stays_on_levels(self, state: State) -> np.ndarray | bool:
        """Says which cells' iterates always have 8 bits, which spares the engine from checking them rounded."""
        return False


class FloatAttack(Attack[S, State]):
    """Asks about images between the 8-bit levels. The engine looks for an 8-bit success along its `iterate`."""

    @abstractmethod
    def iterate(self, state: State, rows: np.ndarray) -> torch.Tensor: ...

    @abstractmethod
    def distance(self, state: State) -> np.ndarray:
        """How far each iterate is from its clean image, in the attack's own measure; infinite if it misses the goal."""
