"""Runs another library's attack on a batch at a time, and then bounds and rounds the images that it returns."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from sweep.attacks.base import Feedback
from sweep.attacks.goals import Goals
from sweep.attacks.outside import Outside
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.judge import Ended, settle
from sweep.engine.messages import AttackRun, AttackTask, Failure
from sweep.engine.oracle import Oracle
from sweep.kernels.backends import PLAIN
from sweep.kernels.draws import Draws
from sweep.kernels.errors import CannotRun
from sweep.kernels.execution import Disagreement, Runner
from sweep.kernels.time_slices import SlicedCall

# Rounding undoes half of the successes of an attack that stops at the boundary, so their noise is stretched in turn.
_STRETCHES = 1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4, 6
_TOLERANCE = 0.01  # of the pixel range, or of the bound

log = logging.getLogger(__name__)


class _LentModel(nn.Module):
    """The defended model as the function gets it. `train()` or `to()` on it cannot reach the one that judges."""

    def __init__(self, forward: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self.forward = lambda images: forward(images)  # A copy of the module then shares it.
        self.anchor = nn.Parameter(torch.zeros(1, device=device))  # Libraries look for the device in a parameter.
        self.eval()


class OutsideBatcher:
    """Stands in for a `Batcher`. A batch has no snapshots: one that is interrupted starts again."""

    def __init__(self, kind: type[Outside], runner: Runner, defense: Defense | None = None) -> None:
        self.kind, self.runner = kind, runner
        self.oracle = Oracle(runner, (), defense or NoDefense(), Feedback.GRADIENTS)
        self.capacity, self.rounds = runner.largest_batch, 0
        self.waiting: deque[AttackTask] = deque()
        self._batch: list[AttackTask] = []
        self._call: SlicedCall | None = None
        self._queries = 0  # of this batch

    def __len__(self) -> int:
        return len(self._batch) + len(self.waiting)

    def run(self, seconds: float) -> list[tuple[AttackTask, AttackRun | Failure]]:
        deadline, results = time.perf_counter() + seconds, []
        while len(self) and time.perf_counter() < deadline:
            self._call = call = self._call or self._begin()
            if call.run(deadline):
                results += self._finish(call)
                self._batch, self._call, self.rounds = [], None, self.rounds + 1
        return results

    def release(self, count: int) -> dict[str, bytes | None]:
        """Gives up waiting cells, and the batch under way only if all are asked for."""
        if self._call is not None and count >= len(self):
            self._call.abandon()
            self.waiting.extend(self._batch)
            self._batch, self._call = [], None
        return {self.waiting.pop().key: None for _ in range(min(count, len(self.waiting)))}

    def _begin(self) -> SlicedCall:
        def kind_of(task: AttackTask) -> tuple[Any, ...]:
            return task.settings, task.goal.target is None

        first: Any = self.waiting[0]
        self._batch = [task for task in self.waiting if kind_of(task) == kind_of(first)][: self.capacity]
        taken, self._queries = {task.key for task in self._batch}, 0
        self.waiting = deque(task for task in self.waiting if task.key not in taken)

        def classes(name: str) -> torch.Tensor:
            return torch.tensor([getattr(task.goal, name) for task in self._batch], device=self.runner.device)

        arguments = _LentModel(self._forward, self.runner.device), self._clean() / 255, classes("label")
        aims = {} if first.goal.target is None else {"targets": classes("target")}
        return SlicedCall(lambda: self.kind.call(first.settings, *arguments, **aims), self.runner.device)

    def _clean(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([task.clean for task in self._batch])).to(self.runner.device)

    def _forward(self, images: torch.Tensor) -> torch.Tensor:
        assert self._call is not None
        self._call.checkpoint()
        draws = Draws(np.array([self._batch[0].seed], np.uint64), np.array([self._queries]))
        self._queries, self.oracle.queries = self._queries + len(images), self.oracle.queries + len(images)
        defense = self.oracle.defense.drawn(draws.bits("defense", len(images))[0])
        # Some libraries compute in float64.
        return self.runner.differentiable(defense.apply_with_gradient(images.float(), fast=False))

    @torch.no_grad()
    def _finish(self, call: SlicedCall) -> list[tuple[AttackTask, AttackRun | Failure]]:
        tasks, clean, threat = self._batch, self._clean(), self._batch[0].settings.threat
        levels = self._as_levels(call.result, clean)
        is_finite = levels.flatten(1).isfinite().all(dim=1).tolist()
        noise = torch.where(levels.isfinite(), levels - clean, 0)
        if (threat.distance(noise) > threat.radius * (1 + _TOLERANCE)).any():
            log.warning("%s returned images outside its bound, which were projected onto it", self.kind.name)

        def rounded(stretch: float, rows: slice = slice(None)) -> np.ndarray:
            return threat.round(noise[rows] * stretch + clean[rows], clean[rows]).to(torch.uint8).cpu().numpy()

        goals, queries = Goals.of([task.goal for task in tasks]), math.ceil(self._queries / len(tasks))
        logits = self.runner.plain(self.oracle.defense.apply((noise + clean) / 255))
        score, has_moved = goals.assess(logits).score, noise.flatten(1).any(dim=1).tolist()
        ended = []
        for row, (task, image) in enumerate(zip(tasks, rounded(1), strict=True)):
            trace = np.array([[queries, score[row], 0, 0, 0]], dtype=np.float64)[:queries]
            run = AttackRun(image, "steps", queries, 1, call.seconds / len(tasks), trace, PLAIN)
            # A success may lie on the boundary itself, so it is enough that the goal is near.
            is_near = has_moved[row] and not self.oracle.defense.is_random and _is_near(logits[row], task)
            spares = [rounded(each, slice(row, row + 1))[0] for each in _STRETCHES] if is_near else []
            ended.append(
                Ended(task, run if is_finite[row] else Failure(task.key, f"{self.kind.name} gave NaN"), spares)
            )
        while True:
            try:
                return settle(
                    [Ended(each.task, each.run, list(each.spares)) for each in ended], self.oracle, self.runner
                )
            except Disagreement:  # The function met only the plain model, so its images stand.
                continue

    def _as_levels(self, returned: Any, clean: torch.Tensor) -> torch.Tensor:
        name = self.kind.name
        if not isinstance(returned, torch.Tensor | np.ndarray):
            raise CannotRun(
                f"{name} must return the images as a tensor or an array, not as a {type(returned).__name__}"
            )
        images = torch.as_tensor(returned).detach().to(clean.device, torch.float32)
        if images.shape != clean.shape:
            raise CannotRun(f"{name} returned the shape {tuple(images.shape)} for images of {tuple(clean.shape)}")
        # An attack that does not clip may pass the range a little, but not as far as levels or normalised pixels do.
        if (images - images.clamp(0, 1)).nan_to_num(0, 0, 0).abs().mean() > 10 * _TOLERANCE:
            raise CannotRun(f"{name} must return pixels in [0, 1], as it was given; the model normalises them itself")
        return images.clamp(0, 1).where(images.isfinite(), torch.nan) * 255


def _is_near(logits: torch.Tensor, task: AttackTask) -> bool:
    """Says whether the wanted class is first, or all but level with the first."""
    goal, first = task.goal, logits.max()
    wanted = logits[goal.target] if goal.target is not None else logits[torch.arange(len(logits)) != goal.label].max()
    return bool(first - wanted <= 1e-3 * logits.abs().max())
