"""Rates once warmed up: of a call, and of a peer's queries as the model sees them."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_WARM_UP, _SECONDS = 0.5, 2.0
# Hard enough that most cells run long, since an attack that ends at once would time only the start.
HARD: dict[str, dict[str, Any]] = {
    "ea": {"eps": 1 / 255},
    "simba": {"step": 0.02},
    "square": {"eps": 1 / 255},
    "mga": {"eps": 1 / 255},
    "hopskipjump": {},
    "boundary": {},
    "bim": {"steps": 5},
    "pgd": {"steps": 10},
    "apgd": {"eps": 1 / 255, "steps": 20},
    "fab": {"eps": 1 / 255, "steps": 20, "targets": 1},
    "autoattack": {"eps": 1 / 255},
    "cascade": {"eps": 1 / 255},
    "rays": {"eps": 1 / 255},
    "mi_fgsm": {"steps": 10, "surrogates": ["cifar10/resnet20"]},
    "outside": {"steps": 5, "outside": f"{Path(__file__).with_name('wrapped.py')}:bim"},
}


class _TimeIsUp(Exception):
    pass


class _Stopwatch(nn.Module):
    def __init__(self, network: nn.Module, seconds: float) -> None:
        super().__init__()
        self.network, self.seconds, self.calls = network, seconds, []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.calls.append((time.perf_counter(), len(images)))
        if self.calls[-1][0] > self.calls[0][0] + _WARM_UP + self.seconds and len(self.timed()) > 2:
            raise _TimeIsUp
        # Under NumPy 2, some of ART's queries are float64.
        return self.network(images.float())

    def timed(self) -> list[tuple[float, int]]:
        return [call for call in self.calls if call[0] > self.calls[0][0] + _WARM_UP]


def rate_of(action: Callable[[Any], Any], images: Any, seconds: float = 1.0) -> float:
    """Images a second."""
    action(images)
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        action(images)
        count += len(images)
    return count / spent


def peer_rate(
    peer: Callable[..., None],
    network: nn.Module,
    images: np.ndarray,
    labels: np.ndarray,
    batch: int,
    attack: dict,
    seconds: float = _SECONDS,
) -> float:
    stopwatch = _Stopwatch(network, seconds).eval()
    with contextlib.suppress(_TimeIsUp):
        while True:
            peer(stopwatch, images.astype(np.float32) / 255, labels, batch, attack)
    times, sizes = zip(*stopwatch.timed(), strict=True)
    return sum(sizes[:-1]) / (times[-1] - times[0])
