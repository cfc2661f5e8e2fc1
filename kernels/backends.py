"""The ways to run a network faster than its own module does, and the batch size at which each is fastest."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from sweep.kernels.cuda_graphs import GraphedForward
from sweep.kernels.folding import folded
from sweep.kernels.frozen_convolution import with_frozen_convolutions
from sweep.kernels.memory import is_out_of_memory

Forward = Callable[[torch.Tensor], torch.Tensor]
Builders = dict[str, Callable[[], Forward]]  # by name, the fastest first; each raises if it cannot take the network

PLAIN = "torch"
# On a CPU a tie goes to the larger batch, which also spreads the cost of the calls around it.
_WORTHWHILE_GAIN = {"cpu": 0.95, "cuda": 1.03}
_TUNING_SECONDS = 0.03
_LONG_BATCH_SECONDS = 0.4  # a larger batch has nothing left to spread


@dataclass(frozen=True)
class Backend:
    """One way to run a network, with its best batch size."""

    name: str
    forward: Forward
    batch_size: int
    seconds_per_image: float

    @property
    def torch_threads(self) -> int:
        """Beside ONNX Runtime, torch gets one: its idle threads would spin, and its sums would depend on them."""
        return 1 if self.name == "onnxruntime" else torch.get_num_threads()


def score_builders(network: nn.Module, sample: torch.Tensor, exported: Path | None) -> Builders:
    """Lists the back ends that give logits alone. `exported` is where an ONNX graph may be kept."""
    builders: Builders = {}
    if sample.is_cuda:
        builders["cuda-graph-folded"] = lambda: GraphedForward(folded(network))
        builders["cuda-graph"] = partial(GraphedForward, network)
    else:
        from sweep.kernels.onnx_backend import onnx_forward

        builders["onnxruntime"] = partial(onnx_forward, network, sample[:2], exported)
    return builders | {"torch-folded": partial(folded, network)}


def gradient_builders(network: nn.Module, sample: torch.Tensor) -> Builders:
    """Lists the back ends that autograd can differentiate."""
    builders: Builders = {}
    if not sample.is_cuda and torch.backends.mkldnn.is_available():
        builders["onednn-folded"] = partial(with_frozen_convolutions, network)
    return builders | {"torch-folded": partial(folded, network)}


def tuned(name: str, forward: Forward, timed: Forward, image: torch.Tensor, largest_batch: int) -> Backend:
    """Times `timed` on copies of an image, and doubles the batch until two doublings in a row gain nothing."""
    best, size = Backend(name, forward, 1, _seconds_per_image(timed, image, 1)), 2
    while size <= min(largest_batch, 4 * best.batch_size, 2 * _LONG_BATCH_SECONDS / best.seconds_per_image):
        try:
            seconds = _seconds_per_image(timed, image, size)
        except Exception as error:
            if is_out_of_memory(error):
                break
            raise
        if seconds * _WORTHWHILE_GAIN[image.device.type] < best.seconds_per_image:
            best = Backend(name, forward, size, min(seconds, best.seconds_per_image))
        size *= 2
    return best


def _seconds_per_image(forward: Forward, image: torch.Tensor, size: int) -> float:
    images = image.repeat(size, 1, 1, 1)
    # On a CPU this thread's own time is taken, or other programs' work would make a large batch look slow.
    clock = time.perf_counter if image.is_cuda else time.thread_time
    times: list[float] = []
    warm_at = math.inf
    while len(times) < 2 or time.perf_counter() < warm_at + _TUNING_SECONDS:
        start = clock()
        forward(images).cpu()
        times.append(clock() - start)
        warm_at = min(warm_at, time.perf_counter())
    return max(min(times), 1e-6) / size
