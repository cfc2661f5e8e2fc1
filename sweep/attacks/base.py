"""The batched form of an attack, which the engine runs: it asks for images to be scored, and is told the answers.

An attack never calls a model, and the engine owns budgets, bounds, traces, snapshots and verdicts. In this form it is
written for many cells at once: all that it remembers is in its `Rows` state, and all its randomness comes from
`cells.draws()`. `square.py` is a short example. Attacks with phases are easier to write as in `generators.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from sweep.attacks.goals import NO_RIVAL, Goals, log_odds
from sweep.attacks.settings import AttackSettings
from sweep.attacks.threat import Threat
from sweep.kernels.draws import Draws
from sweep.kernels.tensors import Rows, as_input


class Feedback(Enum):
    """The most that an attack is told about an image."""

    TRANSFER = "transfer"  # nothing by the model itself, and only its surrogates' gradients
    LABELS = "labels"
    SCORES = "scores"
    GRADIENTS = "gradients"


class Stop(IntEnum):
    """Why a cell ended. In lower case, this is a row's `stop_reason`."""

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
    threat: Threat
    goals: Goals
    seed: np.ndarray
    rounds: np.ndarray  # asks answered so far
    steps: np.ndarray  # of those, the ones that completed an iteration
    queries: np.ndarray
    allowance: np.ndarray  # queries that the attack may still make
    # An image to begin at, where `has_start`. For a label-only attack it should meet the goal.
    start: torch.Tensor | None = None
    has_start: np.ndarray | None = None
    eot: Any = None  # how many draws of a random defense each gradient is the mean of

    def __len__(self) -> int:
        return len(self.seed)

    @property
    def shape(self) -> torch.Size:
        return self.clean.shape[1:]

    @property
    def bound(self) -> np.ndarray:
        """The most 8-bit levels that a value may move."""
        return np.minimum(self.threat.radius, 255).astype(np.int64)

    def draws(self) -> Draws:
        return Draws(self.seed, self.rounds)


@dataclass
class Answers(Rows):
    """What an attack is told of each image. A label-only attack gets `met` alone.

    Images past a cell's budget are not scored: they get the worst answer.
    """

    met: np.ndarray  # the goal holds, by a safe margin
    score: np.ndarray | None = None  # the log-odds of the goal
    margin: np.ndarray | None = None  # the best wrong logit's lead if any wrong class will do, and else `score`
    loss: np.ndarray | None = None  # the value of the loss that the ask named
    logits: torch.Tensor | None = None
    gradient: torch.Tensor | None = None  # of that loss, from a white-box model or from the surrogates
    grad_linf: np.ndarray | None = None


_NO_BAR = -np.inf
_ASK_DEFAULTS = {"of_surrogates": False, "without_gradient": False, "loss": log_odds, "rival": NO_RIVAL}
_ASK_DEFAULTS |= {"least_score": _NO_BAR, "least_margin": _NO_BAR}


@dataclass(frozen=True)
class Ask:
    """The images that the cells want scored in one round. They are made a few at a time, so they can outgrow memory."""

    owner: np.ndarray  # each image's cell; a cell's budget goes to its images in the order given
    images: Callable[[np.ndarray], torch.Tensor]  # from ascending positions in `owner` to [0, 1] floats
    memo: Any = None  # for `tell`
    # Each of these is one value for all images, or an array with one for each.
    of_surrogates: Any = False  # it wants only the surrogates' gradient, which is no query
    without_gradient: Any = False  # a white-box attack wants only its scores, which are far cheaper
    loss: Any = log_odds
    rival: Any = NO_RIVAL  # the class that the loss compares with
    # Below either of these, an image is of no use. The engine may then turn it down cheaply, with the worst answer.
    least_score: Any = _NO_BAR
    least_margin: Any = _NO_BAR
    levels: Callable[[np.ndarray], torch.Tensor] | None = None  # the same images as uint8, if they have 8 bits

    @classmethod
    def of_levels(
        cls, owner: np.ndarray, levels: Callable[[np.ndarray], torch.Tensor], memo: Any, **rest: Any
    ) -> "Ask":
        """Asks about uint8 images, which a small model takes as they are."""
        return cls(owner, lambda rows: as_input(levels(rows)), memo, levels=levels, **rest)

    def each(self, name: str) -> np.ndarray:
        """Gives one of those with a value for each image."""
        value = getattr(self, name)
        return value if isinstance(value, np.ndarray) else np.array([value]).repeat(len(self.owner))

    @property
    def has_bars(self) -> bool:
        return self.least_score is not _NO_BAR or self.least_margin is not _NO_BAR

    @classmethod
    def join(cls, *asks: "Ask") -> "Ask":
        """Makes one ask of several. `parts` takes it apart again."""
        starts = np.cumsum([0, *(len(ask.owner) for ask in asks)])

        def gathered(form: str, rows: np.ndarray) -> torch.Tensor:
            cuts = np.searchsorted(rows, starts)
            parts = np.flatnonzero(np.diff(cuts)).tolist()
            made = [getattr(asks[at], form)(rows[cuts[at] : cuts[at + 1]] - starts[at]) for at in parts]
            return made[0] if len(made) == 1 else torch.cat(made)

        options = {
            name: np.concatenate([ask.each(name) for ask in asks])
            for name, default in _ASK_DEFAULTS.items()
            if any(getattr(ask, name) is not default for ask in asks)
        }
        owner = np.concatenate([np.zeros(0, dtype=np.int64), *(ask.owner for ask in asks)])
        # Only queries are scored from levels, so a cell's form of input does not depend on its batch-mates' phases.
        has_levels = all(ask.levels or ask.of_surrogates is True for ask in asks)
        levels = partial(gathered, "levels") if has_levels else None
        return cls(owner, partial(gathered, "images"), asks, levels=levels, **options)

    def parts(self, answers: Answers) -> Iterator[tuple["Ask", Answers]]:
        start = 0
        for ask in self.memo:
            yield ask, answers.span(start, start + len(ask.owner))
            start += len(ask.owner)


