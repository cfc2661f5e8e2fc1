"""Running, planning, resuming and querying a million real, cheap cells through the command line."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.ours import as_toml, timed_command
from benchmarks.simulation import grid_job

HEADER = "cells", "plan", "run", "the driver's peak", "resume, to the first attack", "query", "status"
_QUERY = "SELECT model, eps, defense, AVG(CAST(success AS INT)), COUNT(*) FROM results GROUP BY model, eps, defense"


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for images in (each for each in (1_000, 10_000) if only in f"{100 * each:,}"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            job = grid_job(folder, images, 32, 5) | {
                "attacks": [
                    {"name": "square", "max_queries": 2, "eps": [f"{levels}/255" for levels in (1, 2, 4, 8, 16)]}
                ],
                "defenses": [{"name": name} for name in ("bit_squeeze", "median", "jpeg")],
            }
            (folder / "job.toml").write_text(as_toml(job))
            arguments = folder / "job.toml", "--out", folder / "store"
            planning, (running, peak) = timed_command("plan", *arguments)[0], timed_command("run", *arguments)
            job["attacks"].append({"name": "bim", "models": "model 0"})
            (folder / "job.toml").write_text(as_toml(job))
            resuming = _seconds_to_attack(*arguments)
            reading = (
                timed_command(*each)[0] for each in (("query", folder / "store", _QUERY), ("status", folder / "store"))
            )
            times = [f"{each:.1f} s" for each in (planning, running, resuming, *reading)]
            yield f"{100 * images:,}", *times[:2], f"{peak / 1e9:.2f} GB", *times[2:]


def _seconds_to_attack(*arguments: object) -> float:
    start, command = time.perf_counter(), [sys.executable, "-m", "sweep", "run", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        assert driver.stderr is not None
        next(line for line in driver.stderr if "attacking" in line)
        seconds = time.perf_counter() - start
        driver.send_signal(signal.SIGINT)
        driver.communicate()
    return seconds
