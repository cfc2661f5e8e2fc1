"""Shows progress on stderr: a live bar on a terminal, and plain lines elsewhere."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from sweep.driver.queues import Queue
from sweep.engine.messages import Reply
from sweep.terminal import duration, printable

_LINE_SECONDS = 10.0
_REFRESH_SECONDS = 0.2
_RATE_SECONDS = 15.0
_ENOUGH_TO_AVERAGE = 3


@dataclass
class _Tally:
    """Counts what one queue has to do, and what it has done."""

    tasks: int
    query_bound: int
    done: int = 0
    queries: int = 0
    seconds: float = 0.0


class Progress:
    def __init__(self, job: str, published: dict[str, Any]) -> None:
        """Keeps the latest line in `published` too, where `sweep status` finds it."""
        self.job, self.stage, self._published = job, "planning", published
        published |= {"job": job, "progress": self.stage}
        self.cells = self.done = self.failed = 0
        self.model_names: dict[str | None, str] = {}  # the job's name for each lane's model
        self._units = "cells", "queries"
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        text = bars.TextColumn("{task.description}", markup=False)
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=20), text, console=self._console, transient=True, redirect_stdout=False
        )
        self._row = self._bar.add_task("", total=None)
        self._tallies: dict[Queue, _Tally] = {}
        self._workers = 1
        self._queries = 0
        self._history: deque[tuple[float, int]] = deque()
        self._printed_at = self._shown_at = 0.0
        self._notes: set[str] = set()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def counting(self, total: int, things: str, work: str, done: int = 0) -> None:
        """Starts a new count, as of 600 "cells" whose work is measured in "queries"."""
        self.cells, self.done, self.failed, self._units = total, done, 0, (things, work)

    def begin(self, stage: str, queues: Sequence[Queue] = ()) -> None:
        if stage != self.stage:
            self._printed_at = 0.0
        self.stage = stage
        # A stage that the driver began goes on with its counts when workers take it over.
        if queues and list(queues) != list(self._tallies):
            self._tallies = {queue: _Tally(len(queue), queue.query_bound) for queue in queues}
            self._working_since = math.inf
        self._history = deque([(time.monotonic(), self._queries)])
        self._show()

    def count(self, queue: Queue, reply: Reply, workers: int) -> None:
        """Takes in a worker's reply, and prints its notes."""
        about_model = [f"{self.model_names.get(queue.lane.model, 'training')}: {note}" for note in reply.notes]
        for note in about_model + reply.machine_notes:
            self.note(note)
        tally, now, self._workers = self._tallies[queue], time.monotonic(), workers
        tally.done += len(reply.done)
        tally.queries += reply.queries
        tally.seconds += reply.seconds
        self._queries += reply.queries
        if reply.queries:
            self._working_since = min(self._working_since, now - reply.seconds)
        self._history.append((now, self._queries))
        while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()
        if now > self._shown_at + _REFRESH_SECONDS:
            self._show()

    def end(self) -> None:
        if total := sum(tally.queries for tally in self._tallies.values()):
            seconds = time.monotonic() - self._working_since
            self._console.print(f"{self.job}: {self.stage} took {seconds:,.2f} s for {total:,} {self._units[1]}")

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._console.print(printable(f"note: {text}"))

    def _show(self) -> None:
        self._published["progress"] = line = self._line()
        self._shown_at = time.monotonic()
        if self._console.is_terminal:
            self._bar.update(self._row, description=line, total=self.cells or None, completed=self.done)
        elif self._shown_at > self._printed_at + _LINE_SECONDS:
            self._printed_at = self._shown_at
            self._console.print(f"{self.job}: {line}")

    def _line(self) -> str:
        parts = [self.stage]
        if self.cells:
            parts.append(
                f"{self.done:,}/{self.cells:,} {self._units[0]}" + (f" ({self.failed:,} failed)" if self.failed else "")
            )
        if len(self._history) > 1 and self._history[-1][1] > self._history[0][1]:
            (start, first), (end, last) = self._history[0], self._history[-1]
            parts.append(f"{(last - first) / (end - start):,.0f} {self._units[1]}/s")
        if self._workers > 1:
            parts.append(f"{self._workers:,} workers")
        return ", ".join([*parts, *self._time_left()])

    def _time_left(self) -> list[str]:
        seconds, by_budget = self.seconds_left()
        return [f"{'up to' if by_budget else 'about'} {duration(seconds)} left"] if seconds else []

    def seconds_left(self) -> tuple[float, bool]:
        """Estimates the stage's, and says whether that assumes that some attacks use their whole budget.

        A lane is expected to go on as its finished tasks did, but only while its budget lasts.
        """
        tallies = self._tallies.values()
        overall = sum(each.seconds for each in tallies) / max(1, sum(each.queries for each in tallies))
        seconds, by_budget = 0.0, False
        for tally in (each for each in tallies if each.done < each.tasks):
            per_query = tally.seconds / tally.queries if tally.queries else overall
            budget = max(0, tally.query_bound - tally.queries) * per_query
            usual = tally.seconds / max(1, tally.done) * (tally.tasks - tally.done)
            is_usual = tally.done >= _ENOUGH_TO_AVERAGE and (usual < budget or not tally.query_bound)
            seconds += usual if is_usual else budget
            by_budget |= not is_usual and tally.query_bound > 0
        return seconds / self._workers, by_budget
