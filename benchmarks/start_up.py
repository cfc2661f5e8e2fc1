"""A whole small run through the command, with warm caches, against the time that importing torchvision takes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.ours import run_job
from benchmarks.workloads import Workload, data_folder

HEADER = "model", "images", "attacking", "the whole run", "importing torchvision", "ratio"
_CASES = {"resnet20": ("cifar10-test.npz", 20), "mobilenetv3": ("imagenet-100", 6)}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, (images, count) in (each for each in _CASES.items() if only in each[0]):
        job = {
            "images": {"path": str(data_folder() / images), "count": count},
            "models": [Workload(name).block],
            "attacks": [{"name": "pgd"}, {"name": "square", "max_queries": 50}],
        }
        run_job(job)
        runs = [(done.stages["attacking"], done.seconds, _import_seconds()) for done in map(run_job, [job] * 3)]
        seconds = list(map(statistics.median, zip(*runs, strict=True)))
        yield name, count, *(f"{each:.1f} s" for each in seconds), f"{seconds[1] / seconds[2]:.2f}"


def _import_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torchvision"], check=True)
    return time.perf_counter() - start
