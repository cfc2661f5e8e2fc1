"""The options of `sweep run` that choose its workers."""

import itertools
import logging
import os
from dataclasses import dataclass

from sweep.errors import InputError

PATIENCE_SECONDS = 600.0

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
        """Gives the address to join, if any. Ray sets RAY_ADDRESS for a submitted job; "local" means no cluster."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return address if address and address != "local" else None

    def torch_device(self) -> str:
        """Gives the device for work in this process."""
        return next((f"cuda:{number}" for number in self.local_gpus(for_actors=False)), "cpu")

    def local_gpus(self, *, for_actors: bool = True) -> list[int]:
        """Gives torch's numbers for the GPUs to use on this machine. Ray would count unusable ones too."""
        from sweep.kernels import devices

        if self.device == "cpu":
            return []
        gpus = devices.working_gpus_for_others() if for_actors else list(itertools.islice(devices.working_gpus(), 1))
        if not gpus and self.device == "gpu":
            raise InputError("--device gpu: this machine has none that torch can use")
        if not gpus and devices.listed_gpus():
            log.warning("note: torch cannot compute on this machine's GPUs, so the CPU is used")
        return gpus
