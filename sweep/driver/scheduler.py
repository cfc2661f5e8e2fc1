"""The scheduler hands tasks to workers, reads their replies, and owns every retry.

A worker holds tasks of one lane, and each order has it work on them for one time slice. It is given a lane whose model
it has loaded where there is one. At the end of a stage, full workers release tasks for idle ones, and long attacks take
turns. Which task is to blame for a failure is decided in queues.py, and which worker in retirement.py.
"""

import dataclasses
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sweep.driver.interrupts import deferred_interrupts
from sweep.driver.pool import Death, Place, Pool
from sweep.driver.progress import Progress
from sweep.driver.queues import ATTEMPTS, Queue, RetryElsewhere
from sweep.driver.retirement import Retirement
from sweep.engine.messages import SNAPSHOT_SECONDS, Failure, Order, Reply, Result, Resumable, Task, failure_in
from sweep.errors import InputError
from sweep.store.writer import Writer

SLICE_SECONDS = 1.0
_SHORTEST_SLICE = 0.2  # of that
_LONG_STAGE_SECONDS, _MANY_WORKERS = 50.0, 64  # from either of which slices have their full length
IDLE_SECONDS = 60.0  # after which a worker that is not needed is stopped
TURN_SECONDS = 60.0
_LEAST_ROUNDS_A_TURN = 20
_FEW_TASKS = 8  # left for each worker, below which they take turns
_ORDERS_IN_FLIGHT = 2  # so that a worker never waits for the driver
_POLL_SECONDS = 0.2
_SAVING_SECONDS = 5.0  # that workers get to send their snapshots after Ctrl-C
_SHORTAGE_SECONDS = 30.0  # without a worker, before a note says why
_STARTING_SECONDS = 60.0  # how long a failed task waits for a second worker that is on its way
_SNAPSHOT_BYTES_PER_SECOND = 50e6  # of all workers together, since they pass through the driver


@dataclass(eq=False)
class WorkerState:
    """Holds what the scheduler knows of one worker."""

    number: int  # in the pool
    place: Place
    heard_at: float  # when it last replied, or got an order while it had none
    queue: Queue | None = None
    held: dict[str, Task] = field(default_factory=dict)
    orders: deque[Order] = field(default_factory=deque)  # that it has not answered
    turn_began: float = 0.0
    rounds_in_turn: int = 0
    max_in_flight: int = 0  # 0 until it has loaded its queue's models
    resident: frozenset[str] = frozenset()  # the models that it has loaded


