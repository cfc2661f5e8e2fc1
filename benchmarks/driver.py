"""What the driver alone can do, with simulated workers: attacks on photos, and the summary of a wide grid."""

import contextlib
import io
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import sweep
from benchmarks.simulation import SimulatedPool, grid_job
from benchmarks.workloads import data_folder
from sweep.analyses.cautions import cautions
from sweep.cli.jobs import print_figures

HEADER = "case", "figure"
_COPIES, BOUNDS = 20, [f"{levels}/255" for levels in range(1, 11)]


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, case in {"photos": _photos, "wide grid": _wide_grid}.items():
        if only in name:
            with tempfile.TemporaryDirectory() as folder:
                yield from case(Path(folder))


def photo_job(folder: Path) -> dict[str, Any]:
    """Gives a job without attacks on 2,000 JPEG files."""
    job, photos = grid_job(folder, 1, 224, 1), folder / "photos"
    photos.mkdir()
    for file in (data_folder() / "imagenet-100").glob("*.JPEG"):
        with Image.open(file) as photo:
            for copy in range(_COPIES):
                photo.convert("RGB").rotate(copy).resize((224, 224)).save(photos / f"{file.stem} {copy}.jpg")
    return job | {"images": {"path": str(photos)}}


def _photos(folder: Path) -> Iterator[tuple[str, str]]:
    job = photo_job(folder) | {"attacks": [{"name": "square", "eps": BOUNDS}]}
    with contextlib.redirect_stderr(io.StringIO()) as log:
        cells = SimulatedPool(2, lambda _: 0.0, 256).run(job, folder / "store").computed
    seconds = float(re.findall(r"attacking took ([\d.]+) s", log.getvalue())[0])
    yield "224 px JPEG files, 10 attacks on each", f"{cells / seconds:,.0f} attacks a second"


def _wide_grid(folder: Path) -> Iterator[tuple[str, str]]:
    attacks = [{"name": "square", "eps": BOUNDS, "max_queries": list(range(1, 21))}]
    store = (
        SimulatedPool(2, lambda _: 0.0, 512)
        .run(grid_job(folder, 3, 32, 30) | {"attacks": attacks}, folder / "store")
        .store
    )
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        print_figures(store)
        print(*cautions(store), sep="\n")
    lines = summary.getvalue().count("\n")
    yield "30 models × 200 settings: summary", f"{lines} lines in {time.process_time() - start:.1f} CPU s"
    start = time.perf_counter()
    sweep.report(store)
    yield "30 models × 200 settings: report", f"{time.perf_counter() - start:.0f} s"
