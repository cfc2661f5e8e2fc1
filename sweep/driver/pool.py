"""A pool starts workers and carries orders to them. This file has its interface, and the pool of `--workers 0`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from sweep.engine.messages import Order, Reply


@dataclass(frozen=True)
class Place:
    """A place is where a worker runs. A dead worker's replacement gets the same place, and so any fault of it."""

    node: str
    device: str  # a GPU, or a share of the cores

    def __str__(self) -> str:
        return f"{self.device} of {self.node}"


@dataclass(frozen=True)
class Death:
    """The worker is gone, with its tasks and every order that it had not answered."""

    reason: str
    with_its_node: bool = False  # so none of its tasks is to blame


# A worker's first event is its Place, which says that it is ready for orders.
Event = Place | Reply | Death


class Pool(ABC):
    """Each worker has a number that is never used again. The defaults suit a fixed set of workers in this process."""

    @abstractmethod
    def send(self, worker: int, order: Order) -> None:
        """Queues an order without waiting. A worker answers its orders in the order sent."""

    @abstractmethod
    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        """Waits for events, and gives each with its worker's number."""

    @abstractmethod
    def stop(self, worker: int) -> None:
        """Ends a worker, whatever it is doing."""

    def split_cores(self, tasks: int) -> bool:
        """Shares the cores between no more workers than so many tasks keep busy. Says if that stopped all workers."""
        return False

    def request(self, count: int) -> None:  # noqa: B027
        """Asks for up to so many workers. It stops none that is ready."""

    def starting(self) -> int:
        """Counts the workers that there is room for, but that are not ready yet."""
        return 0

    def shortage(self) -> str:
        """Says what a worker needs and what there is, for when none starts."""
        return ""

    def share(self, model: bytes) -> Any:
        """Gives a reference to a pickled model, for use in any number of orders."""
        return model


class LocalPool(Pool):
    """Runs one worker inside the driver: there is no start-up, and a debugger or profiler sees everything."""

    def __init__(self, device: str) -> None:
        from sweep.engine.worker import Worker

        self._worker, self._is_announced = Worker(device), False
        self._orders: list[Order] = []

    def send(self, worker: int, order: Order) -> None:
        self._orders.append(order)

    def receive(self, timeout: float) -> list[tuple[int, Event]]:
        if not self._is_announced:
            self._is_announced = True
            return [(0, Place("", ""))]
        return [(0, self._worker.work(self._orders.pop(0)))] if self._orders else []

    def stop(self, worker: int) -> None:
        self._is_announced = False
