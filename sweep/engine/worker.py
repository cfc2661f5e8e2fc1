"""A worker holds the tasks of one lane, and works on them for one time slice with each order."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import torch

from sweep.attacks.outside import Outside
from sweep.defenses.base import Defense
from sweep.engine.batcher import Batcher
from sweep.engine.judge import judge
from sweep.engine.messages import (
    AttackRun,
    AttackTask,
    Failure,
    JudgeTask,
    Order,
    Outcome,
    ProbeTask,
    Reply,
    Task,
    TrainTask,
    failure_in,
)
from sweep.engine.model_cache import CannotLoad, ModelCache
from sweep.engine.outside import OutsideBatcher
from sweep.engine.prober import measure, plan_of
from sweep.engine.trainer import Trainer
from sweep.errors import describe
from sweep.images.pixels import Shape
from sweep.kernels.devices import device_error
from sweep.kernels.errors import CannotRun
from sweep.kernels.execution import Runner
from sweep.kernels.memory import is_out_of_memory, release_memory
from sweep.kernels.precision import full_precision

_SNAPSHOT_BYTES_PER_REPLY = 2**26

log = logging.getLogger(__name__)


class DeviceLost(OSError):
    """The worker's device has stopped working. Only a new process can use it again."""


class Worker:
    def __init__(self, device: str, threads: int | None = None, memory_share: float = 1.0) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._device_name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"
        self._models = ModelCache(self._device, memory_share)
        self._held: dict[str, Task] = {}
        self._runner: Runner | None = None
        self._batcher: Batcher | OutsideBatcher | None = None
        self._trainer: Trainer | None = None
        self._waiting: deque[Any] = deque()  # JudgeTasks or ProbeTasks; attacks wait in the batcher
        self._checked: set[Defense] = set()  # those whose answers have been checked for randomness on this lane
        self._saved_at: dict[str, float] = {}

    @full_precision()
    def work(self, order: Order) -> Reply:
        """Carries out an order, or raises DeviceLost. The driver changes lane only when the worker holds nothing."""
        reply, was_short_of_memory = Reply(), False
        with _warnings_as_notes(reply), torch.accelerator.device_index(self._device.index):
            try:
                if order.lane.model:
                    self._accept(order)
                    self._run_slice(order, reply)
                else:
                    self._train(order, reply)
            except Exception as error:
                self._give_up_tasks(order, reply, error)
                was_short_of_memory = is_out_of_memory(error)
        # Only now has the error let go of its frames, and of the tensors in them.
        if was_short_of_memory or reply.error or any(map(failure_in, reply.done)):
            self._check_device()
        if was_short_of_memory:
            release_memory()
        for key in [result.key for result in reply.done] + reply.released + reply.dropped:
            del self._held[key]
            self._saved_at.pop(key, None)
        reply.resident = frozenset(self._models.runners)
        return reply

    def _check_device(self) -> None:
        if (error := device_error(self._device)) and not is_out_of_memory(error):
            reason = describe(error).partition("\n")[0]
            raise DeviceLost(f"the device ({self._device_name}) has stopped working: {reason}")

    def _give_up_tasks(self, order: Order, reply: Reply, error: Exception) -> None:
        """Hands back every task after an error, which leaves their state in doubt. Each has its last snapshot."""
        answered = {result.key for result in reply.done} | set(reply.released)
        held = [key for key in self._held if key not in answered]
        self._runner = self._batcher = self._trainer = None
        self._waiting.clear()
        if is_out_of_memory(error) and (remedy := self._models.free_memory(order.lane.models)):
            log.warning("out of memory, so %s", remedy)
            reply.released += held
        else:
            reply.cannot_load, reply.cannot_run = isinstance(error, CannotLoad), isinstance(error, CannotRun)
            reply.dropped, reply.error = held, str(error) if reply.cannot_run else describe(error)

    def _train(self, order: Order, reply: Reply) -> None:
        """Trains for one slice. A worker holds one TrainTask at a time."""
        for task in order.tasks:
            assert isinstance(task, TrainTask) and not self._held
            self._held[task.key] = task
            self._trainer = Trainer(task, self._device)
        if (trainer := self._trainer) is None:
            return
        key, start = trainer.task.key, time.perf_counter()
        reply.queries = trainer.run(order.seconds)
        reply.seconds = time.perf_counter() - start
        if trainer.is_done:
            reply.done = [trainer.result()]
        elif order.release or trainer.snapshot_is_due:
            reply.snapshots[key], reply.released = trainer.snapshot(), [key] * order.release
        if reply.done or reply.released:
            self._trainer = None

    def _accept(self, order: Order) -> None:
        """Takes in the order's tasks, and loads their lane's models if it held none."""
        was_idle = not self._held
        self._held |= {task.key: task for task in order.tasks}
        if order.tasks and was_idle:
            # Dropped first, so that an evicted model's memory is free before the next one loads.
            self._runner = self._batcher = None
            self._runner, *surrogates = self._models.get(order.lane.models, order.models, _shape(order.tasks[0]))
            self._checked.clear()
            if isinstance(order.tasks[0], ProbeTask):
                _ = self._runner.scores  # The back end is built now, or it would use up the first slice.
            if order.lane.attack and issubclass(order.lane.attack, Outside):
                self._batcher = OutsideBatcher(order.lane.attack, self._runner, order.lane.defense)
            elif (lane := order.lane).attack:
                self._batcher = Batcher(lane.attack, self._runner, surrogates, lane.defense, lane.precision)
        for task in order.tasks:
            if isinstance(task, AttackTask) and self._batcher is not None:
                self._batcher.waiting.append(task)
            else:
                self._waiting.append(task)

    def _run_slice(self, order: Order, reply: Reply) -> None:
        if self._runner is None:
            return
        start = time.perf_counter()
        if self._batcher is None:
            at_once = 1
            reply.released = [self._waiting.pop().key for _ in range(min(order.release, len(self._waiting)))]
            while self._waiting and time.perf_counter() < start + order.seconds:
                at_once = max(at_once, self._do_one_batch(self._runner, reply))
        else:
            self._attack(self._batcher, order, reply)
            at_once = self._batcher.capacity
        reply.seconds = time.perf_counter() - start
        # Orders are sent a slice ahead, so a worker needs two slices' work. A brief slice is scaled up 4 times at most.
        per_slice = len(reply.done) * min(4, order.seconds / max(reply.seconds, 1e-3))
        reply.max_in_flight = 2 * at_once + math.ceil(2 * per_slice)

    def _do_one_batch(self, runner: Runner, reply: Reply) -> int:
        """Judges or probes one batch of waiting tasks, and gives the number of tasks that would fill it."""
        if isinstance(self._waiting[0], JudgeTask):
            count = min(runner.plain_batch_size, len(self._waiting))
            reply.done += self._judge(runner, [self._waiting.popleft() for _ in range(count)], [None] * count)
            return runner.plain_batch_size
        tasks, passes = [], 0
        while self._waiting and passes < runner.scores.batch_size:
            tasks.append(self._waiting.popleft())
            passes += len(plan_of(tasks[-1])["tile"])
        reply.done += measure(runner, tasks)
        reply.queries += passes
        return math.ceil(runner.scores.batch_size * len(tasks) / passes)

    def _attack(self, batcher: Batcher | OutsideBatcher, order: Order, reply: Reply) -> None:
        """Runs the attacks for one slice, and judges those that end."""
        released = batcher.release(order.release)
        reply.released = list(released)
        reply.snapshots = {key: snapshot for key, snapshot in released.items() if snapshot}
        queries_before, rounds_before = batcher.oracle.queries, batcher.rounds
        ended = batcher.run(order.seconds)
        reply.queries, reply.rounds = batcher.oracle.queries - queries_before, batcher.rounds - rounds_before
        reply.done += [result for _, result in ended if isinstance(result, Failure)]
        runs = [(task, run) for task, run in ended if isinstance(run, AttackRun)]
        for start in range(0, len(runs), batcher.runner.plain_batch_size):
            batch = runs[start : start + batcher.runner.plain_batch_size]
            tasks = [JudgeTask(t.key, t.clean, t.defenses, run.adversarial, t.goal, run.logits) for t, run in batch]
            reply.done += self._judge(batcher.runner, tasks, [run for _, run in batch])
        if isinstance(batcher, Batcher):
            self._add_due_snapshots(batcher, order, reply)

    def _judge(self, runner: Runner, tasks: list[JudgeTask], runs: Sequence[AttackRun | None]) -> list[Outcome]:
        judged = zip(tasks, judge(runner, tasks, self._checked), runs, strict=True)
        return [Outcome.of(task.key, *found, self._device_name, run) for task, found, run in judged]

    def _add_due_snapshots(self, batcher: Batcher, order: Order, reply: Reply) -> None:
        """Saves the attacks that are longest unsaved, up to a size that staggers those which began together."""
        now = time.monotonic()
        ages = [(now - self._saved_at.setdefault(key, now), key) for key in batcher.running]
        due = [key for age, key in sorted(ages, reverse=True) if age >= order.snapshot_seconds]
        due = due[: math.ceil(_SNAPSHOT_BYTES_PER_REPLY / batcher.cell_bytes)]
        reply.snapshots |= batcher.snapshots(due)
        self._saved_at |= dict.fromkeys(due, now)


@contextmanager
def _warnings_as_notes(reply: Reply) -> Iterator[None]:
    """Puts each warning's first line into the reply, for the driver to print once. No other handler sees it."""
    logger, caught = logging.getLogger("sweep"), BufferingHandler(capacity=sys.maxsize)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [caught], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before
    for record in caught.buffer:
        if record.levelno >= logging.WARNING:
            notes = reply.machine_notes if hasattr(record, "about_machine") else reply.notes
            notes.append(record.getMessage().partition("\n")[0])


def _shape(task: Task) -> Shape:
    """Gives the shape of the images that the task shows its model."""
    assert not isinstance(task, TrainTask)
    return task.probe.view_shape(task.clean.shape) if isinstance(task, ProbeTask) else task.clean.shape
