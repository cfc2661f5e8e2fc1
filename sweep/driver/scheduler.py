"""Keeps every worker fed, sends work to where its model already is, spreads a long tail, and owns retries."""

import dataclasses
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from sweep.driver.options import PATIENCE_SECONDS
from sweep.driver.interrupts import deferred_interrupts
from sweep.driver.pool import Death, Joined, Place, Pool
from sweep.driver.queues import ATTEMPTS, MustLeave, Queue
from sweep.driver.retirement import Retirement
from sweep.engine.messages import (
    SNAPSHOT_SECONDS,
    AttackTask,
    Failure,
    Order,
    Reply,
    Result,
    Task,
    TrainTask,
    failure_in,
)
from sweep.errors import InputError

SLICE_SECONDS = 1.0
IDLE_SECONDS = 60.0
TURN_SECONDS = 60.0
_LEAST_ROUNDS_A_TURN = 20
_FEW_CELLS = 8  # a worker
_ORDERS_IN_FLIGHT = 2  # so that a worker never waits for the driver
_ROUND_SECONDS = 0.2
_SAVING_SECONDS = 5.0
_SHORTAGE_SECONDS = 30.0
_STARTING_SECONDS = 60.0  # how long a failed task waits for a second worker that is on its way
_SNAPSHOT_BYTES_PER_SECOND = 50e6  # of all workers together, since they pass through the driver


class Listener(Protocol):
    def model(self, name: str) -> Any:
        """As the pool shares it."""

    def save_snapshot(self, key: str, snapshot: bytes) -> None: ...

    def saved_snapshot(self, key: str) -> bytes | None: ...

    def replied(self, queue: Queue, reply: Reply, workers: int) -> None: ...

    def note(self, text: str) -> None: ...


@dataclass(eq=False)
class _Seat:
    """What the driver knows of one worker."""

    worker: int
    place: Place
    heard_at: float  # or since when it has had something to answer
    queue: Queue | None = None
    held: dict[str, Task] = field(default_factory=dict)
    orders: deque[Order] = field(default_factory=deque)
    turn_began: float = 0.0
    rounds_in_turn: int = 0
    max_in_flight: int = 0  # until the worker has said
    resident: frozenset[str] = frozenset()


