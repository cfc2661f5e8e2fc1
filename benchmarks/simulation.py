"""The real planner, driver and store, with workers that only let time pass."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import sweep
from sweep.driver.executor import Executor
from sweep.driver.pool import Event, Place, Pool
from sweep.engine.messages import AttackRun, AttackTask, Order, Outcome, Reply, Task, Verdict
from sweep.kernels.memory import keep_freed_memory

_NETWORK = """
import torch
def build(classes=10):
    head = torch.nn.Linear(12, classes)
    head.bias.data[0] = 10
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), head)
"""
_LOAD_SECONDS = 0.1
_TRACE = np.array([[queries, 0, queries == 10, 1, 1] for queries in range(1, 11)], dtype=float)  # as PGD-10's is
_NOISE = {"l2": 1.0, "linf": 0.03}


def grid_job(folder: Path, images: int, side: int, models: int) -> dict[str, Any]:
    """Every label is 0, which the simulated workers answer for any clean image."""
    (folder / "net.py").write_text(_NETWORK)
    pixels = np.random.default_rng(0).integers(0, 256, (images, side, side, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=pixels, labels=np.zeros(images, int))
    model = {"factory": f"{folder}/net.py:build", "check_accuracy": False}
    blocks = [{"name": f"model {number}", "args": {"classes": 2 + number}, **model} for number in range(models)]
    return {"name": "grid", "images": {"path": str(folder / "images.npz")}, "models": blocks}


class SimulatedPool(Pool):
    def __init__(
        self, size: int, seconds_of: Callable[[AttackTask], float], max_in_flight: int, snapshot_bytes: int = 0
    ) -> None:
        """A worker's time is shared evenly between the attacks that it holds."""
        self.size, self._seconds_of, self._max_in_flight, self._snapshot = (
            size,
            seconds_of,
            max_in_flight,
            bytes(snapshot_bytes),
        )
        self.work: list[tuple[float, float]] = []  # when each slice of attacks began, and how long it took
        self.ended: list[float] = []
        self._left: dict[str, float] = {}
        self._saved_at: dict[str, float] = {}
        self._held: list[dict[str, Task]] = [{} for _ in range(size)]
        self._free_at, self._resident = [0.0] * size, [frozenset[str]()] * size
        self._due: list[tuple[float, int, int, Event]] = [
            (0, -worker, worker, Place("simulated", str(worker))) for worker in range(size)
        ]
        self._numbers = itertools.count(1)
        heapq.heapify(self._due)

    def run(self, job: dict[str, Any], out: Path) -> Any:
        keep_freed_memory()  # as the command does
        with (
            mock.patch.object(Executor, "_pool", self),
            mock.patch("sweep.driver.scheduler.IDLE_SECONDS", 1e9),
        ):
            return sweep.run(job, out, workers=self.size)

    def stop(self, worker: int) -> None:
        raise RuntimeError("a simulated worker timed out")

    def send(self, worker: int, order: Order) -> None:
        start, held = max(time.monotonic(), self._free_at[worker]), self._held[worker]
        start += _LOAD_SECONDS * len(order.models)
        self._resident[worker] |= set(order.models)
        reply = Reply(max_in_flight=self._max_in_flight, resident=self._resident[worker])
        held |= {task.key: task for task in order.tasks}
        reply.released = [held.popitem()[0] for _ in range(min(order.release, len(held)))]
        if order.lane.attack is None:
            reply.done, reply.max_in_flight = [_outcome(held.popitem()[1]) for _ in range(len(held))], 1024
        elif order.seconds:
            self._attack(held, order, start, reply)
        due = [key for key in held if start > self._saved_at.setdefault(key, start) + order.snapshot_seconds]
        if self._snapshot and order.lane.attack:
            reply.snapshots = dict.fromkeys([*due, *reply.released], self._snapshot)
            self._saved_at |= dict.fromkeys(due, start)
        self._free_at[worker] = start + reply.seconds
        heapq.heappush(self._due, (self._free_at[worker], next(self._numbers), worker, reply))

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        time.sleep(max(0, min(timeout, self._due[0][0] - time.monotonic())) if self._due else timeout)
        events = []
        while self._due and self._due[0][0] <= time.monotonic():
            events.append(heapq.heappop(self._due)[2:])
        return events

    def _attack(self, held: dict[str, Any], order: Order, start: float, reply: Reply) -> None:
        for key in held.keys() - self._left.keys():
            self._left[key] = self._seconds_of(held[key])
        shortest_first, each = deque(sorted(held, key=self._left.__getitem__)), 0.0
        while shortest_first and reply.seconds < order.seconds:
            needed = (self._left[shortest_first[0]] - each) * len(shortest_first)
            spent = min(needed, order.seconds - reply.seconds)
            each, reply.seconds = each + spent / len(shortest_first), reply.seconds + spent
            if spent < needed:
                break
            del self._left[shortest_first[0]]
            reply.done.append(_outcome(held.pop(shortest_first.popleft())))
            self.ended.append(start + reply.seconds)
        for key in shortest_first:
            self._left[key] -= each
        reply.rounds, reply.queries = 100, len(reply.done)
        self.work.append((start, reply.seconds))


def _outcome(task: Any) -> Outcome:
    if not isinstance(task, AttackTask):
        return Outcome(task.key, [Verdict(0, 0.9, [0, 1])] * len(task.defenses), {}, "simulated")
    run = AttackRun(task.clean[:0], "goal", 1, 1, 0.0, _TRACE, "simulated")
    # A worker would have packed it, and Ray would copy it once.
    image = dict(zip(("channels", "height", "width"), task.clean.shape, strict=True), pixels=task.clean.tobytes())
    verdicts = [Verdict(1, 0.9, [1, 0], True, 0.1)] * len(task.defenses)
    return Outcome(task.key, verdicts, dict(_NOISE), "simulated", run, image)
