"""Our attacks at settings for which there are published figures, and no peer to run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.ours import run_sweep
from benchmarks.workloads import Workload

HEADER = "model", "attack", "budget", "successes", "median L2", "median queries", "mean queries"
CASES: list[tuple[str, int, dict[str, Any]]] = [
    ("mobilenetv3", 8, {"name": "hopskipjump", "max_queries": 2500, "subspace": 4}),
    ("resnet50", 100, {"name": "square", "max_queries": 10_000}),
    ("resnet50", 12, {"name": "rays", "max_queries": 10_000}),
    ("resnet18", 20, {"name": "mga", "max_queries": 1000}),
    ("resnet18", 20, {"name": "mga", "max_queries": 1000, "surrogates": ["resnet50", "timm/mobilenetv2_100.ra_in1k"]}),
]


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, count, attack in (case for case in CASES if only in f"{case[0]} {case[2]['name']}"):
        rows = run_sweep(Workload(name), count, attack).rows
        l2, queries = np.where(rows["success"].fill_null(False), rows["l2"], np.inf), rows["queries"].to_numpy()
        label = " ".join([attack["name"], *(key for key in attack if key not in ("name", "max_queries"))])
        figures = f"{np.median(l2):.3g}", f"{np.median(queries):,.0f}", f"{queries.mean():,.0f}"
        yield name, label, f"{attack['max_queries']:,}", f"{np.isfinite(l2).sum()}/{len(l2)}", *figures