class Scheduler:
    def __init__(self, pool: Pool, listener: Listener, patience: float = PATIENCE_SECONDS) -> None:
        self._pool, self._listener, self._patience = pool, listener, patience
        self._seats: dict[int, _Seat] = {}
        self._queues: list[Queue] = []
        self._snapshot_sizes: dict[str, int] = {}
        self._snapshot_seconds = SNAPSHOT_SECONDS
        self._cells_a_turn = 0
        self._retirement = Retirement()
        self._parked = 0  # retired workers, which are kept idle so that no new one starts in their places
        self._seats_changed_at = 0.0

    def run(self, queues: list[Queue], later_tasks: int = 0) -> None:
        """Returns when every task is done. On Ctrl-C or SIGTERM, saves what is running and raises KeyboardInterrupt."""
        self._staffed_at, self._cells_a_turn, next_round = time.monotonic(), 0, 0.0
        with deferred_interrupts() as interrupted:
            while not interrupted.is_set():
                self._queues = [queue for queue in queues if queue]
                self._park_the_retired()
                for seat in self._seats.values():
                    if not seat.orders and (self._queues or seat.held):
                        self._feed(seat)
                if not any(self._queues) and not any(seat.orders for seat in self._seats.values()):
                    return
                if time.monotonic() >= next_round:
                    self._look_after_workers(later_tasks)
                    next_round = time.monotonic() + _ROUND_SECONDS
                for seat in self._collect():
                    self._feed(seat)
                self._bury_the_silent()
            self._recall_everything()

    def _look_after_workers(self, later_tasks: int) -> None:
        now, seats = time.monotonic(), list(self._seats.values())
        left = sum(map(len, self._queues)) + sum(len(seat.held) for seat in seats)
        # A task that failed may be owed a try on a second worker.
        wanted = max(later_tasks, left + any(queue.is_troubled for queue in self._queues))
        # Near the end, the long attacks take turns, so that they finish together and not one after another.
        is_near_the_end = 1 < len(seats) < left < _FEW_CELLS * len(seats) and not any(q.unmade for q in self._queues)
        self._cells_a_turn = left // len(seats) if is_near_the_end else 0
        for seat in seats:
            if len(self._seats) > wanted and not seat.orders and now > seat.heard_at + IDLE_SECONDS:
                self._pool.dismiss(self._seats.pop(seat.worker).worker)
        self._pool.want(wanted + self._parked)
        self._snapshot_seconds = max(SNAPSHOT_SECONDS, sum(self._snapshot_sizes.values()) / _SNAPSHOT_BYTES_PER_SECOND)
        for queue in self._queues:
            if queue.unable and seats and not self._places_for(queue) and not self._expects_a_worker():
                queue.fail(next(iter(queue.unable.values())))
        if seats:
            self._staffed_at = now
        elif now > self._staffed_at + self._patience:
            raise InputError(f"no worker has started in {self._patience:g} s (--patience): {self._pool.shortage()}")
        elif now > self._staffed_at + _SHORTAGE_SECONDS:
            self._listener.note(f"waiting for a first worker: {self._pool.shortage()}")

    def _park_the_retired(self) -> None:
        for seat in list(self._seats.values()) if self._retirement.retired else ():
            if seat.place in self._retirement.retired and not seat.held and not seat.orders:
                del self._seats[seat.worker]
                self._parked += 1

    def _may_work(self, seat: _Seat, queue: Queue) -> bool:
        return seat.place not in queue.unable and seat.place not in self._retirement.retired

    def _places_for(self, queue: Queue) -> set[Place]:
        return {seat.place for seat in self._seats.values() if self._may_work(seat, queue)}

    def _expects_a_worker(self, besides: int = 0) -> bool:
        return time.monotonic() < self._seats_changed_at + _STARTING_SECONDS and self._pool.starting() > besides

    def _must_leave(self, seat: _Seat, queue: Queue) -> MustLeave:
        """A failed task's second try is on another node if there is one, or else on another worker if there is one."""

        def must_leave(failed_at: Place) -> bool:
            if seat.place.node != failed_at.node:
                return False
            others = self._places_for(queue) - {failed_at}
            if any(other.node != failed_at.node for other in others):
                return True
            # The worker that is on its way to a dead one's place is no second worker.
            replacements = int(seat.worker not in self._seats)
            return seat.place == failed_at and (bool(others) or self._expects_a_worker(besides=replacements))

        return must_leave

    def _feed(self, seat: _Seat) -> None:
        if not seat.held and not seat.orders:
            seat.turn_began, seat.rounds_in_turn = time.monotonic(), 0
            if (chosen := self._choose(seat)) is not seat.queue:
                seat.queue, seat.max_in_flight = chosen, 0
        elif self._turn_is_over(seat) and seat.queue is not None:
            if not any(order.release for order in seat.orders):
                self._send(seat, Order(seat.queue.lane, 0, release=len(seat.held)))
            return
        # A lane's first order only loads the model and asks how many tasks fill the batches.
        while (queue := seat.queue) is not None and len(seat.orders) < (_ORDERS_IN_FLIGHT if seat.max_in_flight else 1):
            may_take = queue and self._may_work(seat, queue)
            tasks = queue.take(seat.held, self._portion(seat, queue), self._must_leave(seat, queue)) if may_take else []
            seat.held |= {task.key: task for task in tasks}
            if not seat.held:
                return
            seconds, resumed = SLICE_SECONDS if seat.max_in_flight else 0, list(map(self._with_snapshot, tasks))
            models = {name: self._listener.model(name) for name in queue.lane.models if name not in seat.resident}
            seat.resident |= set(queue.lane.models)
            self._send(seat, Order(queue.lane, seconds, resumed, self._surplus(seat), models, self._snapshot_seconds))

    def _turn_is_over(self, seat: _Seat) -> bool:
        length = TURN_SECONDS * self._snapshot_seconds / SNAPSHOT_SECONDS
        # The round under way is lost, which must be a small share of the turn.
        has_played = seat.held and seat.rounds_in_turn >= _LEAST_ROUNDS_A_TURN
        return bool(self._cells_a_turn and has_played) and time.monotonic() > seat.turn_began + length

    def _choose(self, seat: _Seat) -> Queue | None:
        def to_load(queue: Queue) -> int:
            return len(set(queue.lane.models) - seat.resident)

        open_queues = [
            queue
            for queue in self._queues
            if queue and self._may_work(seat, queue) and queue.has_work(self._must_leave(seat, queue))
        ]
        if self._cells_a_turn:
            return min(open_queues, key=lambda queue: queue.least_served + TURN_SECONDS * to_load(queue), default=None)
        if seat.queue in open_queues:
            return seat.queue
        crowd = Counter(other.queue for other in self._seats.values() if other.held) if open_queues else Counter()
        return min(open_queues, key=lambda queue: (to_load(queue), crowd[queue]), default=None)

    def _portion(self, seat: _Seat, queue: Queue) -> int:
        """No more than an even share, or a worker would take back what it has just released for an idle one."""
        peers = [len(other.held) for other in self._seats.values() if other.queue is queue or not other.held]
        return min(seat.max_in_flight or 1, self._cells_a_turn or math.ceil((len(queue) + sum(peers)) / len(peers)))

    def _surplus(self, seat: _Seat) -> int:
        """How many tasks to hand back for workers that have run dry. The fullest workers go first."""
        if len(seat.held) < 2 or any(self._queues) or any(order.release for order in seat.orders):
            return 0
        seats, failed = self._seats.values(), seat.queue.unable if seat.queue is not None else {}
        if not (idle := sum(not other.held and other.place not in failed for other in seats)):
            return 0
        promised = sum(order.release for other in seats for order in other.orders)
        fuller = sum(len(other.held) > 2 * len(seat.held) for other in seats)
        return len(seat.held) // 2 if promised + fuller < idle else 0

    def _with_snapshot(self, task: Task) -> Task:
        """Snapshots stay in the store, since all of them together can outgrow the driver's memory."""
        if isinstance(task, AttackTask | TrainTask) and (snapshot := self._listener.saved_snapshot(task.key)):
            return dataclasses.replace(task, snapshot=snapshot)
        return task

    def _send(self, seat: _Seat, order: Order) -> None:
        if not seat.orders:
            seat.heard_at = time.monotonic()
        seat.orders.append(order)
        self._pool.send(seat.worker, order)

    def _collect(self) -> list[_Seat]:
        """Gives the seats that have answered."""
        answered, events = [], self._pool.receive(timeout=_ROUND_SECONDS)
        # Taken now, since recording can stall on the store, which is no silence of a worker's.
        self._polled_at = time.monotonic()
        # Who has joined decides whether a failure is final.
        for worker, event in sorted(events, key=lambda each: not isinstance(each[1], Joined)):
            if isinstance(event, Joined):
                self._seats[worker] = _Seat(worker, event.place, time.monotonic())
                self._seats_changed_at = time.monotonic()
            elif isinstance(event, Death):
                self._bury(self._seats[worker], event)
            else:
                self._read(self._seats[worker], event)
                answered.append(self._seats[worker])
        return answered

    def _read(self, seat: _Seat, reply: Reply) -> None:
        queue = seat.queue
        assert queue is not None
        seat.orders.popleft()
        seat.heard_at, seat.max_in_flight, seat.resident = time.monotonic(), reply.max_in_flight, reply.resident
        seat.rounds_in_turn += reply.rounds
        queue.deaths_while_loading.clear()
        for key, snapshot in reply.snapshots.items():
            # It has made progress, so it is not what brought a worker down.
            queue.clear_of_suspicion(key)
            self._snapshot_sizes[key] = len(snapshot)
            self._listener.save_snapshot(key, snapshot)
        queue.give_back([seat.held.pop(key) for key in reply.released])
        for key in seat.held if queue.lane.attack else ():
            queue.served[key] = queue.served.get(key, 0) + reply.seconds / len(seat.held)
        ended = [result for result in reply.done if self._settle(seat, queue, result)]
        for place, reason in queue.unable.items() if ended else ():
            self._listener.note(f"{place} cannot load a model that others run: {reason}")
        dropped = [seat.held.pop(key) for key in reply.dropped]
        if reply.cannot_load or reply.cannot_run:
            queue.returned.extend(dropped)
            if reply.cannot_run:
                queue.fail(reply.error)
            else:
                queue.unable.setdefault(seat.place, reply.error)
                for task in dropped:
                    self._retirement.failed(task.key, seat.place)
        else:
            self._suspect(seat, queue, dropped, reply.error, died=False)
        if queue and queue not in self._queues:
            self._queues.append(queue)
        self._listener.replied(queue, dataclasses.replace(reply, done=ended), len(self._seats))

    def _settle(self, seat: _Seat, queue: Queue, result: Result) -> bool:
        """Says whether the result stands. A failure may be the worker's, as when a damaged GPU gives NaN."""
        task = seat.held.pop(result.key)
        self._snapshot_sizes.pop(result.key, None)
        if failure_in(result):
            return self._failed_alone(seat, queue, task, result, died=False)
        queue.finish(result)
        for place in self._retirement.finished(result.key, seat.place):
            self._listener.note(f"a worker is retired, as it fails what others finish: {place}")
        return True

    def _suspect(self, seat: _Seat, queue: Queue, tasks: list[Task], reason: str, *, died: bool) -> None:
        if len(tasks) == 1:
            self._failed_alone(seat, queue, tasks[0], Failure(tasks[0].key, reason), died=died)
        else:
            queue.suspect_group(tasks, died=died)

    def _failed_alone(self, seat: _Seat, queue: Queue, task: Task, result: Result, *, died: bool) -> bool:
        self._retirement.failed(task.key, seat.place)
        if is_blamed := queue.suspect(task, result, seat.place, self._must_leave(seat, queue), died=died):
            self._retirement.blamed(task.key)
        return is_blamed

    def _bury_the_silent(self) -> None:
        """A worker answers after each slice, so a hang is told from a long run."""
        for seat in list(self._seats.values()):
            if seat.orders and self._polled_at > seat.heard_at + self._patience:
                self._pool.dismiss(seat.worker)
                self._bury(seat, Death(f"it did not answer for {self._patience:g} s (--patience)"))

    def _bury(self, seat: _Seat, death: Death) -> None:
        del self._seats[seat.worker]
        self._seats_changed_at = time.monotonic()
        self._listener.note(f"a worker was lost, and its cells go on elsewhere: {death.reason}")
        if (queue := seat.queue) is None:
            return
        was_loading = bool(queue.lane.model) and not seat.max_in_flight
        if not death.with_its_node and not was_loading:
            self._suspect(seat, queue, list(seat.held.values()), death.reason, died=True)
            return
        queue.returned.extend(seat.held.values())
        if not death.with_its_node:
            self._died_loading(seat, queue, death)

    def _died_loading(self, seat: _Seat, queue: Queue, death: Death) -> None:
        """Deaths at one place close the lane to that place. Deaths all over fail it."""
        deaths = queue.deaths_while_loading
        deaths[seat.place] += 1
        for key in seat.held:
            self._retirement.failed(key, seat.place)
        reason = f"workers died {deaths.total()} times as they loaded it: {death.reason}"
        is_widespread = not all(map(self._must_leave(seat, queue), deaths))
        if is_widespread and deaths.total() >= ATTEMPTS + len(self._seats):
            queue.fail(reason)
        elif deaths[seat.place] >= ATTEMPTS:
            queue.unable[seat.place] = reason

    def _recall_everything(self) -> None:
        """A worker too slow to answer loses only what it did since its last snapshots."""
        for seat in self._seats.values():
            if seat.held and seat.queue is not None:
                self._send(seat, Order(seat.queue.lane, 0, release=len(seat.held)))
        deadline = time.monotonic() + _SAVING_SECONDS
        while any(seat.orders for seat in self._seats.values()) and time.monotonic() < deadline:
            self._collect()
