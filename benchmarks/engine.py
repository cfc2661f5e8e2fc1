"""Whole cells on one worker, with their ends, verdicts and snapshots. It needs no Ray, Polars or pydantic."""

import pickle
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sweep.attacks import ATTACKS
from sweep.attacks.base import Feedback
from sweep.attacks.goals import Goal
from sweep.defenses.base import NoDefense
from sweep.engine.messages import AttackTask, Lane, Order, Outcome
from sweep.engine.worker import Worker
from sweep.kernels.memory import keep_freed_memory
from sweep.models.classifier import Classifier


@dataclass(frozen=True)
class Finished:
    """What became of some cells, each as an array, and the time that they took together."""

    successes: np.ndarray
    queries: np.ndarray
    is_reduced: np.ndarray
    backend: str
    seconds: float


class Engine:
    """A worker that holds one model."""

    def __init__(self, name: str, network: Classifier, device: str = "cpu") -> None:
        keep_freed_memory()
        self._name, self._models, self._worker = name, {name: pickle.dumps(network)}, Worker(device)

    def run(self, attack: dict[str, Any], images: np.ndarray, goals: list[Goal], precision: str = "auto") -> Finished:
        """`attack` is a block of a job file. Loading the model and choosing its back end are not timed."""
        kind, keys = ATTACKS[attack["name"]], {key: value for key, value in attack.items() if key != "name"}
        surrogates = (self._name,) * (kind.feedback is Feedback.TRANSFER)
        settings = kind.settings(**keys).with_helpers(surrogates)
        lane = Lane(self._name, kind, surrogates, None, "float32" if kind.feedback is Feedback.LABELS else precision)
        tasks: list[Any] = [
            AttackTask(str(seed), images[seed % len(images)], goal, settings, seed, (NoDefense(),))
            for seed, goal in enumerate(goals)
        ]
        order, done, start = Order(lane, 0, tasks, models=self._models), {}, 0.0
        while len(done) < len(tasks):
            reply = self._worker.work(order)
            if reply.error or not all(isinstance(each, Outcome) for each in reply.done):
                raise RuntimeError(reply.error or reply.done)
            done |= {int(each.key): each for each in reply.done}
            order, start = Order(lane, 1.0, snapshot_seconds=1.0), start or time.perf_counter()
        seconds, outcomes = time.perf_counter() - start, [done[seed] for seed in range(len(tasks))]
        columns = [(each.verdicts[0].success, each.run.queries or each.run.steps) for each in outcomes]
        is_reduced = np.array([each.run.precision != "float32" for each in outcomes])
        return Finished(*map(np.array, zip(*columns, strict=True)), is_reduced, outcomes[0].run.backend, seconds)


def goals_for(network: Classifier, images: np.ndarray, count: int, rank: int | None = None) -> list[Goal]:
    """The labels are the model's own answers. A target is the class of that rank, where 0 is the label."""
    logits = torch.cat([network(batch / 255) for batch in torch.from_numpy(images).split(16)])
    ranking = logits.argsort(dim=1, descending=True).tolist()
    return [Goal(order[0], rank and order[rank]) for order in (ranking[at % len(images)] for at in range(count))]


def compared(first: Finished, second: Finished) -> tuple[str, ...]:
    """Gives the successes of each, those that only one had, and the ratios of their queries and of their times."""
    only = (int((one.successes & ~other.successes).sum()) for one, other in ((first, second), (second, first)))
    return (
        *(f"{each.successes.sum()}/{len(each.successes)}" for each in (first, second)),
        " : ".join(map(str, only)),
        f"{second.queries.sum() / first.queries.sum():.3f}",
        f"{second.is_reduced.mean():.0%}",
        f"{first.seconds / second.seconds:.2f}",
    )


COMPARED = "float32", "the other", "only one's", "queries, of float32's", "cells in reduced precision", "speed-up"