class Scheduler:
    def __init__(
        self, pool: Pool, model: Callable[[str], Any], writer: Writer, progress: Progress, patience: float
    ) -> None:
        """`model` gives the pool's reference to a model by its name. The writer keeps the snapshots."""
        self._pool, self._model, self._writer, self._progress, self._patience = pool, model, writer, progress, patience
        self._workers: dict[int, WorkerState] = {}
        self._queues: list[Queue] = []
        self._snapshot_sizes: dict[str, int] = {}
        self._snapshot_seconds = SNAPSHOT_SECONDS
        self._tasks_a_turn = 0  # for each worker; 0 while tasks do not take turns
        self._retirement = Retirement()
        self._parked = 0  # retired workers, which are kept idle so that no new one starts in their places
        self._workers_changed_at = 0.0

    def run(self, queues: list[Queue], later_tasks: int = 0, until: Callable[[], bool] = lambda: False) -> None:
        """Returns when every task is done, or when `until` holds, with the unfinished ones back in their queues.

        On Ctrl-C or SIGTERM, saves what is running and raises KeyboardInterrupt.
        """
        self._had_workers_at, self._tasks_a_turn, next_resize = time.monotonic(), 0, 0.0
        self._began_at = time.monotonic()
        with deferred_interrupts() as interrupted:
            while not interrupted.is_set() and not until():
                self._queues = [queue for queue in queues if queue]
                self._park_the_retired()
                for worker in self._workers.values():
                    if not worker.orders and (self._queues or worker.held):
                        self._feed(worker)
                if not any(self._queues) and not any(worker.orders for worker in self._workers.values()):
                    return
                if time.monotonic() >= next_resize:
                    self._resize_pool(later_tasks)
                    next_resize = time.monotonic() + _POLL_SECONDS
                for worker in self._collect():
                    self._feed(worker)
                self._drop_timed_out()
            # A worker that is too slow to answer loses only its work since its last snapshots.
            for worker in self._workers.values():
                self._release(worker)
            deadline = time.monotonic() + _SAVING_SECONDS
            while any(worker.orders for worker in self._workers.values()):
                if interrupted.is_set() and time.monotonic() > deadline:
                    break
                self._collect()
                self._drop_timed_out()

    def _resize_pool(self, later_tasks: int) -> None:
        """Asks for as many workers as there are tasks, stops idle ones, and gives up on what no worker can do."""
        now, workers = time.monotonic(), list(self._workers.values())
        left = sum(map(len, self._queues)) + sum(len(worker.held) for worker in workers)
        # A task that failed may be owed a try on a second worker.
        wanted = max(later_tasks, left + any(queue.is_troubled for queue in self._queues))
        # Near the end, the long attacks take turns, so that they finish together and not one after another.
        are_few = 1 < len(workers) < left < _FEW_TASKS * len(workers)
        self._tasks_a_turn = left // len(workers) if are_few and not any(each.unmade for each in self._queues) else 0
        for worker in workers:
            if len(self._workers) > wanted and not worker.orders and now > worker.heard_at + IDLE_SECONDS:
                self._pool.stop(self._workers.pop(worker.number).number)
        self._pool.request(wanted + self._parked)
        self._snapshot_seconds = max(SNAPSHOT_SECONDS, sum(self._snapshot_sizes.values()) / _SNAPSHOT_BYTES_PER_SECOND)
        for queue in self._queues:
            if queue.load_errors and workers and not self._places_for(queue) and not self._expects_a_worker():
                queue.fail(next(iter(queue.load_errors.values())))
        if workers:
            self._had_workers_at = now
        elif now > self._had_workers_at + self._patience:
            raise InputError(f"no worker has started in {self._patience:g} s (--patience): {self._pool.shortage()}")
        elif now > self._had_workers_at + _SHORTAGE_SECONDS:
            self._progress.note(f"waiting for a first worker: {self._pool.shortage()}")

    def _park_the_retired(self) -> None:
        for worker in list(self._workers.values()) if self._retirement.retired else ():
            if worker.place in self._retirement.retired and not worker.held and not worker.orders:
                del self._workers[worker.number]
                self._parked += 1

    def _may_work(self, worker: WorkerState, queue: Queue) -> bool:
        return worker.place not in queue.load_errors and worker.place not in self._retirement.retired

    def _places_for(self, queue: Queue) -> set[Place]:
        return {worker.place for worker in self._workers.values() if self._may_work(worker, queue)}

    def _expects_a_worker(self, besides: int = 0) -> bool:
        return time.monotonic() < self._workers_changed_at + _STARTING_SECONDS and self._pool.starting() > besides

    def _retry_elsewhere(self, worker: WorkerState, queue: Queue) -> RetryElsewhere:
        """Gives the rule for retries: on another node if there is one, or else on another worker if there is one."""

        def elsewhere(failed_at: Place) -> bool:
            if worker.place.node != failed_at.node:
                return False
            others = self._places_for(queue) - {failed_at}
            if any(other.node != failed_at.node for other in others):
                return True
            # The worker that is on its way to a dead one's place is no second worker.
            replacements = int(worker.number not in self._workers)
            return worker.place == failed_at and (bool(others) or self._expects_a_worker(besides=replacements))

        return elsewhere

    def _feed(self, worker: WorkerState) -> None:
        """Sends a worker its next orders. It changes lane only when it holds nothing."""
        if not worker.held and not worker.orders:
            worker.turn_began, worker.rounds_in_turn = time.monotonic(), 0
            if (chosen := self._choose_queue(worker)) is not worker.queue:
                worker.queue, worker.max_in_flight = chosen, 0
        elif self._turn_is_over(worker):
            if not any(order.release for order in worker.orders):
                self._release(worker)
            return
        # A lane's first order goes alone, and has no time: it loads the models and asks how many tasks fill a batch.
        most_orders, seconds = (_ORDERS_IN_FLIGHT, self._slice_seconds) if worker.max_in_flight else (1, 0)
        while (queue := worker.queue) is not None and len(worker.orders) < most_orders:
            order = Order(queue.lane, seconds, snapshot_seconds=self._snapshot_seconds)
            if queue and self._may_work(worker, queue):
                tasks = queue.take(worker.held, self._quota(worker, queue), self._retry_elsewhere(worker, queue))
                worker.held |= {task.key: task for task in tasks}
                order.tasks = list(map(self._with_snapshot, tasks))
            if not worker.held:
                return
            order.models = {name: self._model(name) for name in queue.lane.models if name not in worker.resident}
            order.release = self._surplus(worker, queue)
            worker.resident |= set(queue.lane.models)
            self._send(worker, order)

    @property
    def _slice_seconds(self) -> float:
        """A worker that runs dry waits two slices for another's tasks, which must be a small share of a short stage."""
        age, crowd = (time.monotonic() - self._began_at) / _LONG_STAGE_SECONDS, len(self._workers) / _MANY_WORKERS
        return SLICE_SECONDS * min(1, max(_SHORTEST_SLICE, age, crowd))

    def _release(self, worker: WorkerState) -> None:
        """Asks for all of a worker's tasks back, each with a snapshot."""
        if worker.held and worker.queue is not None:
            self._send(worker, Order(worker.queue.lane, 0, release=len(worker.held)))

    def _turn_is_over(self, worker: WorkerState) -> bool:
        length = TURN_SECONDS * self._snapshot_seconds / SNAPSHOT_SECONDS
        # A release loses the attack's unfinished round, which must be a small share of the turn.
        has_run = worker.held and worker.rounds_in_turn >= _LEAST_ROUNDS_A_TURN
        return bool(self._tasks_a_turn and has_run) and time.monotonic() > worker.turn_began + length

    def _choose_queue(self, worker: WorkerState) -> Queue | None:
        """Prefers the worker's own queue, then one whose models it has, and then the one with the fewest workers."""
        allowed = (queue for queue in self._queues if queue and self._may_work(worker, queue))
        queues = [queue for queue in allowed if queue.has_work(self._retry_elsewhere(worker, queue))]
        if not queues:
            return None
        if worker.queue in queues and not self._tasks_a_turn:
            return worker.queue
        to_load = {queue: len(set(queue.lane.models) - worker.resident) for queue in queues}
        if self._tasks_a_turn:
            return min(queues, key=lambda queue: queue.least_seconds_run + TURN_SECONDS * to_load[queue])
        busy_workers = Counter(other.queue for other in self._workers.values() if other.held)
        return min(queues, key=lambda queue: (to_load[queue], busy_workers[queue]))

    def _quota(self, worker: WorkerState, queue: Queue) -> int:
        """Caps the tasks that a worker holds at an even share, or it would take back what it has just released."""
        peers = [len(other.held) for other in self._workers.values() if other.queue is queue or not other.held]
        return min(worker.max_in_flight or 1, self._tasks_a_turn or math.ceil((len(queue) + sum(peers)) / len(peers)))

    def _surplus(self, worker: WorkerState, queue: Queue) -> int:
        """Counts the tasks that a worker should release for idle ones: half of them, the fullest workers first."""
        if len(worker.held) < 2 or any(self._queues) or any(order.release for order in worker.orders):
            return 0
        workers = self._workers.values()
        if not (idle := sum(not other.held and other.place not in queue.load_errors for other in workers)):
            return 0
        promised = sum(order.release for other in workers for order in other.orders)
        fuller = sum(len(other.held) > 2 * len(worker.held) for other in workers)
        return len(worker.held) // 2 if promised + fuller < idle else 0

    def _with_snapshot(self, task: Task) -> Task:
        """Adds a task's last snapshot from the store. All of them together could outgrow the driver's memory."""
        if isinstance(task, Resumable) and (snapshot := self._writer.saved_snapshot(task.key)):
            return dataclasses.replace(task, snapshot=snapshot)
        return task

    def _send(self, worker: WorkerState, order: Order) -> None:
        if not worker.orders:
            worker.heard_at = time.monotonic()
        worker.orders.append(order)
        self._pool.send(worker.number, order)

    def _collect(self) -> list[WorkerState]:
        """Handles the pool's events, and gives the workers that have replied."""
        answered, events = [], self._pool.receive(timeout=_POLL_SECONDS)
        # Time-outs count up to now, so that a stall in writing results is not held against a worker.
        self._polled_at = time.monotonic()
        # New workers come first, since a failure is not final while another worker could retry the task.
        for number, event in sorted(events, key=lambda each: not isinstance(each[1], Place)):
            if isinstance(event, Place):
                self._workers[number] = WorkerState(number, event, time.monotonic())
                self._workers_changed_at = time.monotonic()
            elif isinstance(event, Death):
                self._on_death(self._workers[number], event)
            else:
                self._on_reply(self._workers[number], event)
                answered.append(self._workers[number])
        return answered

    def _on_reply(self, worker: WorkerState, reply: Reply) -> None:
        queue = worker.queue
        assert queue is not None
        worker.orders.popleft()
        worker.heard_at, worker.max_in_flight, worker.resident = time.monotonic(), reply.max_in_flight, reply.resident
        worker.rounds_in_turn += reply.rounds
        queue.deaths_while_loading.clear()
        for key, snapshot in reply.snapshots.items():
            # It has made progress, so it is not what brought a worker down.
            queue.clear_of_suspicion(key)
            self._snapshot_sizes[key] = len(snapshot)
            self._writer.save_snapshot(key, snapshot)
        queue.give_back([worker.held.pop(key) for key in reply.released])
        for key in worker.held if queue.lane.attack else ():
            queue.seconds_run[key] = queue.seconds_run.get(key, 0) + reply.seconds / len(worker.held)
        ended = [result for result in reply.done if self._on_result(worker, queue, result)]
        for place, reason in queue.load_errors.items() if ended else ():
            self._progress.note(f"{place} cannot load a model that others run: {reason}")
        dropped = [worker.held.pop(key) for key in reply.dropped]
        if reply.cannot_run:
            queue.returned.extend(dropped)
            queue.fail(reply.error)
        elif reply.cannot_load:
            queue.returned.extend(dropped)
            queue.load_errors.setdefault(worker.place, reply.error)
            self._retirement.failed(reply.dropped, worker.place)
        else:
            self._suspect(worker, queue, dropped, reply.error, died=False)
        if queue and queue not in self._queues:
            self._queues.append(queue)
        self._progress.count(queue, dataclasses.replace(reply, done=ended), len(self._workers))

    def _on_result(self, worker: WorkerState, queue: Queue, result: Result) -> bool:
        """Says whether the result is final. A failure may be the worker's, as when a damaged GPU gives NaN."""
        task = worker.held.pop(result.key)
        self._snapshot_sizes.pop(result.key, None)
        if failure_in(result):
            return self._failed_alone(worker, queue, task, result, died=False)
        queue.finish(result)
        for place in self._retirement.finished(result.key, worker.place) if self._retirement.failures else ():
            self._progress.note(f"a worker is retired, as it fails what others finish: {place}")
        return True

    def _suspect(self, worker: WorkerState, queue: Queue, tasks: list[Task], reason: str, *, died: bool) -> None:
        if len(tasks) == 1:
            self._failed_alone(worker, queue, tasks[0], Failure(tasks[0].key, reason), died=died)
        else:
            queue.suspect_group(tasks, died=died)

    def _failed_alone(self, worker: WorkerState, queue: Queue, task: Task, result: Result, *, died: bool) -> bool:
        self._retirement.failed([task.key], worker.place)
        if is_blamed := queue.suspect(task, result, worker.place, self._retry_elsewhere(worker, queue), died=died):
            self._retirement.blamed(task.key)
        return is_blamed

    def _drop_timed_out(self) -> None:
        """Stops the workers that hang. A sound one replies after each slice, however long its attacks run."""
        for worker in list(self._workers.values()):
            if worker.orders and self._polled_at > worker.heard_at + self._patience:
                self._pool.stop(worker.number)
                self._on_death(worker, Death(f"it did not answer for {self._patience:g} s (--patience)"))

    def _on_death(self, worker: WorkerState, death: Death) -> None:
        del self._workers[worker.number]
        self._workers_changed_at = time.monotonic()
        self._progress.note(f"a worker was lost, and its cells go on elsewhere: {death.reason}")
        if (queue := worker.queue) is None:
            return
        was_loading = bool(queue.lane.model) and not worker.max_in_flight
        if death.with_its_node:
            queue.returned.extend(worker.held.values())
        elif was_loading:
            self._died_loading(worker, queue, death)
        else:
            self._suspect(worker, queue, list(worker.held.values()), death.reason, died=True)

    def _died_loading(self, worker: WorkerState, queue: Queue, death: Death) -> None:
        """Counts a death against a model. Deaths at one place bar that place from the lane; deaths all over fail it."""
        queue.returned.extend(worker.held.values())
        deaths = queue.deaths_while_loading
        deaths[worker.place] += 1
        self._retirement.failed(worker.held, worker.place)
        reason = f"workers died {deaths.total()} times as they loaded it: {death.reason}"
        is_widespread = not all(map(self._retry_elsewhere(worker, queue), deaths))
        if is_widespread and deaths.total() >= ATTEMPTS + len(self._workers):
            queue.fail(reason)
        elif deaths[worker.place] >= ATTEMPTS:
            queue.load_errors[worker.place] = reason
