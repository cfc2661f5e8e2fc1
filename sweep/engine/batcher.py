"""The continuous batcher: admit cells, play rounds, and give each finished cell's place to a waiting one."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.numpy
import torch

from sweep.attacks.base import Attack, Feedback, Stop
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.goals import Goals
from sweep.engine.messages import NOT_FINITE, AttackRun, AttackTask, Failure
from sweep.engine.oracle import Oracle
from sweep.engine.results import Ended, settle
from sweep.engine.running import Running
from sweep.kernels.execution import Disagreement, Runner, torch_threads

# A round this long hides the cost of its own bookkeeping.
_ROUND_SECONDS = 0.1
_STATE_BYTES = {"cpu": 2**28, "cuda": 2**31}
# A snapshot without this mark may come from the back end that was given up.
_AFTER_FALLBACK = "after_fallback"


class Batcher:
    """Runs one attack on one model, for cells of any image, goal, settings and age."""

    def __init__(
        self, attack: Attack, runner: Runner, surrogates: Sequence[Runner] = (), defense: Defense | None = None
    ) -> None:
        self.attack, self.runner = attack, runner
        self.oracle = Oracle(
            runner, surrogates, defense or NoDefense(), white_box=attack.feedback is Feedback.GRADIENTS
        )
        backend = self.oracle.backend
        batches = max(1, round(_ROUND_SECONDS / (backend.seconds_per_image * backend.batch_size)))
        self.capacity = math.ceil(batches * backend.batch_size / attack.width)
        self.waiting: deque[AttackTask] = deque()
        self.tasks: list[AttackTask] = []
        self._running: Running | None = None
        self._round: Iterator[None] | None = None
        self.rounds, self._round_seconds = 0, 0.0
        self._ended: list[Ended] = []
        self._is_checked = False

    def __len__(self) -> int:
        return len(self.tasks) + len(self.waiting)

    @torch.no_grad()
    def run(self, seconds: float) -> list[tuple[AttackTask, AttackRun | Failure]]:
        """Works until time is up or no cell is left, and gives the cells that ended. A round can span calls."""
        while True:
            try:
                self._play_for(seconds)
                results = settle(self._ended, self.oracle, self.runner)
            except Disagreement:
                self._start_again()
            else:
                self._ended = []
                return results

    def snapshot(self, row: int) -> bytes:
        """The running cell as of its last complete round."""
        assert self._running is not None
        mark = {_AFTER_FALLBACK: np.ones(1)} if self.oracle.has_fallen_back else {}
        return safetensors.numpy.save(self._running.read_row(row) | mark)

    def release(self, count: int) -> dict[str, bytes | None]:
        """Gives up `count` cells, the waiting ones first. Each key maps to its snapshot if it was running."""
        released: dict[str, bytes | None] = {}
        while self.waiting and len(released) < count:
            released[self.waiting.pop().key] = None
        staying = max(0, len(self.tasks) - (count - len(released)))
        if staying < len(self.tasks):
            released |= {self.tasks[row].key: self.snapshot(row) for row in range(staying, len(self.tasks))}
            self._round = None
            self._keep_first(staying)
        return released

    def _play_for(self, seconds: float) -> None:
        if self.waiting and not self._is_checked:
            self._is_checked, task = True, self.waiting[0]
            image = (torch.tensor(task.clean[None]).contiguous() / 255).to(self.runner.device)
            self.oracle.check_fast_paths(image, Goals.of([task.goal]))
        now = time.perf_counter()
        deadline = now + seconds
        with torch_threads(self.oracle.backend.torch_threads):
            while len(self) and now < deadline:
                self._round = self._round or self._play_round()
                try:
                    next(self._round)
                except StopIteration:
                    self._round = None
                before, now = now, time.perf_counter()
                self._round_seconds += now - before

    def _start_again(self) -> None:
        """Every cell that is still here may have been told wrong answers."""
        self.waiting.extendleft(reversed([*(each.task for each in self._ended), *self.tasks]))
        self.tasks, self._ended, self._running, self._round = [], [], None, None

    def _play_round(self) -> Iterator[None]:
        """Yields after each batch."""
        self._admit()
        assert self._running is not None
        cost, ended = yield from self._running.play_round(self.attack, self.oracle)
        self.rounds += 1
        if total := cost.sum():
            self._running.ledger.seconds += self._round_seconds * cost / total
            self._round_seconds = 0.0
        if ended.any():
            self._retire(np.flatnonzero(ended))

    def _admit(self) -> None:
        parts = [] if self._running is None else [self._running]
        while self.waiting and len(self.tasks) < self.capacity:
            # The first cell comes alone, since its size decides how many fit in memory.
            tasks = self._next_waiting(self.capacity - len(self.tasks) if parts else 1)
            self.tasks += tasks
            parts.append(self._start(tasks))
            cell_bytes = sum(column.nbytes for column in parts[-1].leaves().values()) // len(tasks)
            room = _STATE_BYTES[self.runner.device.type] * self.runner.memory_share
            self.capacity = min(self.capacity, max(1, int(room // cell_bytes)))
        self._running = parts[0] if len(parts) == 1 else Running.join(parts)

    def _next_waiting(self, most: int) -> list[AttackTask]:
        return [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]

    def _start(self, tasks: list[AttackTask]) -> Running:
        running = Running.start(self.attack, tasks, self.runner.device)
        for row, task in enumerate(tasks):
            if task.snapshot:
                try:
                    saved = safetensors.numpy.load(task.snapshot)
                    if saved.pop(_AFTER_FALLBACK, None) is not None or not self.oracle.has_fallen_back:
                        running.write_row(row, saved)
                except (ValueError, safetensors.SafetensorError):
                    # Draws depend only on the cell, so starting again costs time and changes no result.
                    continue
        return running

    def _retire(self, rows: np.ndarray) -> None:
        assert self._running is not None
        cells, ledger = self._running.cells, self._running.ledger
        for row, image in zip(rows, self._running.images(self.attack, rows), strict=True):
            task, stop = self.tasks[row], Stop(ledger.stop[row])
            counts = int(cells.queries[row]), int(cells.steps[row]), float(ledger.seconds[row])
            flat = int(ledger.zero_gradients[row]) if self.attack.feedback is Feedback.GRADIENTS else None
            run = AttackRun(image, stop.name.lower(), *counts, ledger.trace_of(row), self.oracle.backend.name, flat)
            spares = None if self._running.passed is None else self._running.passed.spares(ledger, row)
            self._ended.append(Ended(task, Failure(task.key, NOT_FINITE) if stop is Stop.ERROR else run, spares))

        # Places are filled where they are, first by waiting cells and then by the last ones, so little is copied.
        if tasks := self._next_waiting(len(rows)):
            self._place(rows[: len(tasks)], tasks, self._start(tasks))
        empty = rows[len(tasks) :]
        staying = len(self.tasks) - len(empty)
        if len(last := np.setdiff1d(np.arange(staying, len(self.tasks)), empty)):
            self._place(empty[: len(last)], [self.tasks[row] for row in last], self._running.take(last))
        self._keep_first(staying)

    def _place(self, rows: np.ndarray, tasks: list[AttackTask], source: Running) -> None:
        assert self._running is not None
        self._running.put(rows, source)
        for row, task in zip(rows, tasks, strict=True):
            self.tasks[row] = task

    def _keep_first(self, count: int) -> None:
        assert self._running is not None
        del self.tasks[count:]
        self._running = self._running.span(0, count) if count else None
