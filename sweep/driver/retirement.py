"""Finds the workers that fail what others finish."""

from collections import Counter

from sweep.driver.pool import Place

_STRIKES = 3  # in a row, since a model that fails now and then does so on sound workers too


class Retirement:
    """Keeps each place's record. A place is retired once others have finished three tasks in a row that it failed."""

    def __init__(self) -> None:
        self.retired: set[Place] = set()
        self._failed: dict[Place, set[str]] = {}  # the tasks that failed at a place since it last finished one
        self._strikes: Counter[Place] = Counter()

    def failed(self, key: str, place: Place) -> None:
        self._failed.setdefault(place, set()).add(key)

    def blamed(self, key: str) -> None:
        """The task itself was at fault."""
        for keys in self._failed.values():
            keys.discard(key)

    def finished(self, key: str, place: Place) -> list[Place]:
        """Gives the places that are retired because of it."""
        self._failed.pop(place, None)
        self._strikes.pop(place, None)
        struck = [other for other, keys in self._failed.items() if key in keys and other not in self.retired]
        self._strikes.update(struck)
        self.retired.update(newly := [other for other in struck if self._strikes[other] >= _STRIKES])
        return newly
