"""A queue holds one lane's waiting tasks, and finds out which of them is to blame when a worker fails.

Tasks that were on a worker when it raised or died are suspects. They are retried in ever smaller groups, until the
guilty one fails alone. That failure is final once a second worker, if there is one, has confirmed it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from sweep.driver.pool import Place
from sweep.engine.messages import Failure, Lane, Result, Task

ATTEMPTS = 3  # deaths of workers, before a task or a model is blamed for them
_SPLIT = 8  # groups that suspects are retried in
_MOST_AWAITING = 3  # a worker gets no more of a lane while so many of its failures await another's retry

# Says whether a task that failed at a place must be retried on a worker other than the one that asks for tasks.
RetryElsewhere = Callable[[Place], bool]


@dataclass(frozen=True)
class _Suspect:
    deaths: int = 0
    max_in_flight: float = math.inf  # the most tasks that a worker may hold along with this one, itself included
    failed_at: Place | None = None  # where it first failed with no other task to blame


@dataclass(eq=False)
class Queue:
    """Makes tasks only as workers need them. Among `tasks`, a Failure stands for one that could not be made."""

    lane: Lane
    tasks: Iterator[Task | Failure]
    unmade: int  # how many `tasks` has yet to give
    on_done: Callable[[Any], None]  # takes a Failure, or the kind of result that its tasks give
    query_bound: int = 0  # of all its tasks together
    returned: deque[Task] = field(default_factory=deque)  # tasks that came back from a worker unfinished
    load_errors: dict[Place, str] = field(default_factory=dict)  # where its models cannot be loaded, and why
    deaths_while_loading: Counter[Place] = field(default_factory=Counter)
    seconds_run: dict[str, float] = field(default_factory=dict)  # the seconds that each unfinished attack has had
    _suspects: dict[str, _Suspect] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.unmade + len(self.returned)

    def has_work(self, elsewhere: RetryElsewhere) -> bool:
        """Says whether `take` would give anything to a worker that holds nothing."""
        if not self._suspects:
            return bool(self)
        left = sum(self._is_for_another(task.key, elsewhere) for task in islice(self.returned, _MOST_AWAITING))
        return left < min(len(self), _MOST_AWAITING)

    def take(self, held: Mapping[str, Task], most: float, elsewhere: RetryElsewhere = lambda _: False) -> list[Task]:
        """Gives tasks, returned ones first, to a worker that has `held` and should have no more than `most` in all."""
        if self._suspects:
            most = min([most, *map(self._max_in_flight, held)])
        tasks: list[Task] = []
        left: list[Task] = []  # for other workers
        while self.returned and len(left) < _MOST_AWAITING:
            if self._is_for_another(key := self.returned[0].key, elsewhere):
                left.append(self.returned.popleft())
            elif len(held) + len(tasks) < min(most, self._max_in_flight(key)):
                tasks.append(self.returned.popleft())
                most = min(most, self._max_in_flight(key))
            else:
                break
        # A suspect that waits for an emptier worker must not be overtaken for ever.
        may_make = not self.returned and len(left) < _MOST_AWAITING
        self.returned.extendleft(reversed(left))
        while self.unmade and may_make and len(held) + len(tasks) < most:
            self.unmade -= 1
            if isinstance(made := next(self.tasks), Failure):
                self.on_done(made)
            else:
                tasks.append(made)
        return tasks

    @property
    def is_troubled(self) -> bool:
        """Says whether something has failed that may be a worker's fault."""
        return bool(self._suspects or self.load_errors)

    @property
    def least_seconds_run(self) -> float:
        return self.seconds_run.get(self.returned[0].key, 0) if self.returned else 0

    def give_back(self, tasks: list[Task]) -> None:
        """Queues released tasks again. Those that have run least go first, since they may have the most left."""
        if tasks:
            self.returned = deque(sorted([*tasks, *self.returned], key=lambda task: self.seconds_run.get(task.key, 0)))

    def finish(self, result: Result) -> None:
        self.seconds_run.pop(result.key, None)
        self.clear_of_suspicion(result.key)
        self.on_done(result)

    def clear_of_suspicion(self, key: str) -> None:
        self._suspects.pop(key, None)

    def suspect_group(self, tasks: list[Task], *, died: bool) -> None:
        """Queues tasks that failed together, to be retried in smaller groups."""
        for task in reversed(tasks):
            known = self._suspects.get(task.key, _Suspect())
            self._suspects[task.key] = _Suspect(known.deaths + died, max(1, len(tasks) // _SPLIT), known.failed_at)
            self.returned.appendleft(task)

    def suspect(self, task: Task, result: Result, place: Place, elsewhere: RetryElsewhere, *, died: bool) -> bool:
        """Retries a task that failed alone at `place`, or else ends it with `result`. Says whether it ended."""
        known = self._suspects.get(task.key, _Suspect())
        deaths, failed_at = known.deaths + died, known.failed_at or place
        # A second worker that is expected may never come, so deaths have a limit of their own.
        if (elsewhere(failed_at) and deaths < 3 * ATTEMPTS) or (died and deaths < ATTEMPTS):
            # After a mere error it may join a full batch, so that no sound worker has to be drained for it.
            self._suspects[task.key] = _Suspect(deaths, 1 if died else math.inf, failed_at)
            self.returned.appendleft(task)
            return False
        if died and isinstance(result, Failure):
            result = Failure(task.key, f"its worker died {deaths} times: {result.message}")
        self.finish(result)
        return True

    def fail(self, message: str) -> None:
        """Ends every waiting task with this error."""
        self._suspects.clear()
        while self:
            for task in self.take({}, 1):
                self.on_done(Failure(task.key, message))

    def _is_for_another(self, key: str, elsewhere: RetryElsewhere) -> bool:
        failed_at = self._suspects.get(key, _Suspect()).failed_at
        return failed_at is not None and elsewhere(failed_at)

    def _max_in_flight(self, key: str) -> float:
        return self._suspects.get(key, _Suspect()).max_in_flight
