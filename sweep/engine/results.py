"""From the cells that have ended to their results, each classified by the plain model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sweep.attacks.goals import Goals
from sweep.engine.messages import AttackRun, AttackTask, Failure
from sweep.engine.oracle import Oracle
from sweep.kernels.execution import Runner

_SCORE, _MET = 1, 2  # columns of a trace, which l2 and linf follow
_DENIED = (
    "its success did not hold when the stored image was classified again; "
    "the model must give the same answer each time, and an attack must ask about 8-bit images within its bound"
)


@dataclass
class Ended:
    """A cell that has made its last query."""

    task: AttackTask
    run: AttackRun | Failure
    spares: list[np.ndarray]  # the images to try in turn, if the run's own is no success

    @property
    def best_score(self) -> float:
        """The highest score that the attack was told."""
        return self.run.trace[-1, _SCORE] if isinstance(self.run, AttackRun) and len(self.run.trace) else np.nan


def settle(ended: Sequence[Ended], oracle: Oracle, runner: Runner) -> list[tuple[AttackTask, AttackRun | Failure]]:
    """Gives each cell's result with its logits. Raises Disagreement if the attack was told something else."""
    results = {each.task.key: each.run for each in ended}
    trying = [(each, each.run.adversarial) for each in ended if isinstance(each.run, AttackRun)]
    while trying:
        batch, trying = trying[: runner.plain_batch_size], trying[runner.plain_batch_size :]
        goals = Goals.of([each.task.goal for each, _ in batch])
        images = (torch.from_numpy(np.stack([image for _, image in batch])) / 255).to(runner.device)
        clean, best_scores = [each.task.clean for each, _ in batch], np.array([each.best_score for each, _ in batch])
        logits = oracle.verdict_logits(images, clean, goals, best_scores)
        for (each, image), own, won in zip(batch, logits.float().cpu().numpy(), goals.are_reached(logits), strict=True):
            assert isinstance(each.run, AttackRun)
            if won or image is each.run.adversarial:
                run = replace(each.run, adversarial=image, logits=own)
                results[each.task.key] = _ending_at(run, each.task, won)
            if not won and each.spares:
                trying.append((each, each.spares.pop(0)))
            elif not won and each.run.trace[-1:, _MET].any() and not oracle.defense_is_random:
                runner.run_images_alone()
                results[each.task.key] = Failure(each.task.key, _DENIED)
    return [(each.task, results[each.task.key]) for each in ended]


def _ending_at(run: AttackRun, task: AttackTask, won: bool) -> AttackRun:
    """Makes the trace end at the result, which for an attack such as PGD is an image that it never asked about."""
    noise, trace = run.adversarial.astype(np.int32) - task.clean, run.trace.copy()
    sizes = np.sqrt(np.square(noise).sum()) / 255, np.abs(noise).max() / 255
    trace[-1:, _MET:] = won or trace[-1:, _MET].any(), *sizes
    return replace(run, trace=trace)
