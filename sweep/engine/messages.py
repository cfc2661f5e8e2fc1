"""The messages between the driver and a worker.

The driver sends an Order with tasks, and gets a Reply with their results. A task is one piece of work, and its result
has the same `key`. Images are uint8 arrays, [C, H, W].
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.images.packing import pack_image

if TYPE_CHECKING:
    from sweep.attacks.base import AttackKind
    from sweep.attacks.goals import Goal
    from sweep.attacks.settings import AttackSettings
    from sweep.defenses.base import Defense
    from sweep.probes.base import Columns, Probe
    from sweep.training.settings import TrainingSettings

NOT_FINITE = "the model gave NaN or infinite values"
SNAPSHOT_SECONDS = 10.0


@dataclass
class AttackTask:
    """Attack one image, then judge the result under each defense."""

    key: str
    clean: np.ndarray
    goal: Goal
    settings: AttackSettings
    seed: int
    defenses: tuple[Defense, ...]
    snapshot: bytes | None = None
    start: np.ndarray | None = None  # an image of the target class, for a label-only attack


@dataclass
class JudgeTask:
    """Judge a stored adversarial image under each defense or, without one, classify the clean image."""

    key: str
    clean: np.ndarray
    defenses: tuple[Defense, ...]
    adversarial: np.ndarray | None = None
    goal: Goal | None = None
    logits: np.ndarray | None = None  # the plain model's, of the adversarial image behind the first defense


@dataclass
class ProbeTask:
    """Measure one part of a probe's views of a stored adversarial image or, without one, of the clean image."""

    key: str
    clean: np.ndarray
    adversarial: np.ndarray | None
    goal: Goal
    probe: Probe
    part: int
    seed: int
    second: np.ndarray | None = None  # another attack's image


@dataclass
class TrainTask:
    """Train one model on these images."""

    key: str
    classifier: bytes  # pickled
    images: np.ndarray
    labels: np.ndarray
    settings: TrainingSettings
    adversary: tuple[int, int] | None = None  # for Madry training: PGD's L∞ bound in 8-bit levels, and its steps
    keeps_statistics: bool = False  # train in eval mode, as a few images would spoil batch norm's statistics
    snapshot: bytes | None = None


Task = AttackTask | JudgeTask | ProbeTask | TrainTask
Resumable = AttackTask | TrainTask


@dataclass(frozen=True)
class Failure:
    key: str
    message: str


@dataclass(frozen=True)
class Verdict:
    """Holds the plain model's answer for one image behind one defense."""

    predicted: int
    confidence: float
    top5: list[int]
    success: bool | None = None
    p_label: float | None = None
    p_target: float | None = None
    defended_noise_rate: float | None = None
    repeatable: bool | None = None  # whether a second pass agreed; only a few clean images get one


@dataclass(frozen=True)
class AttackRun:
    """Holds what an attack found for one image, and what that cost."""

    adversarial: np.ndarray
    stop_reason: str
    queries: int
    steps: int
    seconds: float
    trace: np.ndarray  # one row per point: queries, score, met, l2, linf
    backend: str
    zero_gradients: int | None = None
    stage: str | None = None  # of an ensemble: the one that succeeded
    logits: np.ndarray | None = None  # the plain model's, of the adversarial image behind the first defense
    precision: str = "float32"  # the least that any answer to it was in


@dataclass(frozen=True)
class Outcome:
    """Is the result of an AttackTask or, without a `run`, of a JudgeTask."""

    key: str
    verdicts: list[Verdict | Failure]  # one per defense
    noise: dict[str, float | None]
    device: str
    run: AttackRun | None = None
    image: dict[str, Any] | None = None  # the run's, as the store's columns

    @classmethod
    def of(cls, key: str, verdicts: Any, noise: dict[str, float | None], device: str, run: AttackRun | None) -> Outcome:
        """Packs a run for the driver, which would otherwise do that for every worker."""
        if run is None:
            return cls(key, verdicts, noise, device)
        bare = replace(run, adversarial=run.adversarial[:0], logits=None)
        return cls(key, verdicts, noise, device, bare, pack_image(run.adversarial))


@dataclass(frozen=True)
class Measured:
    key: str
    columns: Columns
    passes: int
    seconds: float
    backend: str


@dataclass(frozen=True)
class Trained:
    key: str
    weights: bytes  # the bare network's state dict, as safetensors
    curve: list[dict[str, float]]


Result = Outcome | Measured | Trained | Failure


def failure_in(result: Result) -> Failure | None:
    """Gives the failure if nothing came of a task: it failed itself, or under every defense."""
    parts = result.verdicts if isinstance(result, Outcome) else [result]
    failures = [part for part in parts if isinstance(part, Failure)]
    return failures[0] if failures and len(failures) == len(parts) else None


@dataclass(frozen=True)
class Lane:
    """A lane is the tasks that can share a batch: one model's attack, judging or probing. Training has no model."""

    model: str | None = None
    attack: type[AttackKind] | None = None
    surrogates: tuple[str, ...] = ()
    defense: Defense | None = None  # that an adaptive attack runs through
    precision: str = "float32"  # that the job asks of the attack

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, *self.surrogates) if self.model else ()


@dataclass
class Order:
    """Take these tasks, hand `release` of the held ones back, and work for `seconds`."""

    lane: Lane
    seconds: float
    tasks: list[Task] = field(default_factory=list)
    release: int = 0
    models: dict[str, Any] = field(default_factory=dict)  # pickled classifiers, unless they are resident
    snapshot_seconds: float = SNAPSHOT_SECONDS


@dataclass
class Reply:
    done: list[Result] = field(default_factory=list)
    snapshots: dict[str, bytes] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)  # tasks handed back unfinished, through no fault of theirs
    dropped: list[str] = field(default_factory=list)  # after an error, every task that the worker held
    error: str = ""
    cannot_load: bool = False  # the error is that this worker cannot load the lane's models
    cannot_run: bool = False  # the error is that no worker could run the lane
    queries: int = 0
    rounds: int = 0  # completed; a release loses the one under way
    seconds: float = 0.0
    max_in_flight: int = 1  # how many tasks the worker should hold to stay busy
    resident: frozenset[str] = frozenset()  # the models that it has loaded
    notes: list[str] = field(default_factory=list)  # about the lane's model
    machine_notes: list[str] = field(default_factory=list)
