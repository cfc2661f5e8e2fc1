"""Making and running small jobs."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image
from polars.testing import assert_frame_equal

import sweep
from benchmarks.ours import as_toml
from tests import nets

NETS = Path(nets.__file__)
SWEEP = [sys.executable, "-m", "sweep"]


def toy_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 12, 12, 3), dtype=np.uint8)


def labels_by(images, network=None):
    with torch.no_grad():
        return (network or nets.convnet()).eval()(torch.tensor(images).permute(0, 3, 1, 2) / 255).argmax(dim=1).numpy()


def save_picture(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, "PNG")


def run(job, out, **options):
    """A test's dicts are versions of one job, unless it names them apart."""
    return sweep.run({"name": "job"} | job if isinstance(job, dict) else job, out, **{"workers": 0, **options})


def results_of(job, out, **options):
    summary = run(job, out, **options)
    assert not summary.failed, summary.store.errors.collect()["message"].to_list()
    return summary.store.results.collect()


def assert_same_rows(first, second, ignoring=()):
    first, second = (rows.drop("seconds", *ignoring).sort("task_id") for rows in (first, second))
    assert len(first)
    assert_frame_equal(first, second, rel_tol=0, abs_tol=1e-5)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def undefended(rows):
    return rows.filter(pl.col("defense") == "none")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def write_job(job, path):
    path.write_text(as_toml(job))
    return str(path)


def command(*arguments, status=0, **options):
    done = subprocess.run([*SWEEP, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
