"""Our sweeps, run as users run them: through the command line or through Python, with Ray and the store."""

import atexit
import contextlib
import functools
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil

import sweep
from benchmarks.workloads import Workload
from sweep.driver.options import WorkerOptions
from sweep.driver.ray_session import ray_session
from sweep.job.toml import inline_toml
from sweep.store.parts import scan


@dataclass(frozen=True)
class Sweep:
    rows: pl.DataFrame
    traces: pl.DataFrame
    probe_parts: pl.DataFrame
    learning_curves: pl.DataFrame
    accuracy: pl.DataFrame
    seconds: float
    stages: dict[str, float]  # seconds from a stage's first pass through the model to its last row
    largest_actor_bytes: int

    @property
    def rate(self) -> float:
        """Queries a second or, for a transfer attack, its surrogate's gradients."""
        passes = pl.when(feedback="transfer").then("steps").otherwise("queries").sum()
        return self.rows.unique("attack_id").select(passes).item() / self.stages["attacking"]


def run_sweep(
    workload: Workload, count: int, attack: dict[str, Any], *, from_python: bool = False, **blocks: Any
) -> Sweep:
    images, labels = workload.images(count)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/images.npz", images=images, labels=labels)
        job = {"images": {"path": path}, "models": [workload.block], "attacks": [attack], **blocks}
        # These stand for long runs, so they go to workers at once, and do not begin in the driver.
        return run_job(job, from_python=from_python, options=["--workers", str(min(count, os.cpu_count() or 1))])


def run_job(job: Mapping[str, Any], *, from_python: bool = False, options: Sequence[str] = ()) -> Sweep:
    """From Python, sweeps share a Ray session, as a notebook's would."""
    if from_python:
        _start_ray()
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        log, largest = _call(job, folder) if from_python else _command(job, folder, options)
        seconds, store = time.perf_counter() - start, sweep.open(folder / "runs/job")
        parts = scan(store.layout, "probe_parts").join(
            store.probe_cells.select("probe_id", "probe"), "probe_id", "left"
        )
        tables = pl.collect_all([store.results, store.traces, parts, store.learning_curves, store.accuracy])
    stages = {stage: float(text) for stage, text in re.findall(r": (\w+) took ([\d.]+) s", log.replace(",", ""))}
    # A transfer attack makes no query, so its stage is not timed. Its workers' own time stands in.
    stages.setdefault("attacking", tables[0].unique("attack_id")["seconds"].sum() / psutil.cpu_count(logical=False))
    return Sweep(*tables, seconds, stages, largest)


@functools.cache
def _start_ray() -> None:
    session = contextlib.ExitStack()
    session.enter_context(ray_session(None, psutil.cpu_count(logical=False), WorkerOptions().local_gpus()))
    atexit.register(session.close)


def _call(job: Mapping[str, Any], folder: Path) -> tuple[str, int]:
    with contextlib.redirect_stderr(io.StringIO()) as log:
        if (summary := sweep.run(job, folder / "runs/job")).failed:
            raise SystemExit(summary.store.errors.collect()["message"][0])
    return log.getvalue(), 0


def _command(job: Mapping[str, Any], folder: Path, options: Sequence[str]) -> tuple[str, int]:
    (folder / "job.toml").write_text(as_toml(job))
    with (folder / "log").open("w") as log:
        arguments, largest = [sys.executable, "-m", "sweep", "run", "job.toml", *options], 0
        driver = subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log)
        while driver.returncode is None:
            largest = max(largest, _largest_actor(driver.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(1)
    if driver.returncode:
        raise SystemExit((folder / "log").read_text())
    return (folder / "log").read_text(), largest


def timed_command(*arguments: object) -> tuple[float, int]:
    """Seconds and peak bytes. The process reads its own peak, since the one that `wait` gives starts from ours."""
    script = "from sweep.cli import app; app(standalone_mode=False); print(open('/proc/self/status').read())"
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True)
    return time.perf_counter() - start, 1024 * int(printed.split("VmHWM:")[1].split()[0])


def as_toml(job: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {inline_toml(value)}\n" for key, value in job.items())


def _largest_actor(driver: int) -> int:
    """The kernel's record of peak resident memory, so a spike between two looks is not missed."""
    peaks = [0]
    with contextlib.suppress(psutil.Error, OSError, IndexError):
        for child in psutil.Process(driver).children(recursive=True):
            if child.name().startswith("ray::Actor"):
                peaks.append(1024 * int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
    return max(peaks)
