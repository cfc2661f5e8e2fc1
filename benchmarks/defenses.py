"""Each preprocessor: its speed beside ART's, what it costs an adaptive attack, and what BIM makes of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from art.defences import preprocessor

from benchmarks.ours import run_sweep
from benchmarks.stopwatch import rate_of
from benchmarks.workloads import Workload
from sweep.defenses import DEFENSES
from sweep.kernels.execution import torch_threads

HEADER = "model", "defense", "images/s", "ART", "adaptive square, of undefended", "oblivious BIM", "adaptive BIM"
_ART = {
    "bit_squeeze": preprocessor.FeatureSqueezing((0, 1), 4),
    "median": preprocessor.SpatialSmoothing(2, channels_first=True),
    "jpeg": preprocessor.JpegCompression((0, 1), 75, channels_first=True),
}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, count, queries in (("resnet20", 200, 60), ("mobilenetv3", 48, 80)):
        if only not in f"{name} defenses":
            continue
        workload, square = Workload(name), {"name": "square", "eps": 1 / 255, "max_queries": queries, "tau": 1 - 1e-12}
        both = [{"name": defense, "adaptive": [False, True]} for defense in _ART]
        bim = run_sweep(workload, count, {"name": "bim"}, defenses=both).rows.filter(status="ok")
        runs = run_sweep(workload, count, square, from_python=True, defenses=both).rows.filter(status="ok")
        runs = runs.filter(pl.col("adaptive") | (pl.col("defense") == "none"))
        rates = dict(runs.group_by("defense").agg(pl.sum("queries") / pl.sum("seconds")).iter_rows())
        images = workload.images(count)[0][: 32 if workload.is_cifar else 2].astype(np.float32) / 255
        for defense, theirs in _ART.items():
            with torch_threads(1):
                speeds = rate_of(DEFENSES[defense]().apply_fast, torch.from_numpy(images)), rate_of(theirs, images)
            wins = (bim.filter(defense=defense, adaptive=each)["success"] for each in (False, True))
            counts = (f"{each.sum()}/{len(each)}" for each in wins)
            yield name, defense, *map("{:,.0f}".format, speeds), f"{rates[defense] / rates['none']:.0%}", *counts
