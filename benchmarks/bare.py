"""The fastest bare forward pass in float32: OpenVINO on one fixed batch, as a process per core, at the best size."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.synchronize import Barrier

import torch

from benchmarks.stopwatch import rate_of
from benchmarks.workloads import Workload
from sweep.kernels.backends import Forward
from sweep.kernels.openvino_backend import OpenVinoNetwork, exported


@contextmanager
def bare_model(workload: Workload) -> Iterator[Callable[[], float]]:
    """Gives a function that measures images per second. Call it beside each case, since a shared machine drifts."""
    cores, context = torch.get_num_threads(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cores, context) as pool:

        def rate(batch: int) -> float:
            return sum(pool.map(functools.partial(_own_rate, workload, batch), [manager.Barrier(cores)] * cores))

        yield functools.partial(rate, max((16, 64) if workload.is_cifar else (1, 4), key=rate))


@functools.cache
def single_threaded(workload: Workload) -> Forward:
    torch.set_num_threads(1)
    graph = exported(workload.network(), torch.rand(2, *workload.shape))
    return OpenVinoNetwork(lambda: graph, "float32", 1)


def _own_rate(workload: Workload, batch: int, together: Barrier) -> float:
    forward = single_threaded(workload)
    together.wait()
    return rate_of(forward, torch.rand(batch, *workload.shape))
