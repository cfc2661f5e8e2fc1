"""The largest actor's peak resident memory."""

from collections.abc import Iterator
from typing import Any

from benchmarks.ours import run_sweep
from benchmarks.workloads import MODELS, Workload

HEADER = "model", "attack", "cells", "peak GB"
CASES: list[tuple[str, int, dict[str, Any]]] = [
    ("resnet50", 4, {"name": "ea", "target": "random", "max_queries": 100}),
    ("resnet50", 40, {"name": "ea", "target": "random", "max_queries": 100}),
    ("mobilenetv3", 2, {"name": "hopskipjump", "probes": 10_000, "iterations": 1}),
    ("mobilenetv3", 80, {"name": "boundary", "max_queries": 100}),
    ("mobilenetv3", 80, {"name": "autoattack", "norm": "l2", "eps": 0.02, "max_queries": 20}),
    ("mobilenetv3", 80, {"name": "fab", "norm": "l2", "eps": 0.02, "max_queries": 10}),
    ("mobilenetv3", 80, {"name": "cascade", "norm": "l2", "eps": 0.02, "max_queries": 30}),
    ("mobilenetv3", 80, {"name": "rays", "max_queries": 30}),
    ("mobilenetv3", 80, {"name": "mi_fgsm", "surrogates": [MODELS["mobilenetv3"]], "diversity": 0.5, "smoothing": 15}),
]


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, count, attack in CASES:
        if only in f"{name} {attack['name']}":
            done = run_sweep(Workload(name), count, attack)
            label = " ".join(str(value) if key == "name" else f"{key}={value}" for key, value in attack.items())
            yield name, label, len(done.rows), f"{done.largest_actor_bytes / 1e9:.2f}"
