"""Workers as Ray actors: one per GPU where there are any, or else the CPU cores split between them.

On a cluster, more actors are asked for than fit. Those that wait are the autoscaler's demand, start on any node that
joins, and vanish with the driver, as a standing request for resources would not.
"""

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray

from sweep.driver.actor import code_digest
from sweep.driver.options import WorkerOptions, Seat, plan_seat
from sweep.driver.pool import Death, Event, Joined, Place
from sweep.driver.ray_private import cpu_quota
from sweep.driver.ray_session import ray_session
from sweep.driver.remote import actor_class
from sweep.engine.messages import Order
from sweep.errors import InputError, describe
from sweep.search_path import user_folders

_LEAST_DEMAND = 4
_FAILED_STARTS = 10


@dataclass
class _Member:
    actor: Any
    calls: deque[Any] = field(default_factory=deque)
    node: str | None = None  # until it has joined
    place: Place | None = None


class RayPool:
    def __init__(self, options: WorkerOptions, *, can_grow: bool) -> None:
        self._options, self._can_grow = options, can_grow
        self._seat, self._capacity = Seat(0, 0), 0
        self._members: dict[int, _Member] = {}
        self._numbers = itertools.count()
        self._code = code_digest()
        folders, searched = user_folders(), set(map(os.path.realpath, sys.path))
        self._actor_class: Any = ray.remote(actor_class(folders, [each for each in folders if each in searched]))
        self._memory_share = 1.0
        self._failed_starts = self._wanted = 0

    def fit(self, tasks: int) -> bool:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        before, self._seat = self._seat, plan_seat(nodes, self._options, tasks)
        self._capacity = self._seat.count_on(nodes)
        if not self._can_grow and self._capacity < (self._options.workers or 1):
            raise InputError(self.shortage())
        if self._seat != before:
            self.close()
        return self._seat != before

    def want(self, count: int) -> None:
        waiting = [number for number, member in self._members.items() if member.node is None]
        room, self._wanted = self._capacity, count
        if self._can_grow:
            room = self._options.workers or max(room, 2 * (len(self._members) - len(waiting)), _LEAST_DEMAND)
        target = min(count, room, self._options.workers or room)
        while len(self._members) < target:
            self._spawn()
        while len(self._members) > target and waiting:
            self.dismiss(waiting.pop())

    def starting(self) -> int:
        joined = sum(member.node is not None for member in self._members.values())
        # A second worker is asked for as soon as a task fails on the first.
        return min(self._capacity, self._options.workers or self._capacity, max(2, self._wanted)) - joined

    def shortage(self) -> str:
        seat, total, free = self._seat, ray.cluster_resources(), ray.available_resources()
        name, need = ("GPU", seat.gpus) if seat.gpus else ("CPU", seat.cpus)
        each = f"{need} {name}" + (f" and {seat.memory / 2**30:.1f} GiB" if seat.memory else "")
        place = "the cluster" if self._can_grow else "this machine"
        return (
            f"{f'--workers {self._options.workers}: each' if self._options.workers else 'a worker'} needs {each}, and "
            f"{place} has {total.get(name, 0):g} {name}s, of which {free.get(name, 0):g} are free"
        )

    def share(self, model: bytes) -> Any:
        return ray.put(model)

    def send(self, worker: int, order: Order) -> None:
        member = self._members[worker]
        member.calls.append(member.actor.work.remote(order))

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        oldest = {member.calls[0]: number for number, member in self._members.items() if member.calls}
        if not ray.wait(list(oldest), timeout=timeout)[0]:
            return []
        ready = [oldest[call] for call in ray.wait(list(oldest), num_returns=len(oldest), timeout=0)[0]]
        return [(number, event) for number in ready if (event := self._next_event(number))]

    def dismiss(self, worker: int) -> None:
        ray.kill(self._members.pop(worker).actor)

    def close(self) -> None:
        for number in list(self._members):
            self.dismiss(number)

    def _spawn(self) -> None:
        # Ray's own retries stay off: they would replay orders on an actor that has lost its state.
        seat = self._seat
        kind = self._actor_class.options(num_cpus=seat.cpus, num_gpus=seat.gpus, memory=seat.memory)
        actor = kind.remote("cuda" if seat.gpus else "cpu", max(1, seat.cpus), self._memory_share)
        self._members[next(self._numbers)] = _Member(actor, deque([actor.introduce.remote()]))

    def _next_event(self, number: int) -> Event | None:
        member = self._members[number]
        try:
            answer = ray.get(member.calls.popleft())
        except ray.exceptions.RayError as error:
            self.dismiss(number)
            return self._death(member, error)
        if member.node is not None:
            return answer
        member.node, gpus, code = answer
        if code != self._code:
            raise InputError("a node has another version of advsweep than the driver; install the same one everywhere")
        self._failed_starts = 0
        member.place = self._place(member.node, gpus)
        return Joined(member.place)

    def _place(self, node_id: Any, gpus: list[str]) -> Place:
        """A worker on the CPU takes its node's first free number, and so that of the worker which it replaces."""
        node, taken = f"node {node_id[:8]}", {member.place for member in self._members.values()}
        names = [f"GPU {gpus[0]}"] if gpus else (f"CPU worker {number}" for number in itertools.count())
        return next(place for name in names if (place := Place(node, name)) not in taken or gpus)

    def _death(self, member: _Member, error: Exception) -> Death | None:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            self._memory_share /= 2
        # What a worker raised comes wrapped in its traceback.
        text = describe(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else str(error)
        reason = " ".join(text.split())[-400:]
        if member.node is not None:
            return Death(reason, not any(node["Alive"] and node["NodeID"] == member.node for node in ray.nodes()))
        self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS and not any(each.node for each in self._members.values()):
            raise InputError(f"workers cannot start; is advsweep installed on every node? {reason}")
        return None


@contextmanager
def ray_pool(options: WorkerOptions) -> Iterator[RayPool]:
    can_grow = bool(options.cluster) or ray.is_initialized()
    with ray_session(options.cluster, max(_own_cores(), options.workers or 0), [] if can_grow else options.worker_gpus()):
        pool = RayPool(options, can_grow=can_grow)
        try:
            yield pool
        finally:
            pool.close()


def _own_cores() -> int:
    """Physical cores, within a container's quota and a batch scheduler's affinity mask."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(filter(None, [allowed, psutil.cpu_count(logical=False), cpu_quota()])))
