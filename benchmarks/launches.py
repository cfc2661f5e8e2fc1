"""What a round costs a GPU in launches and synchronisations, as counted on the simulated one. A graph is one launch."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

from sweep.attacks import ATTACKS
from sweep.testing import harness
from tests.device.simulated import CUDA, simulated_gpu
from tests.device.test_simulated import whole_cells

HEADER = "attack", "launches a round: 2 cells", "64 cells", "synchronisations a round: 2 cells", "64 cells"


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    with mock.patch.object(harness, "DEVICE", CUDA), simulated_gpu() as counts:
        runner = harness.runner_for(fast=True)
        for name in (name for name in ATTACKS if only in name):
            found = []
            for cells in (2, 2, 64, 64):  # The first of each size captures its graphs.
                counts.clear()
                rounds = whole_cells(name, runner, cells, budget=40)
                found.append({what: f"{count / rounds:,.0f}" for what, count in counts.items()})
            yield name, *(found[at][what] for what in ("launches", "synchronisations") for at in (1, 3))
