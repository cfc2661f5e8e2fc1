"""Runs attacks on the engine alone, without a job or a store."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from sweep.attacks import ATTACKS
from sweep.attacks.base import AttackKind, Feedback
from sweep.attacks.goals import Goal, Goals
from sweep.engine.batcher import Batcher
from sweep.engine.messages import AttackRun, AttackTask
from sweep.images.pixels import Shape
from sweep.kernels.execution import Runner
from sweep.testing.nets import Spy, convnet

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = (3, 12, 12)
Named = str | type[AttackKind]  # a built-in attack's name, or any attack


def kind_of(name: Named) -> type[AttackKind]:
    return ATTACKS[name] if isinstance(name, str) else name


def pictures(count: int, shape: Shape = SHAPE, seed: int = 0) -> np.ndarray:
    """Uniform noise, so black and white pixels are among them."""
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def runner_for(network: nn.Module | None = None, shape: Shape = SHAPE, fast: bool = False) -> Runner:
    example = torch.from_numpy(pictures(1, shape)[0]).to(DEVICE) / 255
    return Runner(convnet(shape[0]) if network is None else network, example, fast)


def spied_on(network: nn.Module, shape: Shape = SHAPE) -> tuple[Runner, Spy]:
    """Gives a runner, and a spy that sees every query of its attacks but none of the verdicts."""
    runner = runner_for(spy := Spy(network), shape)
    runner.plain = runner_for(network, shape).plain  # type: ignore[method-assign]
    _ = runner.scores, runner.gradients  # Tuning them shows the spy many images.
    return runner, spy


def logits_of(runner: Runner, images: Sequence[np.ndarray] | np.ndarray) -> torch.Tensor:
    return runner.plain((torch.from_numpy(np.array(images)) / 255).to(DEVICE)).cpu()


def settings_for(name: Named, budget: int, **settings: Any) -> Any:
    """`budget` is in queries, and settings that the attack lacks are left out."""
    kind = kind_of(name).settings
    keys = {field.name for field in dataclasses.fields(kind)}
    settings["max_queries" if "max_queries" in keys else "steps"] = budget
    return kind(**{key: value for key, value in settings.items() if key in keys})


def tasks_for(
    runner: Runner, images: np.ndarray, settings: Any, targeted: bool = False, tau: float | None = None
) -> list[AttackTask]:
    """A target is the runner-up class, and its start is the noise image that the model is surest of."""
    ranking = logits_of(runner, images).argsort(dim=1, descending=True, stable=True).tolist()
    goals = [Goal(order[0], order[1] if targeted else None, tau) for order in ranking]
    starts: dict[int | None, np.ndarray] = {}
    if targeted:
        noise = pictures(200, images[0].shape, seed=99)
        starts.update(enumerate(noise[logits_of(runner, noise).double().log_softmax(dim=1).argmax(dim=0)]))
    return [
        AttackTask(str(row), image, goal, settings, row, (), start=starts.get(goal.target))
        for row, (image, goal) in enumerate(zip(images, goals, strict=True))
    ]


def batcher_for(
    name: Named,
    runner: Runner,
    tasks: Sequence[AttackTask],
    surrogates: Sequence[Runner] = (),
    precision: str = "float32",
) -> Batcher:
    """Without surrogates, a transfer attack is crafted on the model itself."""
    kind = kind_of(name)
    batcher = Batcher(kind, runner, surrogates or [runner] * (kind.feedback is Feedback.TRANSFER), None, precision)
    batcher.waiting.extend(tasks)
    return batcher


def finish(batcher: Batcher, tasks: Sequence[AttackTask]) -> list[Any]:
    ended = {task.key: run for task, run in batcher.run(float("inf"))}
    return [ended[task.key] for task in tasks]


def attack(
    name: Named,
    runner: Runner,
    tasks: Sequence[AttackTask],
    surrogates: Sequence[Runner] = (),
    precision: str = "float32",
) -> list[Any]:
    return finish(batcher_for(name, runner, tasks, surrogates, precision), tasks)


def succeeded(runner: Runner, tasks: Sequence[AttackTask], runs: Sequence[AttackRun]) -> list[bool]:
    logits = logits_of(runner, [run.adversarial for run in runs])
    return Goals.of([task.goal for task in tasks]).are_reached(logits).tolist()


def essence(run: AttackRun) -> tuple[Any, ...]:
    """All but the timing."""
    return run.adversarial.tobytes(), run.stop_reason, run.queries, run.steps, run.trace.tobytes()
