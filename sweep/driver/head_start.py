"""A run begins in the driver itself, since Ray and its workers take longer to start than a small job takes to run."""

import os
import sys
import time

from sweep.driver.options import WorkerOptions
from sweep.driver.progress import Progress
from sweep.job.job import Job
from sweep.kernels.devices import listed_gpus

_RAY_SECONDS = 10.0  # about, until its workers have a model loaded
_USEFUL_CORES = 1.5  # what one process gets out of any number of cores, on a small model
_ENOUGH_TO_JUDGE = 2.0  # seconds of a stage


def suits(job: Job, options: WorkerOptions) -> bool:
    """Says whether a run may begin in the driver.

    A user's own method gets a worker from the start, since a crash in it must not take the driver along.
    """
    has_ray = options.cluster or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    has_gpus = options.device == "gpu" or (options.device is None and listed_gpus())
    blocks = *job.file.attacks, *job.file.defenses, *job.file.probes
    has_own_code = any(block.factory or getattr(block, "outside", None) for block in blocks)
    return options.workers is None and not (has_ray or has_gpus or has_own_code)


class HeadStart:
    """Decides when the driver should hand its work over to Ray."""

    def __init__(self, progress: Progress) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A worker for each core makes up for Ray's start after this much of the driver's own time.
        self._break_even = _RAY_SECONDS / (1 - _USEFUL_CORES / max(cores, 2))
        self._progress, self._began = progress, time.monotonic()

    def is_over(self, stage_began: float) -> bool:
        """It is once the work that is left is worth Ray's start. Budgets overstate that, so they count for less."""
        (left, by_budget), now = self._progress.seconds_left(), time.monotonic()
        if now - self._began > self._break_even:
            return not 0 < left < self._break_even / 2 or now - self._began > 2 * self._break_even
        return now - stage_began > _ENOUGH_TO_JUDGE and left > self._break_even * (10 if by_budget else 1)
