"""`sweep report` on a store with every row and image of the `paper1` job. The answers in it are made up."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import polars as pl
import torch
from torch import nn

import sweep
from benchmarks.ours import timed_command
from sweep.analyses.paper1.published import PAIRS
from sweep.engine import judge, prober, worker
from sweep.engine.messages import Failure, Measured, ProbeTask, Verdict
from sweep.job.load import load_job
from sweep.kernels.execution import Runner
from sweep.models.architecture import Architecture
from sweep.models.zoo import ZOO
from sweep.store.parts import scan

HEADER = "cells", "probe views", "seconds", "peak GB"
_UNITS = 2048
_RANDOM = np.random.default_rng(0)
_true_verdict = judge._verdict


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        store = fill_store(Path(folder))
        seconds, peak = timed_command("report", store.layout.root)
        counts = (
            each.select(pl.len()).collect().item() for each in (store.results, scan(store.layout, "measurements"))
        )
        yield *map("{:,}".format, counts), f"{seconds:.0f}", f"{peak / 1e9:.2f}"


def fill_store(folder: Path) -> Any:
    smooth = nn.functional.interpolate(torch.rand(100, 3, 14, 14), 224, mode="bilinear").mul(255).byte()
    np.savez(folder / "images.npz", images=smooth.numpy(), labels=np.repeat(list(PAIRS), 10))
    overrides, stand_ins = [f"images.path={folder}/images.npz", "attacks.ea.iterations=1", "attacks.bim.steps=1"], {}
    for name in (model.name for model in load_job("paper1").file.models):
        stand_ins[name] = Architecture(_bagnet if name == "bagnet17" else _network, "stand-in", 2)
        torch.save(stand_ins[name].build(1000).state_dict(), folder / name)
        overrides += [f"models.{name}.weights={folder / name}", f"models.{name}.check_accuracy=false"]
    with (
        mock.patch.dict(ZOO, stand_ins),
        mock.patch.object(worker, "measure", _made_up_measurements),
        mock.patch.object(judge, "_verdict", _always_a_success),
        mock.patch("sweep.attacks.ea.Ea.width", 1000),
    ):
        return sweep.run("paper1", folder / "store", overrides=overrides, workers=0).store


def _network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.AvgPool2d(1, 56), nn.Flatten(), nn.Linear(48, _UNITS), nn.ReLU(), nn.Linear(_UNITS, classes)
    )


def _bagnet(classes: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 1, 17, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, classes))


def _always_a_success(*arguments: Any) -> Verdict:
    verdict = _true_verdict(*arguments)
    assert isinstance(verdict, Verdict)
    # A success in which the label keeps the top probability would be shown as a tie.
    return dataclasses.replace(verdict, success=True, p_label=0.0)


def _made_up_measurements(runner: Runner, tasks: Sequence[ProbeTask]) -> list[Measured | Failure]:
    results: list[Measured | Failure] = []
    for task in tasks:
        if task.probe.reads != "logits":
            results += prober.measure(runner, [task])
            continue
        count = len((plan := prober.plan_of(task))["tile"])
        answers = dict(zip(("confidence", "p_label", "p_target"), _RANDOM.random((3, count)), strict=True))
        answers["predicted"] = _RANDOM.choice([task.goal.label, task.goal.target, 0], count)
        results.append(Measured(task.key, plan | answers, count, 0.0, "made up"))
    return results
