"""Which workers a run asks for."""

import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sweep.errors import InputError

PATIENCE_SECONDS = 600.0
_ACTOR_BYTES = 3 * 2**30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerOptions:
    address: str | None = None
    workers: int | None = None
    device: str | None = None  # "gpu" or "cpu"; by default GPUs if there are any
    patience: float = PATIENCE_SECONDS

    def __post_init__(self) -> None:
        if self.workers is not None and (self.workers < 0 or (self.address and not self.workers)):
            raise InputError(f"--workers must be {1 if self.address else 0} or more")
        if self.device not in (None, "gpu", "cpu"):
            raise InputError(f'--device must be "gpu" or "cpu", not {self.device!r}')
        if not self.patience > 0:
            raise InputError("--patience must be above 0")

    @property
    def cluster(self) -> str | None:
        """The address to join. Ray sets the variable for a submitted job, and its `local` means no cluster."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return address if address and address != "local" else None

    def torch_device(self) -> str:
        """The device for work in this process."""
        from sweep.kernels.devices import working_gpus

        gpus = self._local_gpus(lambda: list(itertools.islice(working_gpus(), 1)))
        return f"cuda:{gpus[0]}" if gpus else "cpu"

    def worker_gpus(self) -> list[int]:
        """Torch's numbers for the GPUs that workers on this machine get. Ray would count unusable ones too."""
        from sweep.kernels.devices import working_gpus_for_others

        return self._local_gpus(working_gpus_for_others)

    def _local_gpus(self, find: Callable[[], list[int]]) -> list[int]:
        from sweep.kernels.devices import listed_gpus

        if self.device == "cpu":
            return []
        if not (gpus := find()):
            if self.device == "gpu":
                raise InputError("--device gpu: this machine has none that torch can use")
            if listed_gpus():
                log.warning("note: torch cannot compute on this machine's GPUs, so the CPU is used")
        return gpus


@dataclass(frozen=True)
class Seat:
    """What one actor reserves."""

    cpus: int
    gpus: int
    memory: int = 0

    def count_on(self, nodes: Sequence[Mapping[str, float]]) -> int:
        needs = {name: need for name, need in (("CPU", self.cpus), ("GPU", self.gpus), ("memory", self.memory)) if need}
        return sum(min(int(node.get(name, 0) // need) for name, need in needs.items()) for node in nodes)


def plan_seat(nodes: Sequence[Mapping[str, float]], options: WorkerOptions, tasks: int) -> Seat:
    """Single-threaded actors are the fastest split, so threads are added only when there are too few tasks."""
    if options.device == "gpu" or (options.device is None and any(node.get("GPU") for node in nodes)):
        return Seat(0, 1)
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not nodes:
        return Seat(1, 0, 0 if options.workers else _ACTOR_BYTES)
    memory = 0 if options.workers else int(min(_ACTOR_BYTES, *(node.get("memory", 0) for node in nodes)))
    count = min(Seat(1, 0, memory).count_on(nodes), options.workers or tasks)
    seats = (Seat(cpus, 0, memory) for cpus in range(int(min(node["CPU"] for node in nodes)), 0, -1))
    return next(seat for seat in seats if seat.count_on(nodes) >= count)
