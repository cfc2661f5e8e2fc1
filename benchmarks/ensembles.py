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
_LEAST_SAMPLE, _SAMPLE_SECONDS = 6, 200  # of the original's time


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for case in CASES:
        if names := [name for name in ("cascade", "autoattack") if only in f"{case} {name}"]:
            with torch_threads(1):
                yield from _rows(case, names)


def correct(runner: Runner, images: np.ndarray, labels: np.ndarray) -> list[int]:
    return np.flatnonzero(runner.plain(torch.from_numpy(images) / 255).argmax(dim=1).numpy() == labels).tolist()


def survivors_of(
    name: str, runner: Runner, images: np.ndarray, labels: np.ndarray, only: set[int] | None = None, **settings: Any
) -> set[int]:
    """Gives the images that are still classified correctly after one of our attacks, as 8-bit images."""
    clean = [at for at in correct(runner, images, labels) if only is None or at in only]
    chosen = ATTACKS[name].settings(**settings)
    tasks = [AttackTask(str(at), images[at], Goal(int(labels[at])), chosen, at, ()) for at in clean]
    verdicts = succeeded(runner, tasks, attack(name, runner, tasks, precision="auto"))
    return {at for at, is_broken in zip(clean, verdicts, strict=True) if not is_broken}


def _rows(case: Case, names: list[str]) -> Iterator[tuple[Any, ...]]:
    (images, labels), (theirs, their_seconds) = images_of(case.model, case.count), original(case)
    runner = runner_for(network_of(case.model), images.shape[1:], fast=True)
    _, _, clean = runner.scores, runner.backend("gradients", "auto"), set(correct(runner, images, labels))
    yield case, len(clean), "pyautoattack", len(theirs), "", f"{their_seconds:.1f}", ""

    def timed(name: str, only: set[int]) -> tuple[set[int], float]:
        start = time.process_time()
        found = survivors_of(name, runner, images, labels, only, eps=case.eps, norm=case.norm)
        return found, time.process_time() - start

    for name in names:
        if name == "cascade":
            ours, seconds = timed(name, clean)
        else:
            # Every survivor costs the same, so a sample of them is timed. The others are taken to survive ours too.
            sample = set(sorted(theirs)[: max(_LEAST_SAMPLE, round(len(theirs) * _SAMPLE_SECONDS / their_seconds))])
            (missed, on_broken), (left, on_sample) = timed(name, clean - theirs), timed(name, sample)
            ours, seconds = missed | left | (theirs - sample), on_broken + on_sample * len(theirs) / len(sample)
        yield (
            case,
            len(clean),
            name,
            len(ours),
            len(ours - theirs),
            f"{seconds:.1f}",
            f"1/{their_seconds / seconds:.3g}",
        )
