"""Workers, as the scheduler sees them. Each has a number that is never used again."""

from dataclasses import dataclass
from typing import Any, Protocol

from sweep.engine.messages import Order, Reply


@dataclass(frozen=True)
class Place:
    """Where a worker runs. One that is started to replace another has the same place, and any fault that it has."""

    node: str
    device: str  # a GPU, or a share of the cores

    def __str__(self) -> str:
        return f"{self.device} of {self.node}"


@dataclass(frozen=True)
class Joined:
    """A worker is ready for orders."""

    place: Place


@dataclass(frozen=True)
class Death:
    """The worker is gone, with all that it held and every order in flight."""

    reason: str
    with_its_node: bool = False  # so none of its tasks is to blame


Event = Joined | Reply | Death


class Pool(Protocol):
    def fit(self, tasks: int) -> bool:
        """Splits the cores anew, between no more workers than so many tasks keep busy. Says if all were dismissed."""

    def want(self, count: int) -> None:
        """Asks for up to so many workers. It dismisses none that has joined."""

    def starting(self) -> int:
        """How many workers that there is room for have yet to join."""

    def shortage(self) -> str:
        """What it has asked for, and what there is."""

    def share(self, model: bytes) -> Any:
        """Stands for the model in any number of orders."""

    def send(self, worker: int, order: Order) -> None: ...

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        """Each worker answers its orders in the order sent."""

    def dismiss(self, worker: int) -> None: ...


class InProcess:
    """One worker inside the driver: no start-up, and a debugger or profiler sees everything."""

    def __init__(self, device: str) -> None:
        from sweep.engine.worker import Worker

        self._worker, self._has_joined = Worker(device), False
        self._orders: list[Order] = []

    def fit(self, tasks: int) -> bool:
        return False

    def want(self, count: int) -> None:
        pass

    def starting(self) -> int:
        return 0

    def shortage(self) -> str:
        return ""

    def share(self, model: bytes) -> bytes:
        return model

    def send(self, worker: int, order: Order) -> None:
        self._orders.append(order)

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        if not self._has_joined:
            self._has_joined = True
            return [(0, Joined(Place("", "")))]
        return [(0, self._worker.work(self._orders.pop(0)))] if self._orders else []

    def dismiss(self, worker: int) -> None:
        self._has_joined = False
