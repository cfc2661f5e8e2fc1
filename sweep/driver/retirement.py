"""Finds the faulty workers: those that fail the tasks which others then finish."""

from collections import Counter
from collections.abc import Iterable

from sweep.driver.pool import Place

_STRIKES = 3  # in a row, since a model that fails now and then does so on sound workers too


class Retirement:
    """Keeps each place's record. A place is retired once others have finished three tasks in a row that it failed."""

    def __init__(self) -> None:
        self.retired: set[Place] = set()
        self.failures: dict[Place, set[str]] = {}  # the tasks that failed at a place since it last finished one
        self._strikes: Counter[Place] = Counter()

    def failed(self, keys: Iterable[str], place: Place) -> None:
        self.failures.setdefault(place, set()).update(keys)

    def blamed(self, key: str) -> None:
        """Holds a task against no place, since the task itself was at fault."""
        for keys in self.failures.values():
            keys.discard(key)

    def finished(self, key: str, place: Place) -> list[Place]:
        """Counts a strike against each place where the task had failed, and gives those that this retires."""
        self.failures.pop(place, None)
        self._strikes.pop(place, None)
        struck = [other for other, keys in self.failures.items() if key in keys and other not in self.retired]
        self._strikes.update(struck)
        self.retired.update(newly := [other for other in struck if self._strikes[other] >= _STRIKES])
        return newly
