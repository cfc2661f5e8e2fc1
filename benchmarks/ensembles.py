"""Survivors and CPU time of `autoattack` and `cascade`, beside pyautoattack on the same images and bounds."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.references import Case, images_of, network_of, original
from sweep.attacks import ATTACKS
from sweep.attacks.goals import Goal
from sweep.engine.messages import AttackTask
from sweep.kernels.execution import Runner, torch_threads
from sweep.testing.harness import attack, runner_for, succeeded

HEADER = "case", "clean", "by", "survivors", "of them, broken by the original", "CPU seconds", "of the original's"
CASES = [
    Case("resnet4b", "linf", "2/255", 1000),
    Case("resnet4b", "linf", "4/255", 1000),
    Case("resnet4b", "l2", "0.5", 1000),
    Case("resnet20", "linf", "1/255", 200),
    Case("resnet56", "linf", "1/255", 200),
    Case("madry", "linf", "4/255", 200),
    Case("trades", "linf", "76/255", 500),
    Case("resnet4b-rounding", "linf", "2/255", 60),
    Case("resnet4b-scaled", "linf", "2/255", 60),
]


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for case in CASES:
        if names := [name for name in ("cascade", "autoattack") if only in f"{case} {name}"]:
            with torch_threads(1):
                yield from _rows(case, names)


def correct(runner: Runner, images: np.ndarray, labels: np.ndarray) -> list[int]:
    return np.flatnonzero(runner.plain(torch.from_numpy(images) / 255).argmax(dim=1).numpy() == labels).tolist()


def survivors_of(name: str, runner: Runner, images: np.ndarray, labels: np.ndarray, **settings: Any) -> set[int]:
    """Gives the images that are still classified correctly after one of our attacks, as 8-bit images."""
    clean, chosen = correct(runner, images, labels), ATTACKS[name].settings(**settings)
    tasks = [AttackTask(str(at), images[at], Goal(int(labels[at])), chosen, at, ()) for at in clean]
    verdicts = succeeded(runner, tasks, attack(name, runner, tasks))
    return {at for at, is_broken in zip(clean, verdicts, strict=True) if not is_broken}


def _rows(case: Case, names: list[str]) -> Iterator[tuple[Any, ...]]:
    (images, labels), (theirs, their_seconds) = images_of(case.model, case.count), original(case)
    runner = runner_for(network_of(case.model), images.shape[1:], fast=True)
    _, _, clean = runner.scores, runner.gradients, len(correct(runner, images, labels))
    yield case, clean, "pyautoattack", len(theirs), "", f"{their_seconds:.1f}", ""
    for name in names:
        start = time.process_time()
        ours = survivors_of(name, runner, images, labels, eps=case.eps, norm=case.norm)
        seconds = time.process_time() - start
        yield case, clean, name, len(ours), len(ours - theirs), f"{seconds:.1f}", f"1/{their_seconds / seconds:.3g}"
