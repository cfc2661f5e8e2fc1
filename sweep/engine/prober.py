"""Runs probes' tasks: the views of several tasks share batches."""

import functools
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sweep.engine.messages import NOT_FINITE, Failure, Measured, ProbeTask
from sweep.images.pixels import Shape
from sweep.kernels.execution import Disagreement, Runner, torch_threads
from sweep.kernels.tensors import BLOCK_VALUES
from sweep.probes.base import Columns, Pair, Probe


def plan_of(task: ProbeTask) -> Columns:
    rows = slice(task.part * task.probe.part_size, (task.part + 1) * task.probe.part_size)
    whole = _whole_plan(task.probe, task.clean.shape, task.adversarial is None)
    return {name: column[rows] for name, column in whole.items()}


def measure(runner: Runner, tasks: Sequence[ProbeTask]) -> list[Measured | Failure]:
    """Shows the model every view of the tasks."""
    try:
        return _measure(runner, tasks)
    except Disagreement:
        return _measure(runner, tasks)


@torch.no_grad()
def _measure(runner: Runner, tasks: Sequence[ProbeTask]) -> list[Measured | Failure]:
    backend, start = runner.scores, time.perf_counter()
    with torch_threads(runner.threads_for(backend)):
        pairs, plans = [_pair(task, runner.device) for task in tasks], [plan_of(task) for task in tasks]
        block = max(backend.batch_size, BLOCK_VALUES // runner.shape.numel())
        blocks = (
            views
            for task, pair, plan in zip(tasks, pairs, plans, strict=True)
            for views in _views(task.probe, pair, plan, block)
        )
        outputs = torch.cat([runner.score(batch) for batch in _batches(blocks, backend.batch_size)]).cpu()
    seconds_each = (time.perf_counter() - start) / len(outputs)
    results: list[Measured | Failure] = []
    for task, pair, plan, own in zip(tasks, pairs, plans, outputs.split([len(p["tile"]) for p in plans]), strict=True):
        if not own.sum().isfinite():
            results.append(Failure(task.key, NOT_FINITE))
            continue
        columns = task.probe.measure(own, pair, plan, runner.network)
        results.append(Measured(task.key, columns, len(own), seconds_each * len(own), backend.name))
    return results


@functools.lru_cache(32)
def _whole_plan(probe: Probe, shape: Shape, is_baseline: bool) -> Columns:
    return probe.plan(shape, is_baseline)


def _pair(task: ProbeTask, device: torch.device) -> Pair:
    def on_device(image: np.ndarray) -> torch.Tensor:
        return (torch.tensor(image).contiguous() / 255).to(device)

    clean, goal = on_device(task.clean), task.goal
    adversarial, second = (None if image is None else on_device(image) for image in (task.adversarial, task.second))
    shown = clean if adversarial is None else adversarial
    return Pair(clean, shown, goal.label, goal.target, task.seed, adversarial is None, second)


def _views(probe: Probe, pair: Pair, plan: Columns, block: int) -> Iterator[torch.Tensor]:
    for same_tile in np.split(np.arange(len(plan["tile"])), np.flatnonzero(np.diff(plan["tile"])) + 1):
        for start in range(0, len(same_tile), block):
            rows = same_tile[start : start + block]
            yield probe.views(pair, int(plan["tile"][rows[0]]), {name: column[rows] for name, column in plan.items()})


def _batches(blocks: Iterator[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    held: list[torch.Tensor] = []
    for block in blocks:
        held.append(block)
        if sum(map(len, held)) >= size:
            *full, last = (block if len(held) == 1 else torch.cat(held)).split(size)
            yield from full if len(last) < size else [*full, last]
            held = [last] if len(last) < size else []
    if held:
        yield torch.cat(held)
