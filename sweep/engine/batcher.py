"""The continuous batcher: admit cells, play rounds, and give each finished cell's place to a waiting one."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from sweep.attacks.base import AttackKind, Feedback, Stop
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.judge import Ended, settle
from sweep.engine.messages import NOT_FINITE, AttackRun, AttackTask, Failure
from sweep.engine.oracle import Oracle
from sweep.engine.running import Running
from sweep.engine.stages import MERIT, StagedCell
from sweep.kernels.backends import FLOAT32
from sweep.kernels.execution import Disagreement, Runner, torch_threads

# A round this long hides the cost of its own bookkeeping, and a CPU's cache still holds its images.
_ROUND_SECONDS = 0.04
_STATE_BYTES = 2**28, 2**31  # on a CPU, and on a GPU
_FIRST_PROBES = 100  # a shorter budget may end before a sound attack asks about its first iterate
_OUTSIDE = "the attack asked about no image within its bound; cell.threat takes levels, from 0 to 255"


class Batcher:
    """Runs one attack on one model, for cells of any image, goal, settings and age."""

    def __init__(
        self,
        kind: type[AttackKind],
        runner: Runner,
        surrogates: Sequence[Runner] = (),
        defense: Defense | None = None,
        precision: str = FLOAT32,
    ) -> None:
        self.kind, self.runner = kind, runner
        self.oracle = Oracle(runner, surrogates, defense or NoDefense(), kind.feedback, precision)
        Runner.load(*self.oracle.main_work)
        backend = self.oracle.backend
        batches = max(1, round(_ROUND_SECONDS / (backend.seconds_per_image * backend.batch_size)))
        self.capacity = min(math.ceil(batches * backend.batch_size / kind.width), 16 * runner.largest_batch)
        self.waiting: deque[AttackTask] = deque()
        self._admitted: dict[str, StagedCell] = {}
        self._batches: dict[type[AttackKind], _Batch] = {}  # an ensemble has one for each attack of its stages
        self._round: Iterator[None] | None = None
        self.rounds, self.cell_bytes, self._round_seconds = 0, 1, 0.0
        self._ended: list[Ended] = []

    def __len__(self) -> int:
        return len(self._admitted) + len(self.waiting)

    @property
    def running(self) -> list[str]:
        """The keys of the cells that have begun."""
        return list(self._admitted)

    @torch.no_grad()
    def run(self, seconds: float) -> list[tuple[AttackTask, AttackRun | Failure]]:
        """Works until time is up or no cell is left, and gives the cells that ended. A round can span calls."""
        while True:
            try:
                self._play_for(seconds)
                results = settle(self._ended, self.oracle, self.runner)
            except Disagreement:
                # Every cell that is still here may have been told wrong answers.
                held = [each.task for each in self._ended] + [each.task for each in self._admitted.values()]
                self.waiting.extendleft(reversed(held))
                self._admitted, self._batches, self._ended, self._round = {}, {}, [], None
            else:
                self._ended = []
                return results

    def snapshots(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Gives what each of these running cells needs to go on elsewhere."""
        arrays = {key: self._admitted[key].saved for key in keys}
        for batch in self._batches.values():
            if batch.running and (own := [key for key in keys if key in batch.rows]):
                arrays |= zip(own, batch.running.snapshots([batch.rows[key] for key in own]), strict=True)
        return {key: self._admitted[key].snapshot(each) for key, each in arrays.items()}

    def release(self, count: int) -> dict[str, bytes | None]:
        """Gives up `count` cells, the waiting ones first. Each key maps to its snapshot if it had begun."""
        released: dict[str, bytes | None] = {}
        while self.waiting and len(released) < count:
            released[self.waiting.pop().key] = None
        for key, snapshot in self.snapshots(self.running[::-1][: count - len(released)]).items():
            released[key], self._round = snapshot, None
            batch = self._batches[self._admitted.pop(key).kind]
            batch.rows.pop(key, None)
            batch.entering.pop(key, None)
        return released

    def _play_for(self, seconds: float) -> None:
        now = time.perf_counter()
        deadline = now + seconds
        with torch_threads(self.runner.threads_for(self.oracle.backend)):
            while len(self) and now < deadline:
                self._round = self._round or self._play_round()
                if next(self._round, "over") == "over":
                    self._round = None
                before, now = now, time.perf_counter()
                self._round_seconds += now - before

    def _play_round(self) -> Iterator[None]:
        """Plays one round of the fullest batch, and yields after each pass through the model."""
        # The first cell comes alone, since its size decides how many fit in memory.
        while self.waiting and len(self._admitted) < (self.capacity if self._batches else 1):
            cell = StagedCell(self.kind, self.waiting.popleft(), self.oracle.precision, self.oracle.fallen_back)
            self._admitted[cell.task.key] = cell
            self._enter(cell)
        batch = max(self._batches.values(), key=len)
        running = batch.refilled(self.runner.device)
        cost, ended, reduced = yield from running.play_round(batch.attack, self.oracle)
        for key, row in batch.rows.items() if reduced else ():
            self._admitted[key].precision = reduced.get(row, self._admitted[key].precision)
        self.rounds += 1
        if total := cost.sum():
            running.ledger.seconds += self._round_seconds * cost / total
            self._round_seconds = 0.0
        if ended.any():
            self._retire(batch, running, np.flatnonzero(ended))

    def _enter(self, cell: StagedCell) -> None:
        if cell.kind not in self._batches:
            self._batches[cell.kind] = batch = _Batch(cell.kind)
            columns = Running.start(batch.attack, [cell.stage_task], [1], self.runner.device).leaves().values()
            self.cell_bytes = max(self.cell_bytes, sum(column.nbytes for column in columns))
            room = _STATE_BYTES[self.runner.device.type != "cpu"] * self.runner.memory_share
            self.capacity = min(self.capacity, max(1, int(room // self.cell_bytes)))
        self._batches[cell.kind].entering[cell.task.key] = cell

    def _retire(self, batch: "_Batch", running: Running, rows: np.ndarray) -> None:
        cells, ledger, keys = running.cells, running.ledger, {row: key for key, row in batch.rows.items()}
        each_spares = running.passed.spares(ledger, rows) if running.passed else [[] for _ in rows]
        found = rows.tolist(), running.images(batch.attack, rows), ledger.traces_of(rows), each_spares
        for row, image, trace, spares in zip(*found, strict=True):
            cell, stop = self._admitted[keys[row]], Stop(ledger.stop[row])
            del batch.rows[keys[row]]
            counts = int(cells.queries[row]), int(cells.steps[row]), float(ledger.seconds[row])
            flat = int(ledger.zero_gradients[row]) if self.kind.feedback is Feedback.GRADIENTS else None
            run = AttackRun(image, stop.name.lower(), *counts, trace, self.oracle.backend.name, flat)
            was_never_inside = ledger.best_score[row] == -np.inf and cell.kind.feedback is not Feedback.LABELS
            fault = NOT_FINITE if stop is Stop.ERROR else was_never_inside and run.queries > _FIRST_PROBES and _OUTSIDE
            ended = Ended(cell.task, Failure(keys[row], fault) if fault else run, spares)
            if cell.is_ensemble and isinstance(ended.run, AttackRun):
                findings = batch.attack.findings(running.state, row)
                if self.oracle.defense.is_random:
                    # The stages' own scores cannot choose between their images, since the luckiest would win.
                    ended.run = replace(run, adversarial=spares[-1]) if spares and ledger.best_met[row] else run
                    margin = self.oracle.typical_margin(ended.run.adversarial, cell.task.goal, cell.stage_task.seed)
                    findings = findings | {MERIT: margin}
                elif running.passed is not None and running.passed.ends_at_iterate[row]:
                    ((_, ended.run),) = settle([ended], self.oracle, self.runner)
                cell.saved = {}
                if isinstance(ended.run, AttackRun):
                    if not (whole := cell.finish_stage(ended.run, findings)):
                        self._enter(cell)
                        continue
                    ended = Ended(cell.task, whole, [])
            if isinstance(ended.run, AttackRun):
                ended.run = replace(ended.run, precision=cell.precision)
            self._ended.append(ended)
            del self._admitted[keys[row]]


class _Batch:
    """The cells that are in the same attack, and so share its rounds."""

    def __init__(self, kind: type[AttackKind]) -> None:
        self.attack = kind.batched()
        self.running: Running | None = None
        self.rows: dict[str, int] = {}  # each cell's; the other rows are vacant
        self.entering: dict[str, StagedCell] = {}

    def __len__(self) -> int:
        return len(self.rows) + len(self.entering)

    def refilled(self, device: torch.device) -> Running:
        """Fills vacant rows in place, first with entering cells and then with the last ones, so little is copied."""
        running, size = self.running if self.rows else None, len(self)
        if running is not None and not self.entering and size == len(running.cells):
            return running
        vacant = np.setdiff1d(np.arange(size), list(self.rows.values()))
        if self.entering:
            new, places, vacant = self._started(device), vacant[: len(self.entering)], vacant[len(self.entering) :]
            fitting = 0 if running is None else int((places < len(running.cells)).sum())
            if running is not None:
                running.put(places[:fitting], new.span(0, fitting))
                new = running if fitting == len(places) else Running.join([running, new.span(fitting, len(places))])
            running = new
            self.rows |= dict(zip(self.entering, places.tolist(), strict=True))
            self.entering = {}
        assert running is not None
        if last := {key: row for key, row in self.rows.items() if row >= size}:
            running.put(vacant, running.take(np.array(list(last.values()))))
            self.rows |= dict(zip(last, vacant.tolist(), strict=True))
        self.running = running.span(0, size)
        return self.running

    def _started(self, device: torch.device) -> Running:
        cells = list(self.entering.values())
        running = Running.start(
            self.attack, [each.stage_task for each in cells], [each.query_limit for each in cells], device
        )
        for row, cell in enumerate(cells):
            if cell.saved:
                running.restore(row, cell.saved)
                cell.saved = {}
        return running
