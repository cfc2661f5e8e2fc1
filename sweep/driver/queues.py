"""One lane's work, and which of its tasks are suspected of bringing a worker down."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from sweep.driver.pool import Place
from sweep.engine.messages import Failure, Lane, Result, Task

ATTEMPTS = 3
_NARROWING = 8
_MOST_AWAITING = 3  # of one worker's failures that wait for another's try, before it gets no more of the lane

# Says whether a task that has failed at a place must be left to a worker other than the one that asks.
MustLeave = Callable[[Place], bool]


@dataclass(frozen=True)
class _Suspicion:
    deaths: int = 0
    company: float = math.inf  # the most tasks that a worker may hold along with this one, itself included
    failed_at: Place | None = None  # where it first failed with no other task to blame


@dataclass(eq=False)
class Queue:
    """Tasks are made only as workers need them; a Failure stands for one that could not be made."""

    lane: Lane
    tasks: Iterator[Task | Failure]
    unmade: int
    on_done: Callable[[Any], None]  # takes a Failure, or the kind of result that its tasks give
    query_bound: int = 0  # of all its tasks together
    returned: deque[Task] = field(default_factory=deque)
    unable: dict[Place, str] = field(default_factory=dict)  # where its models cannot be loaded, and why
    deaths_while_loading: Counter[Place] = field(default_factory=Counter)
    served: dict[str, float] = field(default_factory=dict)  # the seconds that each unfinished attack has had
    _suspects: dict[str, _Suspicion] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.unmade + len(self.returned)

    def has_work(self, must_leave: MustLeave) -> bool:
        """Whether `take` would give anything to a worker that holds nothing."""
        if not self._suspects:
            return bool(self)
        left = sum(self._is_left(task.key, must_leave) for task in islice(self.returned, _MOST_AWAITING))
        return left < min(len(self), _MOST_AWAITING)

    def take(self, held: Mapping[str, Task], most: float, must_leave: MustLeave = lambda _: False) -> list[Task]:
        """Tasks for a worker that has `held`, and should have no more than `most` in all."""
        if self._suspects:
            most = min([most, *map(self._company, held)])
        tasks: list[Task] = []
        left: list[Task] = []
        while self.returned and len(left) < _MOST_AWAITING:
            if self._is_left(key := self.returned[0].key, must_leave):
                left.append(self.returned.popleft())
            elif len(held) + len(tasks) < min(most, self._company(key)):
                tasks.append(self.returned.popleft())
                most = min(most, self._company(key))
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
        """Whether something has failed that may be a worker's fault."""
        return bool(self._suspects or self.unable)

    @property
    def least_served(self) -> float:
        return self.served.get(self.returned[0].key, 0) if self.returned else 0

    def give_back(self, tasks: list[Task]) -> None:
        """Those that have had the least time go first, since they may have the most to go."""
        if tasks:
            self.returned = deque(sorted([*tasks, *self.returned], key=lambda task: self.served.get(task.key, 0)))

    def finish(self, result: Result) -> None:
        self.served.pop(result.key, None)
        self.clear_of_suspicion(result.key)
        self.on_done(result)

    def clear_of_suspicion(self, key: str) -> None:
        self._suspects.pop(key, None)

    def suspect_group(self, tasks: list[Task], *, died: bool) -> None:
        """They failed together. They are tried again in ever smaller groups, so that a guilty one fails alone."""
        for task in reversed(tasks):
            known = self._suspects.get(task.key, _Suspicion())
            self._suspects[task.key] = _Suspicion(
                known.deaths + died, max(1, len(tasks) // _NARROWING), known.failed_at
            )
            self.returned.appendleft(task)

    def suspect(self, task: Task, result: Result, place: Place, must_leave: MustLeave, *, died: bool) -> bool:
        """It failed alone at `place`. It ends with `result` unless it is owed another try. Says whether it ended."""
        known = self._suspects.get(task.key, _Suspicion())
        deaths, failed_at = known.deaths + died, known.failed_at or place
        # A second worker that is expected may never come, so deaths have a limit of their own.
        if (must_leave(failed_at) and deaths < 3 * ATTEMPTS) or (died and deaths < ATTEMPTS):
            # After a mere error it may join a full batch, so that no sound worker has to be drained for it.
            self._suspects[task.key] = _Suspicion(deaths, 1 if died else math.inf, failed_at)
            self.returned.appendleft(task)
            return False
        if died and isinstance(result, Failure):
            result = Failure(task.key, f"its worker died {deaths} times: {result.message}")
        self.finish(result)
        return True

    def fail(self, message: str) -> None:
        self._suspects.clear()
        while self:
            for task in self.take({}, 1):
                self.on_done(Failure(task.key, message))

    def _is_left(self, key: str, must_leave: MustLeave) -> bool:
        failed_at = self._suspects[key].failed_at if key in self._suspects else None
        return failed_at is not None and must_leave(failed_at)

    def _company(self, key: str) -> float:
        return self._suspects[key].company if key in self._suspects else math.inf
