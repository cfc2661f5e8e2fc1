"""A run begins in the driver itself, since Ray and its workers take longer to start than a small job takes to run."""

import os
import sys
import threading
import time
from queue import Empty, SimpleQueue

import polars as pl

from sweep.driver.options import WorkerOptions
from sweep.driver.pool import Event, Place, Pool
from sweep.driver.progress import Progress
from sweep.engine.messages import Order
from sweep.job.job import Job
from sweep.kernels.devices import listed_gpus
from sweep.store.parts import scan
from sweep.store.writer import Writer

MOST_TASKS = 20_000  # More would outlast Ray's start on any model, and only leave it in the driver's memory.
_RAY_SECONDS = 10.0  # about, until its workers have a model loaded
_USEFUL_CORES = 1.5  # what one process gets out of any number of cores, on a small model
_ENDING_SECONDS = 3.0
_ENOUGH_TO_JUDGE = 2.0  # seconds of a stage


def suits(job: Job, options: WorkerOptions, writer: Writer) -> bool:
    """Says whether a run may begin in the driver, which a crash would take along.

    So a user's own method gets a worker from the start, as does every job in a store that has seen a crash.
    """
    has_ray = options.cluster or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    has_gpus = options.device == "gpu" or (options.device is None and listed_gpus())
    blocks = *job.file.attacks, *job.file.defenses, *job.file.probes
    has_own_code = any(block.factory or getattr(block, "outside", None) for block in blocks)
    if options.workers is not None or has_ray or has_gpus or has_own_code or writer.was_left_open:
        return False
    return scan(writer.layout, "errors").filter(pl.col("message").str.contains("died")).head(1).collect().is_empty()


class HeadStart(Pool):
    """One worker in a thread of the driver, which can so still time it out. It says when Ray should take over."""

    def __init__(self, progress: Progress) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A worker for each core makes up for Ray's start after this much of the driver's own time.
        self._break_even = _RAY_SECONDS / (1 - _USEFUL_CORES / max(cores, 2))
        self._progress, self._began, self._is_stopped = progress, time.monotonic(), False
        self._orders, self._events = SimpleQueue[Order | None](), SimpleQueue[Event | BaseException]()
        self._thread = threading.Thread(target=self._work, name="head-start", daemon=True)
        self._thread.start()

    def send(self, worker: int, order: Order) -> None:
        self._orders.put(order)

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        try:
            event = self._events.get(timeout=timeout)
        except Empty:
            return []
        if isinstance(event, BaseException):
            raise event
        return [(0, event)]

    def stop(self, worker: int = 0) -> None:
        """A thread that hangs cannot be ended, and is left to itself."""
        self._is_stopped = True
        self._orders.put(None)
        self._thread.join(_ENDING_SECONDS)

    def is_over(self, stage_began: float) -> bool:
        """It is once the work that is left is worth Ray's start. Budgets overstate that, so they count for less."""
        (left, by_budget), now = self._progress.seconds_left(), time.monotonic()
        if self._is_stopped:
            return True
        if now - self._began > self._break_even:
            return not 0 < left < self._break_even / 2 or now - self._began > 2 * self._break_even
        return now - stage_began > _ENOUGH_TO_JUDGE and left > self._break_even * (10 if by_budget else 1)

    def _work(self) -> None:
        from sweep.engine.worker import Worker

        try:
            worker = Worker("cpu")
            self._events.put(Place("the driver", "the thread"))
            while (order := self._orders.get()) and not self._is_stopped:
                self._events.put(worker.work(order))
        except BaseException as error:
            self._events.put(error)