class AttackKind:
    """What a job and the engine know of an attack, in whichever form it is written."""

    name: ClassVar[str]
    revision: ClassVar[int | str]  # part of every cell's id: raise it when results change
    settings: ClassVar[type[AttackSettings]]
    feedback: ClassVar[Feedback]
    width: ClassVar[int] = 1  # images that a cell typically asks for at once
    stops_at_goal: ClassVar[bool] = True
    asks_8_bit_images: ClassVar[bool] = True  # if not, an image counts as a success only once it is rounded
    leaves_the_ball: ClassVar[bool] = False  # it asks about images outside its bound, which are no successes
    takes_a_start: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = False  # it works at the boundary, where reduced precision would decide too much

    @classmethod
    def for_settings(cls, settings: Any) -> type["AttackKind"]:
        """Gives the attack to run, where some settings call for another algorithm under the same name."""
        return cls

    @classmethod
    def batched(cls) -> "Attack":
        """Gives the form that the engine runs."""
        raise NotImplementedError


S = TypeVar("S", bound=AttackSettings)
State = TypeVar("State", bound=Rows)


class Attack(AttackKind, ABC, Generic[S, State]):
    """An attack on many cells at once. Unless it has an `iterate`, its result is the best image that it asked about."""

    @classmethod
    def batched(cls) -> "Attack":
        return cls()

    @abstractmethod
    def start(self, cells: Cells, settings: Sequence[S]) -> State:
        """Gives the state of new cells."""

    @abstractmethod
    def ask(self, cells: Cells, state: State) -> Ask:
        """Names the next images. It must leave `state` as it is, so that a snapshot is valid while they are scored."""

    @abstractmethod
    def tell(self, cells: Cells, state: State, ask: Ask, answers: Answers) -> np.ndarray | bool:
        """Updates `state`, and says which cells have completed an iteration.

        `ask.images` reads the state afresh, so call it before changing what it reads.
        """

    def stop(self, state: State) -> np.ndarray | Stop:
        """Says which cells end before their budget without meeting the goal."""
        return Stop.NOT_YET

    def iterate(self, state: State, rows: np.ndarray) -> torch.Tensor | None:
        """Gives the current images in 0..255 levels, if the result is to be the last of those."""
        return None

    def stays_on_levels(self, state: State) -> np.ndarray | bool:
        """Says which cells ask about 8-bit images after all, which spares the engine from checking them rounded."""
        return False

    def findings(self, state: State, row: int) -> dict[str, np.ndarray]:
        """Gives what a cell has learnt, for an ensemble that runs this attack as one of its stages."""
        return {}


class FloatAttack(Attack[S, State]):
    """An attack that minimises its distance on floats. The engine looks for an 8-bit success along its `iterate`."""

    @abstractmethod
    def iterate(self, state: State, rows: np.ndarray) -> torch.Tensor: ...

    @abstractmethod
    def distance(self, state: State) -> np.ndarray:
        """Says how far each iterate is from its clean image; infinitely far if it misses the goal."""
