"""The pool whose workers are Ray actors: one for each GPU if there are any, or else a share of the cores each.

On a cluster, more actors are asked for than fit. Those that wait are the autoscaler's demand, start on any node that
joins, and vanish with the driver, as a standing request for resources would not.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import ray

from sweep.driver.actor import actor_class, code_digest
from sweep.driver.options import WorkerOptions
from sweep.driver.pool import Death, Event, Place, Pool
from sweep.driver.ray_private import cpu_quota
from sweep.driver.ray_session import ray_session
from sweep.engine.messages import Order
from sweep.errors import InputError, describe

_ACTOR_BYTES = 3 * 2**30
_LEAST_DEMAND = 4  # actors that a cluster is asked for, however small it is now
_FAILED_STARTS = 10  # in a row, after which the run gives up


@dataclass(frozen=True)
class Resources:
    """Says what each actor reserves from Ray."""

    cpus: int
    gpus: int
    memory: int = 0

    def count_on(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """Counts the actors that fit on the nodes."""
        needs = {name: need for name, need in (("CPU", self.cpus), ("GPU", self.gpus), ("memory", self.memory)) if need}
        return sum(min(int(node.get(name, 0) // need) for name, need in needs.items()) for node in nodes)


def plan_resources(nodes: Sequence[Mapping[str, float]], options: WorkerOptions, tasks: int) -> Resources:
    """Sizes an actor. One core each is the fastest split, so it gets more only when tasks or memory are short."""
    if options.device == "gpu" or (options.device is None and any(node.get("GPU") for node in nodes)):
        return Resources(0, 1)
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    memory = 0 if options.workers else int(min([_ACTOR_BYTES, *(node.get("memory", 0) for node in nodes)]))
    count = min(Resources(1, 0, memory).count_on(nodes), options.workers or tasks)
    most_cpus = int(min((node["CPU"] for node in nodes), default=1))
    sizes = (Resources(cpus, 0, memory) for cpus in range(most_cpus, 0, -1))
    return next(size for size in sizes if size.count_on(nodes) >= count)


class RayPool(Pool):
    def __init__(self, options: WorkerOptions, *, on_cluster: bool) -> None:
        self._options, self._on_cluster = options, on_cluster
        self._resources, self._capacity = Resources(0, 0), 0
        self._actor_class, self._code, self._numbers = actor_class(), code_digest(), itertools.count()
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, deque[Any]] = {}  # each actor's unanswered ones, the oldest first
        self._ready: dict[int, tuple[str, Place]] = {}  # with Ray's id of the node
        self._memory_share = 1.0  # is halved for new actors whenever Ray kills one for its memory
        self._failed_starts = self._requested = 0

    def split_cores(self, tasks: int) -> bool:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        before, self._resources = self._resources, plan_resources(nodes, self._options, tasks)
        self._capacity = self._resources.count_on(nodes)
        if not self._on_cluster and self._capacity < (self._options.workers or 1):
            raise InputError(self.shortage())
        if self._resources != before:
            self.close()
        return self._resources != before

    def request(self, count: int) -> None:
        waiting = [number for number in self._actors if number not in self._ready]
        room, self._requested = self._capacity, count
        if self._on_cluster:
            room = max(room, 2 * len(self._ready), _LEAST_DEMAND)
        target = min(count, self._options.workers or room)
        while len(self._actors) < target:
            self._start_actor()
        while len(self._actors) > target and waiting:
            self.stop(waiting.pop())

    def starting(self) -> int:
        # A second worker is asked for as soon as a task fails on the first.
        return min(self._capacity, self._options.workers or self._capacity, max(2, self._requested)) - len(self._ready)

    def shortage(self) -> str:
        each, total, free = self._resources, ray.cluster_resources(), ray.available_resources()
        name, count = ("GPU", each.gpus) if each.gpus else ("CPU", each.cpus)
        who = f"--workers {self._options.workers}: each" if self._options.workers else "a worker"
        need = f"{count} {name}" + (f" and {each.memory / 2**30:.1f} GiB" if each.memory else "")
        where = "the cluster" if self._on_cluster else "this machine"
        has = f"{total.get(name, 0):g} {name}s, of which {free.get(name, 0):g} are free"
        return f"{who} needs {need}, and {where} has {has}"

    def share(self, model: bytes) -> Any:
        return ray.put(model)

    def send(self, worker: int, order: Order) -> None:
        self._calls[worker].append(self._actors[worker].work.remote(order))

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        oldest = {calls[0]: number for number, calls in self._calls.items() if calls}
        if not ray.wait(list(oldest), timeout=timeout)[0]:
            return []
        answered = [oldest[call] for call in ray.wait(list(oldest), num_returns=len(oldest), timeout=0)[0]]
        return [(number, event) for number in answered if (event := self._next_event(number))]

    def stop(self, worker: int) -> None:
        del self._calls[worker]
        self._ready.pop(worker, None)
        ray.kill(self._actors.pop(worker))

    def close(self) -> None:
        for number in list(self._actors):
            self.stop(number)

    def _start_actor(self) -> None:
        # Ray's own retries stay off: they would replay orders on an actor that has lost its state.
        each, number = self._resources, next(self._numbers)
        kind = self._actor_class.options(num_cpus=each.cpus, num_gpus=each.gpus, memory=each.memory)
        self._actors[number] = kind.remote("cuda" if each.gpus else "cpu", max(1, each.cpus), self._memory_share)
        self._calls[number] = deque([self._actors[number].identify.remote()])

    def _next_event(self, number: int) -> Event | None:
        try:
            answer = ray.get(self._calls[number].popleft())
        except ray.exceptions.RayError as error:
            return self._on_error(number, error)
        if number in self._ready:
            return answer
        node_id, gpus, code = answer
        if code != self._code:
            raise InputError("a node has another version of advsweep than the driver; install the same one everywhere")
        # A worker on the CPU takes its node's first free number, and so the place of any worker that it replaces.
        node, taken = f"node {node_id[:8]}", {place for _, place in self._ready.values()}
        on_cpu = (Place(node, f"CPU worker {index}") for index in itertools.count())
        place = Place(node, f"GPU {gpus[0]}") if gpus else next(each for each in on_cpu if each not in taken)
        self._ready[number], self._failed_starts = (node_id, place), 0
        return place

    def _on_error(self, number: int, error: Exception) -> Death | None:
        """Stops an actor whose call failed. The scheduler hears of it only if it had been ready."""
        was_ready = self._ready.get(number)
        self.stop(number)
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            self._memory_share /= 2
        # What a worker raised comes wrapped in its traceback.
        text = describe(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else str(error)
        reason = " ".join(text.split())[-400:]
        if was_ready:
            return Death(reason, not any(node["Alive"] and node["NodeID"] == was_ready[0] for node in ray.nodes()))
        self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS and not self._ready:
            raise InputError(f"workers cannot start; is advsweep installed on every node? {reason}")
        return None


@contextmanager
def ray_pool(options: WorkerOptions) -> Iterator[RayPool]:
    """Joins or starts Ray, and gives a pool whose actors are stopped at the end."""
    on_cluster = bool(options.cluster) or ray.is_initialized()
    # A local Ray gets the physical cores, within a container's quota and a batch scheduler's affinity mask.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(filter(None, [allowed, psutil.cpu_count(logical=False), cpu_quota()]))
    with (
        ray_session(options.cluster, max(cores, options.workers or 0), [] if on_cluster else options.local_gpus()),
        closing(RayPool(options, on_cluster=on_cluster)) as pool,
    ):
        yield pool
