"""What PGD breaks behind each random defense on ResNet-20: unaware of it, on single draws, and with EOT."""

import tempfile
from collections.abc import Iterator
from typing import Any

import polars as pl

import sweep
from benchmarks.workloads import Workload, data_folder

HEADER = "defense", "oblivious", "one draw", "20 draws"
_DEFENSES = [{"name": "noise", "sigma": 0.05}, {"name": "resize_pad"}]


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for defense in (each for each in _DEFENSES if only in str(each["name"])):
        job = {
            "images": {"path": str(data_folder() / "cifar10-test.npz"), "count": 100},
            "models": [Workload("resnet20").block],
            "attacks": [{"name": "pgd", "eps": "2/255", "eot": [1, 20]}],
            "defenses": [defense | {"adaptive": [False, True]}],
        }
        with tempfile.TemporaryDirectory() as folder:
            rows = sweep.run(job, folder, workers=0).store.results.collect()
        rows = rows.filter(pl.col("clean_predicted") == pl.col("label"), defense=defense["name"], status="ok")
        rows = rows.filter(pl.len().over("image") == 4)
        is_single = pl.col("attack_params").str.contains('"eot":1,')
        kinds = ~pl.col("adaptive") & is_single, pl.col("adaptive") & is_single, pl.col("adaptive") & ~is_single
        yield defense, *(f"{(own := rows.filter(kind)['success']).sum()}/{len(own)}" for kind in kinds)
