"""How busy the driver keeps 256 simulated actors. Planning, decoding, snapshots and the store are real.

The actors' rates are assumptions about an H100, and were not measured.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.driver import BOUNDS, photo_job
from benchmarks.simulation import SimulatedPool, grid_job
from sweep.driver import scheduler
from sweep.engine.messages import AttackTask

HEADER = "work", "cells", "seconds", "attacks a second", "busy"
ACTORS = 256
_FAILING = 0.284  # the share of paper 1's EA runs that used all of their generations
_SHRINKING = 30
_LONGEST_SECONDS = 1800 / _SHRINKING  # such a run is taken to need half an hour of a GPU
_SNAPSHOT_BYTES = 60 * 3 * 224 * 224

Case = tuple[dict[str, Any], SimulatedPool, float]  # with the length of a turn


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, case in (each for each in _CASES.items() if only in each[0]):
        with tempfile.TemporaryDirectory() as folder:
            job, pool, turn = case(Path(folder))
            with mock.patch.object(scheduler, "TURN_SECONDS", turn):
                cells = pool.run(job, Path(folder) / "store").computed
        starts, lengths = np.array(pool.work).T
        seconds = max(pool.ended) - starts.min()
        busy = lengths.sum() / ACTORS / seconds
        yield name, f"{cells:,}", f"{seconds:.0f}", f"{cells / seconds:,.0f}", f"{busy:.1%}"


def _paper1(folder: Path) -> Case:
    job = grid_job(folder, 100, 224, 12) | {"attacks": [{"name": name, "target": 1} for name in ("ea", "bim")]}
    return job, SimulatedPool(ACTORS, _seconds, 4, _SNAPSHOT_BYTES // 1000), scheduler.TURN_SECONDS / _SHRINKING


def _pgd(folder: Path) -> Case:
    """ResNet-50 is taken to make 3,000 gradients a second."""
    job = photo_job(folder) | {"attacks": [{"name": "pgd", "eps": BOUNDS}]}
    return job, SimulatedPool(ACTORS, lambda _: 10 / 3000, 32, 6 * 3 * 224 * 224), scheduler.TURN_SECONDS


def _square(rate: float, mean_queries: float, images: int, folder: Path) -> Case:
    def seconds(task: AttackTask) -> float:
        return min(5000, np.random.default_rng(task.seed).exponential(mean_queries)) / rate

    job = grid_job(folder, images, 32, 1) | {"attacks": [{"name": "square"}]}
    return job, SimulatedPool(ACTORS, seconds, 32, 13_000), scheduler.TURN_SECONDS


_CASES = {
    "paper 1": _paper1,
    "PGD-10, ResNet-50": _pgd,
    "Square, a robust WRN-28-10": partial(_square, 4000, 5000, 20_000),
    "Square, ResNet-20": partial(_square, 150_000, 300, 20_000),
}


def _seconds(task: AttackTask) -> float:
    """The EA's successes are taken to be log-uniform from 5% of its budget to all of it."""
    if task.settings.step_limit == 5:
        return 0.001
    fails, share = np.random.default_rng(task.seed).random(2)
    return _LONGEST_SECONDS * (1 if fails < _FAILING else 0.05**share)
